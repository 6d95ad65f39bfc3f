"""The report's pictures. A colour means the same contender in all of them."""

import functools
from collections.abc import Callable, Sequence
from statistics import geometric_mean

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from ..audit.findings import BYTES_LIMIT, INSTRUCTION_BUDGET
from ..audit.records import AuditedPass
from ..bench.comparison import Comparison
from ..workloads import BACKENDS, DIRECTIONS, LARGE_BYTES
from .targets import COPY_SHARE

# Told apart with any common colour blindness, and by marker too.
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
    values: Values = {case.about.group: {name: [] for name in names} for case in cases}
    for case in cases:
        for name in names:
            values[case.about.group][name] += filter(None, [value(case, name)])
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


def copy_shares(cases: Sequence[Comparison], gpu: str) -> Figure:
    figure, panels = _panels(f"Share of copy bandwidth, on the floor's bytes, from 64 MB: {gpu}")
    for axes, direction in zip(panels, DIRECTIONS, strict=True):
        share = functools.partial(Comparison.copy_share, direction=direction)
        _strips(axes, _by_group(cases, (*BACKENDS, "compile", "stock"), share), direction)
        axes.set_xlim(0, max(axes.get_xlim()[1], 1.05))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        _limit(axes, COPY_SHARE, "target", losses_below=True)
    _legend(figure)
    return figure


def times(cases: Sequence[Comparison], gpu: str) -> Figure:
    groups = list(dict.fromkeys(case.about.group for case in cases))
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
                ((case.about.input_bytes or 0) / 1e6, _time(case, name))
                for case in cases
                if case.about.group == group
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
    if name != "copy":
        return case.total(name)
    floors = (case.total(each, "floor_bytes") for each in case.contenders)
    floor, bandwidth = next(filter(None, floors), None), case.bandwidth("copy", "forward")
    return floor / bandwidth if floor and bandwidth else None


def _audited(passes: Sequence[AuditedPass], figures: Callable[[AuditedPass], list[float]]) -> Values:
    backends = dict.fromkeys(each.backend for each in passes)
    values: Values = {each.group: {backend: [] for backend in backends} for each in passes}
    for each in passes:
        values[each.group][each.backend] += figures(each) if each.input_bytes >= LARGE_BYTES else []
    return values


def traffic(passes: Sequence[AuditedPass]) -> Figure:
    figure, (floor, eager) = _panels("Modelled bytes of each pass, for inputs from 8 MB. Not a timing")
    _strips(floor, _audited(passes, lambda each: [each.bytes / each.floor_bytes]), "ours / the floor")
    floor.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    _limit(floor, BYTES_LIMIT, "worse on the tinted side", losses_below=False)
    _strips(
        eager, _audited(passes, lambda each: [each.eager_bytes / each.bytes]), "eager's lower bound / ours"
    )
    _ratio_axis(eager)
    _limit(eager, 1, "worse on the tinted side", losses_below=True)
    _legend(figure)
    return figure


def instructions(passes: Sequence[AuditedPass]) -> Figure:
    figure, panels = _panels("Instructions a byte of each launch, for inputs from 8 MB. Not a timing")
    for axes, direction in zip(panels, DIRECTIONS, strict=True):
        own = [each for each in passes if each.direction == direction]
        values = _audited(own, lambda each: [launch.per_byte for launch in each.launches if launch.per_byte])
        _strips(axes, values, direction)
        axes.set_xlim(0, max(axes.get_xlim()[1], 1.2 * INSTRUCTION_BUDGET))
        _limit(axes, INSTRUCTION_BUDGET, "budget", losses_below=False)
    _legend(figure)
    return figure
