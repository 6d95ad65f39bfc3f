"""The report's section for one GPU. It is the only part of the report that has GPU times."""

from collections.abc import Sequence
from operator import itemgetter

from ..bench import comparison, tables
from ..bench.comparison import Comparison
from ..bench.results import Row, file_stem
from ..common.text import figure, table
from ..workloads import BACKENDS, DIRECTIONS
from . import plots, targets
from .output import Output


def section(gpu: str, rows: Sequence[Row], output: Output) -> list[str]:
    cases, models = comparison.compare(rows, "layer"), comparison.compare(rows, "model")
    shown = [row for case in (*cases, *models) for row in case.rows.values()] or rows
    runs = dict.fromkeys(f"- Commit {row.commit}, {row.date[:10]}: {row.versions}" for row in shown)
    blocks = [f"## Timed on {gpu}", "\n".join(runs), targets.gpu_table(targets.on_gpu(cases, models))]
    if cases:
        prefix = file_stem(gpu)
        blocks.append(output.picture(f"{prefix}-speed-up", plots.speedups(cases, gpu)))
        if large := [
            case for case in cases if (case.first_row.input_bytes or 0) >= targets.COPY_FRACTION_BYTES
        ]:
            blocks.append(output.picture(f"{prefix}-copy-share", plots.copy_fractions(large, gpu)))
        blocks.append(output.picture(f"{prefix}-time", plots.times(cases, gpu)))
        details = output.details(f"{prefix}-passes", f"Every pass timed on {gpu}", [_details(cases)])
        blocks += [f"[Every timed pass]({details}) is on a page of its own.", "### Losses", _losses(cases)]
    if failed := tables.failure_lines(rows):
        blocks += ["### Wrong results and errors", "\n".join(failed)]
    if others := tables.summary(rows, ("model", "sweep"), aligned=False):
        blocks += ["### Training steps and sweeps", others]
    return blocks


def _losses(cases: Sequence[Comparison]) -> str:
    """List each case that is slower than a peer, or takes too much memory, the slowest first."""

    def cell(speedup: float | None) -> str | None:
        return figure(speedup, "**{:.2f}x**" if speedup and speedup < 1 else "{:.2f}x")

    lines: list[tuple[float, tuple[object, ...]]] = []  # each with the speed-up by which it is sorted
    for case in cases:
        for backend in BACKENDS:
            over_eager = case.speedup(backend)
            speedups = (
                over_eager,
                case.speedup(backend, over="compile"),
                case.speedup(backend, column="wall_us"),
            )
            excess = max(targets.excess_memory(case, backend) or 0, 0)
            if excess or any(speedup and speedup < 1 for speedup in speedups):
                cells = case.label, backend, *map(cell, speedups), f"**{excess:,.0f}**" if excess else 0
                lines.append((over_eager or 1, cells))
    if not lines:
        return "No timed case is slower than a peer."
    header = (
        "Case",
        "Backend",
        "Over eager",
        "Over `torch.compile`",
        "Over eager, wall time",
        "Excess peak bytes",
    )
    return table(header, [cells for _, cells in sorted(lines, key=itemgetter(0))])


def _details(cases: Sequence[Comparison]) -> str:
    header = (
        *("Case", "Pass", "Contender", "Device (us)", "10th to 90th percentile", "Over eager", "Of copy"),
        *("Wall (us)", "First call (ms)", "Peak (MB)"),
    )
    lines = [
        (
            case.label,
            direction,
            name,
            f"{row.device_us:.1f}",
            " to ".join(figure(time, "{:.1f}") or "?" for time in (row.device_p10_us, row.device_p90_us)),
            None if name == "copy" else figure(case.speedup(name, direction=direction), "{:.2f}x"),
            figure(case.copy_fraction(name, direction), "{:.0%}"),
            figure(row.wall_us, "{:.1f}"),
            figure(row.first_call_us and row.first_call_us / 1e3, "{:.1f}"),
            figure(row.peak_bytes and row.peak_bytes / 1e6, "{:.1f}"),
        )
        for case in cases
        for direction in DIRECTIONS
        for name in case.contenders
        if (row := case.rows.get((name, direction))) and row.device_us is not None
    ]
    return table(header, lines)
