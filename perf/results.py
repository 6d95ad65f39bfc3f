"""Benchmark rows, and the CSV files that hold them.

The files are a stored format. Columns may be added at the end, with a default. Any other change raises
`FORMAT`, and `read` must go on opening the earlier ones.
"""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from .errors import UsageError

FORMAT = 1
FOLDER = Path(__file__).parent / "results"

OK, WRONG, FAILED, REHEARSED = "ok", "wrong", "failed", "rehearsed"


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
        """Rows can be compared, and a run resumed, only within one of these."""
        return self.gpu, self.versions, self.source

    @property
    def case(self) -> tuple[str, str, str, str, str]:
        return self.kind, self.workload, self.shape, self.layout, self.dtype


_NAMES = tuple(field.name for field in fields(Row))


def path_for(folder: Path, gpu: str) -> Path:
    return folder / f"{re.sub('[^a-z0-9]+', '-', gpu.lower()).strip('-')}.csv"


def _complete_lines(path: Path) -> str:
    """A run that was killed may have left half a line."""
    text = path.read_bytes().decode("utf-8", errors="replace") if path.exists() else ""
    return text[: text.rfind("\n") + 1]


def read(path: Path) -> list[Row]:
    """Return the rows of a file, or none if it does not exist."""
    reader = csv.DictReader(io.StringIO(_complete_lines(path)))
    if reader.fieldnames and "format" not in reader.fieldnames:
        raise UsageError(f"{path} is not a results file: it has no 'format' column")
    rows = []
    for record in reader:
        try:
            if int(record["format"]) > FORMAT:
                raise UsageError(f"{path} has format {record['format']}, which needs a newer gpu_nn2d")
            rows.append(Row(**{name: _parse(name, record[name]) for name in _NAMES if name in record}))
        except (TypeError, ValueError) as error:
            raise UsageError(f"{path}, line {reader.line_num}, is damaged: {error}") from error
    return rows


def _parse(name: str, text: str | None) -> Any:
    if text is None:
        raise ValueError(f"it ends before the column {name!r}")
    if name.endswith(("_bytes", "_us")):
        return None if not text else float(text) if name.endswith("_us") else int(text)
    return text


def read_folder(folder: Path) -> list[Row]:
    return [row for path in sorted(folder.glob("*.csv")) for row in read(path)]


def append(path: Path, rows: Iterable[Row]) -> None:
    """Add rows in one write, under the columns that the file already has."""
    existing = _complete_lines(path)
    columns: Sequence[str] = next(csv.reader(io.StringIO(existing)), ("format", *_NAMES))
    added = io.StringIO()
    writer = csv.DictWriter(added, columns, extrasaction="ignore", lineterminator="\n")
    if not existing:
        writer.writeheader()
    writer.writerows({"format": FORMAT, **asdict(row)} for row in rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.truncate(len(existing.encode()))
        file.write(added.getvalue().encode())
