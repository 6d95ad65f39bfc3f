"""Turns benchmark rows into the comparisons that the terminal and the report show."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..common.text import figure, table
from ..workloads import BACKENDS, DIRECTIONS
from .results import FAILED, OK, REHEARSED, WRONG, Row

OURS = (*BACKENDS, "converted", "fused", "fused-graph")
_SWEEP_MARGIN = 1.03  # Smaller gains are within the noise between runs.


@dataclass
class Comparison:
    """The newest rows of one case."""

    rows: dict[tuple[str, str], Row]  # by contender and direction

    @property
    def about(self) -> Row:
        """Any row, for the columns that they share."""
        return next(iter(self.rows.values()))

    @property
    def label(self) -> str:
        return f"{self.about.workload} {self.about.layout} {self.about.dtype}"

    @property
    def contenders(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self.rows))

    def total(self, name: str, column: str = "device_us", direction: str | None = None) -> float | None:
        """Return a column in one direction, or summed over all. "stock" is the faster eager form."""
        if name == "stock":
            return self.total(self.stock, column, direction)
        directions = (direction,) if direction else ("step",) if self.about.kind == "model" else DIRECTIONS
        rows = [self.rows.get((name, each)) for each in directions]
        values = [getattr(row, column) for row in rows if row and row.status == OK]
        return sum(values) if len(values) == len(rows) and None not in values else None

    @property
    def stock(self) -> str:
        return min(("eager", "functional"), key=lambda name: self.total(name) or float("inf"))

    def speedup(
        self, name: str, over: str = "stock", column: str = "device_us", direction: str | None = None
    ) -> float | None:
        ours, theirs = self.total(name, column, direction), self.total(over, column, direction)
        return theirs / ours if ours and theirs else None

    def bandwidth(self, name: str, direction: str | None = None) -> float | None:
        """Bytes of the floor per microsecond."""
        floor, time = self.total(name, "floor_bytes", direction), self.total(name, "device_us", direction)
        return floor / time if floor and time else None

    def copy_share(self, name: str, direction: str | None = None) -> float | None:
        ours, ceiling = self.bandwidth(name, direction), self.bandwidth("copy", "forward")
        return ours / ceiling if ours and ceiling else None


def compare(rows: Iterable[Row], kind: str) -> list[Comparison]:
    """Group the rows of one GPU by case. A case keeps only its last setup, and there its last rows."""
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
    return [row for row in newest if row.status in (WRONG, FAILED) and row.direction != "backward"]


def _layer_lines(cases: Sequence[Comparison], aligned: bool) -> str:
    def cell(case: Comparison, name: str, direction: str) -> str | None:
        row = case.rows.get((name, direction))
        if row is None or row.status != OK:
            return row.status if row else None
        speedup = figure(case.speedup(name, direction=direction), " ({:.2f}x)") if name in OURS else None
        return None if row.device_us is None else f"{row.device_us:.1f}{speedup or ''}"

    header = ["Case", *(f"{name} {short}" for name in ("stock", *BACKENDS) for short in ("fwd", "bwd"))]
    lines = [
        [case.label, *(cell(case, name, each) for name in (case.stock, *BACKENDS) for each in DIRECTIONS)]
        for case in cases
    ]
    return table(header, lines, aligned)


def _model_lines(cases: Sequence[Comparison], aligned: bool) -> str:
    lines = [
        [
            f"{case.label} {case.about.shape}",
            name,
            figure(case.total(name), "{:,.0f}") or case.rows[name, "step"].status,
            figure(case.speedup(name), "{:.2f}x"),
            figure(case.total(name, "wall_us"), "{:,.0f}"),
            figure(case.speedup(name, column="wall_us"), "{:.2f}x"),
            figure(case.total(name, "first_call_us"), "{:,.0f}"),
            figure(case.total(name, "peak_bytes"), "{:,}"),
        ]
        for case in cases
        for name in case.contenders
    ]
    header = "Model", "Form", "Device", "Speed-up", "Wall", "Speed-up", "First step", "Peak bytes"
    return table(header, lines, aligned)


def _sweep_lines(cases: Sequence[Comparison], aligned: bool) -> str:
    losses = []
    for case in cases:
        for direction in DIRECTIONS:
            gain, name = max(
                (case.speedup(n, "triton", direction=direction) or 0, n) for n in case.contenders
            )
            if gain >= _SWEEP_MARGIN:
                losses.append((gain, case.label, direction, name))
    lines = [(*rest, f"{gain:.2f}x") for gain, *rest in sorted(losses, reverse=True)]
    timed = sum(case.total("triton") is not None for case in cases)
    verdict = f"A setting beats the heuristics by 3% or more in {len(losses)} of {2 * timed} timed passes."
    return (
        f"{verdict}\n\n{table(('Case', 'Pass', 'Best setting', 'Gain'), lines, aligned)}"
        if lines
        else verdict
    )


def summary(
    rows: Sequence[Row], kinds: Sequence[str] = ("layer", "model", "sweep"), aligned: bool = True
) -> str:
    """Return a table for each of these kinds of case."""
    writers = {
        "layer": ("Device time in microseconds, and speed-up over stock.", _layer_lines),
        "model": ("Training steps, in microseconds.", _model_lines),
        "sweep": ("Sweep.", _sweep_lines),
    }
    parts = ["Rehearsal: nothing was timed."] if any(row.status == REHEARSED for row in rows) else []
    for kind in kinds:
        if cases := compare(rows, kind):
            title, write = writers[kind]
            parts += [title, write(cases, aligned)]
    return "\n\n".join(parts)


def failure_lines(rows: Sequence[Row]) -> list[str]:
    return [f"- {' '.join(row.case[1:])}, {row.contender}: {row.note}" for row in failures(rows)]
