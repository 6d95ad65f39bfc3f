"""Host times, and the JSON file that stores them.

The file is a stored format, under the rules that `bench.results` gives for `FORMAT`.
"""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from ..common.errors import UsageError

FORMAT = 1
FILE_NAME = "host.json"
MODEL = "model"  # the group of whole training steps
INFERENCE = "models in inference"  # the group of their forward passes in eval mode


@dataclass
class Ratio:
    """The host time of one workload or model on one backend, beside stock's from the same run."""

    case: str
    group: str
    backend: str
    versions: str
    machine: str
    microseconds: float
    stock_microseconds: float
    launches: float
    stock_launches: float

    @property
    def ratio(self) -> float:
        return self.microseconds / self.stock_microseconds


@dataclass
class FirstUse:
    """A model's first training step, in a new process with empty compiler caches."""

    case: str
    backend: str
    versions: str
    machine: str
    cores: int
    seconds: float
    cpu_seconds: float  # of all threads and compiler processes


@dataclass
class HostTimes:
    ratios: list[Ratio] = field(default_factory=list)
    first_use: list[FirstUse] = field(default_factory=list)

    def updated(self, newer: "HostTimes") -> "HostTimes":
        """Return these times, with those of `newer` replacing any of the same case, backend and versions."""

        def merged(*rows: Any) -> list[Any]:
            return list({(row.versions, row.case, row.backend): row for row in rows}.values())

        return HostTimes(merged(*self.ratios, *newer.ratios), merged(*self.first_use, *newer.first_use))


def read(path: Path) -> HostTimes:
    def rows(kind: Any, stored: list[dict[str, Any]]) -> list[Any]:
        return [kind(**{column.name: row[column.name] for column in fields(kind)}) for row in stored]

    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise UsageError(f"{path} has format {stored['format']}, which needs a newer gpu_nn2d")
        return HostTimes(rows(Ratio, stored["ratios"]), rows(FirstUse, stored["first_use"]))
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is damaged: {error!r}") from error


def write(path: Path, times: HostTimes) -> None:
    """Write one row to a line, so that a diff shows which rows changed."""
    lists = (
        f'"{name}": [\n' + ",\n".join(json.dumps(row) for row in rows) + "\n]"
        for name, rows in asdict(times).items()
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'{{\n"format": {FORMAT},\n' + ",\n".join(lists) + "\n}\n", encoding="utf-8")
