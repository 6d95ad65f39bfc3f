"""The benchmark's comparisons as tables, for the terminal and the report."""

from collections.abc import Sequence

from ..common.text import figure, table
from ..workloads import BACKENDS, DIRECTIONS
from .comparison import OURS, Comparison, compare, failures
from .results import OK, REHEARSED, Row

_SWEEP_MARGIN = 1.03  # Smaller gains are within the noise between runs.


def _layer_table(cases: Sequence[Comparison], aligned: bool) -> str:
    def cell(case: Comparison, name: str, direction: str) -> str | None:
        row = case.rows.get((name, direction))
        if row is None or row.status != OK:
            return row.status if row else None
        speedup = figure(case.speedup(name, direction=direction), " ({:.2f}x)") if name in OURS else None
        return None if row.device_us is None else f"{row.device_us:.1f}{speedup or ''}"

    header = ["Case", *(f"{name} {short}" for name in ("stock", *BACKENDS) for short in ("fwd", "bwd"))]
    lines = [
        [
            case.label,
            *(cell(case, name, direction) for name in (case.stock, *BACKENDS) for direction in DIRECTIONS),
        ]
        for case in cases
    ]
    return table(header, lines, aligned)


def _model_table(cases: Sequence[Comparison], aligned: bool) -> str:
    lines = [
        [
            f"{case.label} {case.first_row.shape}",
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


def _sweep_table(cases: Sequence[Comparison], aligned: bool) -> str:
    """List the passes in which another setting beats the built-in one, the largest gain first."""
    losses = []
    for case in cases:
        for direction in DIRECTIONS:
            gain, best = max(
                (case.speedup(name, over="triton", direction=direction) or 0, name)
                for name in case.contenders
            )
            if gain >= _SWEEP_MARGIN:
                losses.append((gain, case.label, direction, best))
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
        "layer": ("Device time in microseconds, and speed-up over stock.", _layer_table),
        "model": ("Training steps, in microseconds.", _model_table),
        "sweep": ("Sweep.", _sweep_table),
    }
    parts = ["Rehearsal: nothing was timed."] if any(row.status == REHEARSED for row in rows) else []
    for kind in kinds:
        if cases := compare(rows, kind):
            title, write = writers[kind]
            parts += [title, write(cases, aligned)]
    return "\n\n".join(parts)


def failure_lines(rows: Sequence[Row]) -> list[str]:
    return [
        f"- {row.workload} {row.shape} {row.layout} {row.dtype}, {row.contender}: {row.note}"
        for row in failures(rows)
    ]
