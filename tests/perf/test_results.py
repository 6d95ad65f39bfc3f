from dataclasses import replace
from pathlib import Path

import pytest

from perf.audit import records
from perf.bench import results
from perf.common.errors import UsageError
from perf.host import records as host_records
from perf.memory import records as memory_records

READERS = {
    "synthetic.csv": results.read,
    "audit.json": records.read,
    "host.json": host_records.read,
    "memory.json": memory_records.read,
}


def test_format_1_opens_and_is_written_back_unchanged(stored, tmp_path):
    rows = results.read_folder(stored)
    assert (rows[0].device_us, rows[0].peak_bytes, rows[0].contender) == (100.0, 100, "triton")
    assert (rows[5].device_us, rows[5].note) == (None, "Error: made up, with a comma")
    results.append(tmp_path / "new.csv", rows[:3])
    results.append(tmp_path / "new.csv", rows[3:])
    assert results.read(tmp_path / "new.csv") == rows

    audit = records.read(stored / "audit.json")
    assert audit.passes[0].launches[0].registers == 50
    records.write(tmp_path / "new.json", audit)
    assert records.read(tmp_path / "new.json") == audit

    host = host_records.read(stored / "host.json")
    assert ([row.ratio for row in host.ratios], host.first_use[0].seconds) == ([0.5, 2, 1.25], 3)
    host_records.write(tmp_path / "host.json", host)
    assert host_records.read(tmp_path / "host.json") == host

    memory = memory_records.read(stored / "memory.json")
    assert [row.change for row in memory] == [-0.25]
    memory_records.write(tmp_path / "memory.json", memory)
    assert memory_records.read(tmp_path / "memory.json") == memory


def test_an_audit_in_format_2_is_format_1_without_host_times(stored):
    first = records.read(stored / "audit.json")
    second = records.read(Path(__file__).parent / "format_2" / "audit.json")  # Never edit this one either.
    assert second == replace(first, passes=[replace(first.passes[0], host_us=None)], host_ratios={})


def test_part_of_a_row_from_a_killed_run_is_reported_and_kept(stored):
    path = stored / "synthetic.csv"
    rows = results.read(path)
    path.write_bytes(path.read_bytes()[:-20])
    part = path.read_text().splitlines()[-1]
    with pytest.warns(UserWarning, match="ends in part of a row"):
        assert results.read(path) == rows[:-1]
        results.append(path, rows[-1:])
        assert results.read(path) == rows
    assert path.read_text().splitlines()[-1] == part


RESAVED = {
    "no final line end": lambda text: text.rstrip("\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "byte order mark": lambda text: "\ufeff" + text,
    "integers as floats": lambda text: text.replace("00000000,", "00000000.0,").replace("\n1,", "\n1.0,"),
    "exponents": lambda text: text.replace(",100000000,", ",1E+08,"),
    "empty rows": lambda text: "\n" + text.replace("\n", "\n" + "," * 23 + "\n \n"),
    "empty columns": lambda text: text.replace("\n", ",,\n"),
    "header in words": lambda text: text.replace(",gpu", ", GPU").replace("input_bytes", "Input bytes"),
}


@pytest.mark.parametrize("name", RESAVED)
def test_a_file_that_another_program_saved_opens_whole_and_grows(stored, name):
    path = stored / "synthetic.csv"
    rows, saved = results.read(path), RESAVED[name](path.read_text()).encode()
    path.write_bytes(saved)
    assert results.read(path) == rows
    results.append(path, rows[:2])
    assert results.read(path) == rows + rows[:2]
    assert path.read_bytes().startswith(saved)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.encode("utf-16"), "not UTF-8"),
        (lambda text: text.replace("none", "caf\xe9").encode("cp1252"), "not UTF-8"),
        (lambda text: text.replace(",", ";").encode(), "separated by commas"),
        (lambda text: text.replace('comma"', "comma").rstrip().encode(), "line 7, is damaged"),
        (lambda text: text[:20].encode(), "no column 'commit'"),
        (lambda text: b"notes with no line end", "not a results file"),
    ],
)
def test_appending_leaves_a_file_that_it_cannot_read(stored, change, message):
    path = stored / "synthetic.csv"
    rows, saved = results.read(path), change(path.read_text())
    path.write_bytes(saved)
    with pytest.raises(UsageError, match=message):
        results.append(path, rows)
    assert path.read_bytes() == saved


@pytest.mark.parametrize("file", ["audit.json", "host.json", "memory.json"])
def test_json_may_start_with_a_byte_order_mark(stored, file):
    path = stored / file
    expected = READERS[file](path)
    path.write_text(path.read_text(), encoding="utf-8-sig")
    assert READERS[file](path) == expected


def test_a_file_with_more_columns_opens_and_keeps_them(stored):
    path = stored / "synthetic.csv"
    rows = results.read(path)
    path.write_text("".join(f"{line},later\n" for line in path.read_text().splitlines()))
    results.append(path, rows[:1])
    assert results.read(path) == [*rows, rows[0]]


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("synthetic.csv", "\n1,", "\n2,", "format 2, which needs a newer"),
        ("synthetic.csv", "format,", "other,", "not a results file"),
        ("synthetic.csv", "99.0", "fast", "line 2, is damaged"),
        ("synthetic.csv", ",1000.0,100\n", "\n", "ends before the column 'first_call_us'"),
        ("synthetic.csv", "99.0", "99,0", "25 cells under 24 columns"),
        ("synthetic.csv", "99.0", "NaN", "device_p10_us is 'NaN'"),
        ("synthetic.csv", ",100\n", ",0.5\n", "peak_bytes is '0.5', not a whole number"),
        ("synthetic.csv", ",ok,", ",OK,", "status is 'OK', not one of"),
        ("synthetic.csv", "1x1x1x1", "large", "shape is 'large'"),
        ("synthetic.csv", "layout,", "other,", "no column 'layout'"),
        ("synthetic.csv", "layout,", "dtype,", "column 'dtype' twice"),
        ("audit.json", '"format": 1', '"format": 3', "format 3, which needs a newer"),
        ("audit.json", '"registers"', '"other"', "damaged.*registers"),
        ("audit.json", "]}", "", "damaged"),
        ("host.json", '"format": 1', '"format": 2', "format 2, which needs a newer"),
        ("host.json", '"cores"', '"other"', "damaged.*cores"),
        ("host.json", "]", "", "damaged"),
        ("memory.json", '"format": 1', '"format": 2', "format 2, which needs a newer"),
        ("memory.json", '"fused_bytes"', '"other"', "damaged.*fused_bytes"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(stored, file, old, new, message):
    path = stored / file
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(UsageError, match=f"{file}.*{message}"):
        READERS[file](path)
