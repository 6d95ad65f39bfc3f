"""The counts as tables, for the terminal and the report."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from ..common.text import table
from .count import Move
from .goals import goal_of
from .models import WHOLE
from .records import StepTraffic

_MIN_LISTED_SHARE = 0.002  # of a step's bytes. Smaller ops and sites are left out of the breakdown.
_MAX_SITES = 12


def summary(steps: Sequence[StepTraffic], aligned: bool = False) -> str:
    """One line for each model, with its target."""

    def line(step: StepTraffic) -> tuple[object, ...]:
        goal, target = goal_of(step), None
        if goal.share is not None:
            target = f"{goal.share:.0%}{' with `keep_dtype`' * goal.keep_dtype}"
            target += ": **missed**" if goal.is_missed(step) else ": met"

        def removed(left: int | None, left_before: int) -> str | None:
            if left is None:
                return None
            return "the same" if left == left_before else f"{1 - left / step.stock_bytes:.1%}"

        return (
            goal.title,
            f"{step.shape} {step.layout}",
            f"{step.stock_bytes / 1e9:.1f}",
            f"{step.removed():.1%}",
            removed(step.keep_dtype_bytes, step.fused_bytes),
            removed(step.keep_both_bytes, step.keep_dtype_bytes),
            target,
        )

    header = "Model", "Input", "Stock (GB)", "Removed by `fuse`", "With `keep_dtype`", "And `keep_layout`"
    return table((*header, "Target"), map(line, steps), aligned)


def parts(steps: Sequence[StepTraffic]) -> str:
    """A list of the models that were not counted whole. It is empty if there are none."""
    titles = defaultdict(list)
    for step in steps:
        if step.part != WHOLE:
            titles[step.part].append(goal_of(step).title)
    return "\n".join(f"- Counted of {', '.join(dict.fromkeys(own))}: {part}." for part, own in titles.items())


def _megabytes(moves: Sequence[Move], field: str) -> Counter[str]:
    totals: Counter[str] = Counter()
    for move in moves:
        totals[getattr(move, field)] += move.bytes
    return Counter({name: round(total / 1e6) for name, total in totals.items()})


def by_op(forms: Mapping[str, Sequence[Move]]) -> str:
    """The MB of each op, and its number of calls, in each form of a model. The last form gives the order."""
    columns = [(_megabytes(moves, "op"), Counter(move.op for move in moves)) for moves in forms.values()]
    listed = {
        op: None
        for sizes, _ in reversed(columns)
        for op, size in sizes.most_common()
        if size >= _MIN_LISTED_SHARE * sizes.total()
    }
    lines = [
        (op, *(f"{sizes[op]:,} ({calls[op]})" if calls[op] else None for sizes, calls in columns))
        for op in listed
    ]
    totals = "all", *(f"{sizes.total():,} ({calls.total()})" for sizes, calls in columns)
    return table(("MB (calls)", *forms), [*lines, totals], aligned=True)


def by_site(moves: Sequence[Move]) -> str:
    """The lines of the model whose torch ops move the most, in forward and backward together."""
    ops = [move for move in moves if not move.is_ours]
    lines = []
    for site, size in _megabytes(ops, "site").most_common(_MAX_SITES):
        largest = _megabytes([move for move in ops if move.site == site], "op").most_common(4)
        lines.append((site, f"{size:,}", ", ".join(f"{op} {own:,}" for op, own in largest if own)))
    return table(("Torch ops that remain, by line", "MB", "Largest ops"), lines, aligned=True)
