"""Host times as tables, for the terminal and the report."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import geometric_mean

from ..common.text import table
from ..workloads import FUSED_GROUPS
from .records import MODEL, FirstUse, Ratio

# The most host time that each group may take, in multiples of stock's.
LIMITS = {
    MODEL: 1.3,
    **dict.fromkeys(FUSED_GROUPS, 1.2),
    **dict.fromkeys(("softmax", "cross-entropy", "padding", "global pooling", "non-global pooling"), 1.8),
}

LEGEND = """\
**Timed on a CPU, not on a GPU.** Each figure is our host time divided by stock's in the same run, so lower
is better. It covers forward and backward in bfloat16 and channels_last, through the real launch path;
inference is the forward pass alone. The driver is a stub whose calls are free, so both sides lack the
few microseconds that a real driver takes for each launch. The models' convolutions only allocate."""


def is_missed(group: str, ratio: float) -> bool:
    """Return whether a ratio, as the tables round it, is above the limit of its group."""
    return group in LIMITS and round(ratio, 2) > LIMITS[group]


def summary(ratios: Sequence[Ratio], aligned: bool = False) -> str:
    """One line for each model and for each group of layers, with a column for each backend and version."""
    lines: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in sorted(ratios, key=lambda row: row.group != MODEL):
        name = row.case if row.group == MODEL else row.group
        lines[name, row.group][f"{row.backend}, {row.versions}"].append(row.ratio)
    columns = list(dict.fromkeys(column for line in lines.values() for column in line))

    def cell(values: list[float], group: str) -> str | None:
        if not values:
            return None
        highest = f", highest {max(values):.2f}" if len(values) > 1 else ""
        missed = " (missed)" if is_missed(group, max(values)) else ""
        return f"{geometric_mean(values):.2f}{highest}{missed}"

    rows = [
        (name, LIMITS.get(group), *(cell(line[column], group) for column in columns))
        for (name, group), line in lines.items()
    ]
    return table(("Host time / stock's", "Target", *columns), rows, aligned)


def every_case(ratios: Sequence[Ratio], aligned: bool = False) -> str:
    header = (
        "Case",
        "Backend",
        "Versions",
        "Ratio",
        "Ours (us)",
        "Stock (us)",
        "Our launches",
        "Stock's launches",
    )
    rows = [
        (
            *(row.case, row.backend, row.versions, f"{row.ratio:.2f}"),
            *(
                f"{value:.0f}"
                for value in (row.microseconds, row.stock_microseconds, row.launches, row.stock_launches)
            ),
        )
        for row in ratios
    ]
    return table(header, rows, aligned)


def first_use(first_uses: Sequence[FirstUse], aligned: bool = False) -> str:
    header = "First step, with empty caches", "Backend", "Versions", "Cores", "Wait (s)", "CPU time (s)"
    rows = [
        (row.case, row.backend, row.versions, row.cores, f"{row.seconds:.1f}", f"{row.cpu_seconds:.1f}")
        for row in first_uses
    ]
    return table(header, rows, aligned)
