"""The report's section for one GPU."""

from collections.abc import Callable, Sequence
from typing import Any

from matplotlib.figure import Figure

from ..bench import comparison
from ..bench.comparison import Comparison
from ..bench.results import Row
from ..common.text import figure, folded, table
from ..workloads import BACKENDS, DIRECTIONS
from . import plots, targets

# Saves a picture under a name, and returns the Markdown that shows it.
Show = Callable[[str, Figure], str]


def section(gpu: str, rows: Sequence[Row], show: Show) -> list[str]:
    cases, models = comparison.compare(rows, "layer"), comparison.compare(rows, "model")
    shown = [row for case in (*cases, *models) for row in case.rows.values()] or rows
    runs = dict.fromkeys(f"- Commit {row.commit}, {row.date[:10]}: {row.versions}" for row in shown)
    parts = [f"## Timed on {gpu}", "\n".join(runs), targets.verdicts(cases, models)]
    if cases:
        large = [case for case in cases if (case.about.input_bytes or 0) >= targets.COPY_SHARE_BYTES]
        parts.append(show("speed-up", plots.speedups(cases, gpu)))
        parts += [show("copy-share", plots.copy_shares(large, gpu))] if large else []
        parts += [show("time", plots.times(cases, gpu)), "### Losses", _losses(cases)]
    if failed := comparison.failure_lines(rows):
        parts += ["### Wrong results and errors", "\n".join(failed)]
    if others := comparison.summary(rows, ("model", "sweep"), aligned=False):
        parts += ["### Training steps and sweeps", others]
    return [*parts, folded("Every timed pass", _details(cases))] if cases else parts


def _losses(cases: Sequence[Comparison]) -> str:
    lines: list[tuple[Any, ...]] = []
    for case in cases:
        for backend in BACKENDS:
            ratios = (
                case.speedup(backend),
                case.speedup(backend, "compile"),
                case.speedup(backend, column="wall_us"),
            )
            excess = max(targets.excess_memory(case, backend) or 0, 0)
            if excess or any(ratio and ratio < 1 for ratio in ratios):
                cells = (
                    figure(ratio, "**{:.2f}x**" if ratio and ratio < 1 else "{:.2f}x") for ratio in ratios
                )
                lines.append(
                    (ratios[0] or 1, case.label, backend, *cells, f"**{excess:,.0f}**" if excess else 0)
                )
    header = (
        "Case",
        "Backend",
        "Over eager",
        "Over `torch.compile`",
        "Over eager, wall time",
        "Excess peak bytes",
    )
    lines.sort(key=lambda line: line[0])
    return table(header, [line[1:] for line in lines]) if lines else "No timed case is slower than a peer."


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
            figure(case.copy_share(name, direction), "{:.0%}"),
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
