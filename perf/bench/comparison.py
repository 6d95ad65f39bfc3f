"""Groups benchmark rows by case, and computes speed-ups and bandwidths from them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..workloads import BACKENDS, DIRECTIONS
from .results import FAILED, OK, WRONG, Row

# The contenders that run our kernels. If one of them fails, the command fails.
OURS = (*BACKENDS, "converted", "fused", "fused-graph", "fused-keep")


@dataclass
class Comparison:
    """The newest rows of one case. Its methods return None where a figure was not measured."""

    rows: dict[tuple[str, str], Row]  # by contender and direction

    @property
    def first_row(self) -> Row:
        """Any of the rows will do for the columns that describe the case."""
        return next(iter(self.rows.values()))

    @property
    def label(self) -> str:
        return f"{self.first_row.workload} {self.first_row.layout} {self.first_row.dtype}"

    @property
    def contenders(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self.rows))

    def total(self, name: str, column: str = "device_us", direction: str | None = None) -> float | None:
        """Return a contender's figure in one direction, or by default its sum over all directions.

        The name "stock" stands for the contender that `stock` chooses.
        """
        if name == "stock":
            return self.total(self.stock, column, direction)
        all_directions = ("step",) if self.first_row.kind == "model" else DIRECTIONS
        rows = [self.rows.get((name, summed)) for summed in ((direction,) if direction else all_directions)]
        values = [getattr(row, column) for row in rows if row and row.status == OK]
        return sum(values) if len(values) == len(rows) and None not in values else None

    @property
    def stock(self) -> str:
        """The faster of torch's two eager forms, so that a speed-up is never over a needlessly slow one."""
        return min(("eager", "functional"), key=lambda name: self.total(name) or float("inf"))

    def speedup(
        self, name: str, over: str = "stock", column: str = "device_us", direction: str | None = None
    ) -> float | None:
        ours, theirs = self.total(name, column, direction), self.total(over, column, direction)
        return theirs / ours if ours and theirs else None

    def bandwidth(self, name: str, direction: str | None = None) -> float | None:
        """Return the floor's bytes per microsecond. A contender gets no credit for moving more than those."""
        floor, time = self.total(name, "floor_bytes", direction), self.total(name, "device_us", direction)
        return floor / time if floor and time else None

    def copy_fraction(self, name: str, direction: str | None = None) -> float | None:
        """Return a contender's bandwidth as a fraction of a copy's, which is the ceiling."""
        ours, ceiling = self.bandwidth(name, direction), self.bandwidth("copy", "forward")
        return ours / ceiling if ours and ceiling else None


def compare(rows: Iterable[Row], kind: str) -> list[Comparison]:
    """Group one GPU's rows of this kind by case.

    Rows are in the order in which they were written. A case keeps only the rows of its last setup, and of
    those the last for each contender and direction.
    """
    by_case: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in rows:
        if row.kind == kind:
            by_case[row.case].append(row)
    return [
        Comparison({(row.contender, row.direction): row for row in case if row.setup == case[-1].setup})
        for case in by_case.values()
    ]


def failures(rows: Sequence[Row]) -> list[Row]:
    """Return one row for each contender whose newest result in a case is wrong or an error."""
    cases = [case for kind in ("layer", "model", "sweep") for case in compare(rows, kind)]
    newest = (row for case in cases for row in case.rows.values())
    # A failure is recorded in both directions, so the backward rows would only repeat the forward ones.
    return [row for row in newest if row.status in (WRONG, FAILED) and row.direction != "backward"]
