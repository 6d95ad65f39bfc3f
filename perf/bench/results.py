"""Benchmark rows, and the CSV files that hold them.

The files are a stored format. A column may be added at the end, if it has a default. Any other change must
increase `FORMAT`, and `read` must go on opening the earlier formats.
"""

import csv
import io
import math
import re
import warnings
from collections.abc import Iterable
from dataclasses import MISSING, asdict, dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

from ..common.errors import UsageError

FORMAT = 1

OK, WRONG, FAILED, REHEARSED = "ok", "wrong", "failed", "rehearsed"
# A row with any other value in these columns would be missing from every table, so reading it is an error.
_CHOICES = {
    "kind": ("layer", "model", "sweep"),
    "direction": ("forward", "backward", "step"),
    "status": (OK, WRONG, FAILED, REHEARSED),
}


@dataclass(frozen=True)
class Row:
    """One contender in one direction of one case. docs/performance.md describes the columns."""

    gpu: str
    versions: str
    commit: str
    source: str
    date: str
    kind: str
    workload: str
    group: str
    shape: str
    layout: str
    dtype: str
    direction: str
    contender: str
    status: str
    note: str = ""
    input_bytes: int | None = None
    floor_bytes: int | None = None
    device_us: float | None = None
    device_p10_us: float | None = None
    device_p90_us: float | None = None
    wall_us: float | None = None
    first_call_us: float | None = None
    peak_bytes: int | None = None

    @property
    def setup(self) -> tuple[str, str, str]:
        """The GPU, libraries and code. Rows can be compared, and a run resumed, only within one setup."""
        return self.gpu, self.versions, self.source

    @property
    def case(self) -> tuple[str, str, str, str, str]:
        return self.kind, self.workload, self.shape, self.layout, self.dtype


_NAMES = tuple(field.name for field in fields(Row))


def file_stem(gpu: str) -> str:
    """Return a GPU's name as it appears in file names: "NVIDIA H100 PCIe" gives "nvidia-h100-pcie"."""
    return re.sub("[^a-z0-9]+", "-", gpu.lower()).strip("-")


def path_for(folder: Path, gpu: str) -> Path:
    return folder / f"{file_stem(gpu)}.csv"


class _Contents(NamedTuple):
    """A parsed results file, with what `append` needs to know about how the file ends."""

    columns: list[str]  # empty if the file is empty
    rows: list[Row]
    unterminated_line: str  # the last line if it has no line end, and otherwise ""
    is_cut_short: bool  # whether that line is only part of a row, as a killed run may leave it


def read(path: Path) -> list[Row]:
    """Return the rows of a file, or none if it does not exist."""
    contents = _load(path)
    if contents.is_cut_short:
        warnings.warn(
            f"{path} ends in part of a row, which is left out: {contents.unterminated_line}", stacklevel=2
        )
    return contents.rows


def read_folder(folder: Path) -> list[Row]:
    return [row for path in sorted(folder.glob("*.csv")) for row in read(path)]


def append(path: Path, rows: Iterable[Row]) -> None:
    """Add rows in one write, under the columns that the file already has.

    A file that cannot be read is left as it is. If it ends in part of a row, the new rows go before that.
    """
    contents = _load(path)
    added = io.StringIO()
    columns = contents.columns or ["format", *_NAMES]
    writer = csv.DictWriter(added, columns, extrasaction="ignore", lineterminator="\n")
    if contents.unterminated_line and not contents.is_cut_short:
        added.write("\n")
    if not contents.columns:
        writer.writeheader()
    writer.writerows({"format": FORMAT, **asdict(row)} for row in rows)
    partial_row = contents.unterminated_line.encode() if contents.is_cut_short else b""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    with path.open("r+b") as file:
        file.seek(-len(partial_row), io.SEEK_END)
        file.write(added.getvalue().encode() + partial_row)


def _load(path: Path) -> _Contents:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = file.readlines()
    except FileNotFoundError:
        lines = []
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text ({error}); save it as CSV in UTF-8") from error

    unterminated_line = lines[-1] if lines and not lines[-1].endswith(("\n", "\r")) else ""
    columns: list[str] = []
    rows: list[Row] = []
    reader, start = csv.reader(lines), 1  # `start` is a row's first line: a quoted cell may span several.
    try:
        for cells in reader:
            if not "".join(cells).strip():
                pass
            elif not columns:
                columns = _parse_header(path, cells)
            elif unterminated_line and start == len(lines) and len(cells) < len(columns):
                return _Contents(columns, rows, unterminated_line, is_cut_short=True)
            else:
                rows.append(_parse_row(path, columns, cells))
            start = reader.line_num + 1
    except (csv.Error, ValueError) as error:
        raise UsageError(f"{path}, line {start}, is damaged: {error}") from error
    return _Contents(columns, rows, unterminated_line, is_cut_short=False)


def _parse_header(path: Path, cells: list[str]) -> list[str]:
    columns = ["_".join(cell.lower().split()) for cell in cells]
    for name in ("format", *_NAMES):
        if columns.count(name) > 1:
            raise UsageError(f"{path} has the column {name!r} twice")
    if "format" not in columns:
        raise UsageError(
            f"{path} is not a results file: it has no 'format' column. Its first row must name the columns, "
            f"separated by commas, but starts with {cells[0][:40]!r}"
        )
    for field in fields(Row):
        if field.name not in columns and field.default is MISSING:
            raise UsageError(f"{path} has no column {field.name!r}")
    return columns


def _parse_row(path: Path, columns: list[str], cells: list[str]) -> Row:
    record = dict(zip(columns, cells, strict=False))
    if "format" in record and (_parse_number("format", record["format"]) or 0) > FORMAT:
        raise UsageError(f"{path} has format {record['format']}, which needs a newer gpu_nn2d")
    if any(columns[len(cells) :]):
        raise ValueError(f"it ends before the column {columns[len(cells)]!r}")
    if any(cells[len(columns) :]):
        raise ValueError(f"it has {len(cells)} cells under {len(columns)} columns")
    return Row(**{name: _parse_cell(name, record[name]) for name in _NAMES if name in record})


def _parse_cell(name: str, text: str) -> Any:
    if name.endswith(("_bytes", "_us")):
        return _parse_number(name, text)
    if name == "note":
        return text
    text = text.strip()
    if name in _CHOICES and text not in _CHOICES[name]:
        raise ValueError(f"{name} is {text!r}, not one of {', '.join(_CHOICES[name])}")
    if name == "shape" and not re.fullmatch(r"\d+(x\d+)*", text):
        raise ValueError(f"shape is {text!r}, not sizes such as 32x64x56x56")
    return text


def _parse_number(name: str, text: str) -> float | None:
    """Parse a time as a float, and the rest as integers, which other tools may save as 1E+08 or 100.0."""
    if not text.strip():
        return None
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError(f"{name} is {text!r}, not a number such as 1234.5 or an empty cell")
    if name.endswith("_us"):
        return number
    if not number.is_integer():
        raise ValueError(f"{name} is {text!r}, not a whole number")
    return int(number)
