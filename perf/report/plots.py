"""The report's pictures. A colour means the same contender in all of them."""

import functools
from collections.abc import Callable, Sequence
from statistics import geometric_mean

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from ..audit.findings import MAX_BYTES_OVER_FLOOR, MAX_INSTRUCTIONS_PER_BYTE
from ..audit.records import AuditedPass
from ..bench.comparison import Comparison
from ..workloads import BACKENDS, DIRECTIONS, LARGE_BYTES
from .targets import MIN_COPY_FRACTION

# The colour and marker of each contender. The colours stay distinct with any common colour blindness.
_STYLES = {
    "triton": ("#0072b2", "o"),
    "cupy": ("#009e73", "s"),
    "compile": ("#cc79a7", "^"),
    "stock": ("#e69f00", "D"),
    "copy": ("#555555", "_"),
}
_LOSS = "#d55e00"

# By group of workloads, and then by contender.
Values = dict[str, dict[str, list[float]]]


def _dots(axes: Axes, x: Sequence[float], y: Sequence[float], name: str, label: str | None) -> None:
    colour, marker = _STYLES[name]
    axes.plot(x, y, marker, color=colour, markersize=4, alpha=0.65, label=label)


def _legend(figure: Figure) -> None:
    handles = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if handles:
        figure.legend(
            handles.values(), handles, loc="outside lower center", ncols=len(handles), frameon=False
        )


def _ratio_axis(axes: Axes) -> None:
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(
        LogLocator(subs=(1, 2, 5) if high > 5 * low else (1, 1.2, 1.5, 2, 3, 4, 6, 8))
    )
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.xaxis.set_minor_formatter(NullFormatter())


def _strips(axes: Axes, values: Values, title: str, means: bool = False) -> None:
    """Draw a row for each group, and in it a line of dots for each contender."""
    for row, by_name in enumerate(values.values()):
        for (name, points), shift in zip(
            by_name.items(), np.linspace(-0.4, 0.4, len(by_name) + 2)[1:], strict=False
        ):
            if points:
                _dots(axes, points, [row + shift] * len(points), name, "eager" if name == "stock" else name)
            if points and means:
                axes.plot(geometric_mean(points), row + shift, "k|", markersize=11, label="geometric mean")
        axes.axhline(row + 0.5, color="#e4e4e4", linewidth=0.8)
    axes.set_yticks(range(len(values)), list(values))
    axes.set_ylim(max(len(values), 1) - 0.5, -0.5)
    axes.set_title(title, fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)


def _limit(axes: Axes, value: float, label: str, losses_below: bool) -> None:
    """Mark a limit, and tint the side of it on which a point is a loss."""
    axes.axvline(value, color=_LOSS, linewidth=1, label=label)
    low, high = axes.get_xlim()
    axes.axvspan(*((low, value) if losses_below else (value, high)), color=_LOSS, alpha=0.07, linewidth=0)
    axes.set_xlim(low, high)


def _panels(title: str) -> tuple[Figure, Sequence[Axes]]:
    figure = Figure((10, 4.6), layout="constrained")
    figure.suptitle(title)
    return figure, list(figure.subplots(1, 2, sharey=True))


def _by_group(
    cases: Sequence[Comparison], names: Sequence[str], value: Callable[[Comparison, str], float | None]
) -> Values:
    values: Values = {case.first_row.group: {name: [] for name in names} for case in cases}
    for case in cases:
        for name in names:
            values[case.first_row.group][name] += filter(None, [value(case, name)])
    return values


def speedups(cases: Sequence[Comparison], gpu: str) -> Figure:
    figure, panels = _panels(f"Speed-up in forward + backward device time: {gpu}")
    for axes, over, title in zip(panels, ("stock", "compile"), ("eager torch", "torch.compile"), strict=True):
        values = _by_group(cases, BACKENDS, functools.partial(Comparison.speedup, over=over))
        _strips(axes, values, f"over {title}", means=True)
        axes.plot([0.8, 1.25], [0, 0], alpha=0)  # Keeps both sides of 1x in view.
        _ratio_axis(axes)
        _limit(axes, 1, "slower to the left", losses_below=True)
    _legend(figure)
    return figure


def copy_fractions(cases: Sequence[Comparison], gpu: str) -> Figure:
    figure, panels = _panels(f"Bandwidth against a copy's, on the floor's bytes, from 64 MB: {gpu}")
    for axes, direction in zip(panels, DIRECTIONS, strict=True):
        fraction = functools.partial(Comparison.copy_fraction, direction=direction)
        _strips(axes, _by_group(cases, (*BACKENDS, "compile", "stock"), fraction), direction)
        axes.set_xlim(0, max(axes.get_xlim()[1], 1.05))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        _limit(axes, MIN_COPY_FRACTION, "target", losses_below=True)
    _legend(figure)
    return figure


def times(cases: Sequence[Comparison], gpu: str) -> Figure:
    groups = list(dict.fromkeys(case.first_row.group for case in cases))
    columns = min(len(groups), 4)
    rows = -(-len(groups) // columns)
    figure = Figure((10, 1.2 + 2.5 * rows), layout="constrained")
    figure.suptitle(f"Forward + backward device time against size: {gpu}")
    figure.supylabel("microseconds", fontsize=10)
    for index, group in enumerate(groups):
        axes = figure.add_subplot(rows, columns, index + 1, xscale="log", yscale="log", xlabel="input, MB")
        axes.set_title(group, fontsize=10)
        for name in _STYLES:
            points = [
                ((case.first_row.input_bytes or 0) / 1e6, _time(case, name))
                for case in cases
                if case.first_row.group == group
            ]
            if known := [(size, time) for size, time in points if time]:
                label = {"stock": "eager", "copy": "the floor's bytes at copy bandwidth"}.get(name, name)
                _dots(axes, [size for size, _ in known], [time for _, time in known], name, label)
        for axis in axes.xaxis, axes.yaxis:
            low, high = axis.get_view_interval()
            axis.set_major_locator(LogLocator(subs=(1,) if high > 30 * low else (1, 2, 5), numticks=6))
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            axis.set_minor_formatter(NullFormatter())
    _legend(figure)
    return figure


def _time(case: Comparison, name: str) -> float | None:
    """Return a contender's device time, or for "copy" what the floor's bytes would take at its bandwidth."""
    if name != "copy":
        return case.total(name)
    floors = (case.total(contender, "floor_bytes") for contender in case.contenders)
    floor, bandwidth = next(filter(None, floors), None), case.bandwidth("copy", "forward")
    return floor / bandwidth if floor and bandwidth else None


def _large_passes(passes: Sequence[AuditedPass], figures: Callable[[AuditedPass], list[float]]) -> Values:
    backends = dict.fromkeys(audited.backend for audited in passes)
    values: Values = {audited.group: {backend: [] for backend in backends} for audited in passes}
    for audited in passes:
        values[audited.group][audited.backend] += (
            figures(audited) if audited.input_bytes >= LARGE_BYTES else []
        )
    return values


def traffic(passes: Sequence[AuditedPass]) -> Figure:
    figure, (eager, floor) = _panels("Modelled bytes of each pass, for inputs from 8 MB. Not a timing")
    savings = _large_passes(passes, lambda audited: [audited.eager_bytes / audited.bytes])
    _strips(eager, savings, "Eager moves at least this many times our bytes")
    _ratio_axis(eager)
    eager.set_xlabel("eager's bytes / ours (higher is better)")
    _limit(eager, 1, "worse than eager, or over the limit, on the tinted side", losses_below=True)
    excesses = _large_passes(passes, lambda audited: [audited.bytes / audited.floor_bytes])
    _strips(floor, excesses, "We move this many times the floor")
    floor.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    floor.set_xlabel("our bytes / the floor (lower is better)")
    _limit(
        floor,
        MAX_BYTES_OVER_FLOOR,
        "worse than eager, or over the limit, on the tinted side",
        losses_below=False,
    )
    _legend(figure)
    return figure


def instructions(passes: Sequence[AuditedPass]) -> Figure:
    figure, panels = _panels("Instructions per byte of each launch, for inputs from 8 MB. Not a timing")
    for axes, direction in zip(panels, DIRECTIONS, strict=True):
        own = [audited for audited in passes if audited.direction == direction]
        values = _large_passes(
            own, lambda audited: [launch.per_byte for launch in audited.launches if launch.per_byte]
        )
        _strips(axes, values, direction)
        axes.set_xlabel("PTX instructions per byte moved (lower is better)")
        axes.set_xlim(0, max(axes.get_xlim()[1], 1.2 * MAX_INSTRUCTIONS_PER_BYTE))
        _limit(axes, MAX_INSTRUCTIONS_PER_BYTE, "limit", losses_below=False)
    _legend(figure)
    return figure
