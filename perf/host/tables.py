"""Host times as tables, for the terminal and the report."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import geometric_mean

from ..common.text import table
from .records import MODEL, FirstUse, Ratio

# The most host time that each group may take, in multiples of stock's.
LIMITS = {
    MODEL: 1.3,
    "fused BN": 1.2,
    **dict.fromkeys(("softmax", "padding", "global pooling", "non-global pooling"), 1.8),
}

LEGEND = """\
**Measured on a CPU, and no GPU time**: forward plus backward in bfloat16 and channels_last, through the real
launch path, over stock's in the same run. The driver is a stub whose calls are free, so the few microseconds
that a real one takes for each launch are left out on both sides. Models' convolutions only allocate.
Inference is the forward pass alone."""


def summary(ratios: Sequence[Ratio], aligned: bool = False) -> str:
    """One line for each model and for each group of layers, with a column for each backend and version."""
    lines: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in sorted(ratios, key=lambda row: row.group != MODEL):
        name = row.case if row.group == MODEL else row.group
        lines[name, row.group][f"{row.backend}, {row.versions}"].append(row.ratio)
    columns = list(dict.fromkeys(column for line in lines.values() for column in line))

    def cell(values: list[float], limit: float | None) -> str | None:
        if not values:
            return None
        highest = f", highest {max(values):.2f}" if len(values) > 1 else ""
        missed = " (missed)" if limit and round(max(values), 2) > limit else ""
        return f"{geometric_mean(values):.2f}{highest}{missed}"

    rows = [
        (name, LIMITS.get(group), *(cell(line[column], LIMITS.get(group)) for column in columns))
        for (name, group), line in lines.items()
    ]
    return table(("Host time / stock's", "At most", *columns), rows, aligned)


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
                f"{each:.0f}"
                for each in (row.microseconds, row.stock_microseconds, row.launches, row.stock_launches)
            ),
        )
        for row in ratios
    ]
    return table(header, rows, aligned)


def first_use(steps: Sequence[FirstUse], aligned: bool = False) -> str:
    header = "First step, with empty caches", "Backend", "Versions", "Cores", "Wait (s)", "CPU time (s)"
    rows = [
        (row.case, row.backend, row.versions, row.cores, f"{row.seconds:.1f}", f"{row.cpu_seconds:.1f}")
        for row in steps
    ]
    return table(header, rows, aligned)
