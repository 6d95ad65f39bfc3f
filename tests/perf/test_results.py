import pytest

from perf import results
from perf.audit import records
from perf.errors import UsageError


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


def test_half_a_line_from_a_killed_run_is_dropped(stored):
    path = stored / "synthetic.csv"
    rows = results.read(path)
    path.write_bytes(path.read_bytes()[:-20])
    assert results.read(path) == rows[:-1]
    results.append(path, rows[-1:])
    assert results.read(path) == rows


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
        ("audit.json", '"format": 1', '"format": 3', "format 3, which needs a newer"),
        ("audit.json", '"registers"', '"other"', "damaged.*registers"),
        ("audit.json", "]}", "", "damaged"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(stored, file, old, new, message):
    path = stored / file
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(UsageError, match=f"{file}.*{message}"):
        (results.read if file.endswith(".csv") else records.read)(path)
