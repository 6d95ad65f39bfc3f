"""Holds timed rows against the targets that are set for an H100."""

from collections.abc import Sequence
from statistics import geometric_mean

from ..bench.comparison import Comparison
from ..bench.models import SMALL_BATCHES
from ..common.text import table
from ..workloads import BACKENDS, DIRECTIONS

COPY_SHARE, COPY_SHARE_BYTES = 0.85, 64_000_000
LEAST_SPEEDUP = 0.95
MEAN_SPEEDUPS = {
    "fused BN": 1.7,
    "LRN": 4,
    "softmax": 1.8,
    "padding": 2,
    "non-global pooling": 3,
    "global pooling": 1,
}
OVER_COMPILE = 1.1
RESNET_SPEEDUP = 1.25
# Batch norm may hold, beyond stock's peak, a bit per half element and partial sums; split pooling only those.
_MASK_SHARE, _PARTIALS_SHARE = 1 / 16, 0.1


def _verdict(value: float, least: float, template: str, count: int) -> str:
    return f"{'met' if value >= least else '**missed**'}: {template.format(value)} ({count} timed)"


def _worst(values: Sequence[float | None], least: float, template: str) -> str:
    known = [value for value in values if value]
    return _verdict(min(known), least, f"lowest {template}", len(known)) if known else "unmeasured"


def _mean(values: Sequence[float | None], least: float) -> str:
    known = [value for value in values if value]
    return _verdict(geometric_mean(known), least, "{:.2f}x", len(known)) if known else "unmeasured"


def excess_memory(case: Comparison, backend: str) -> float | None:
    """Return by how many bytes the peak of forward and backward passes what is allowed."""
    ours, stock = (case.total(name, "peak_bytes", "backward") for name in (backend, "stock"))
    if ours is None or stock is None:
        return None
    group = case.about.group
    share = _MASK_SHARE * (group == "fused BN") + _PARTIALS_SHARE * group.endswith(("BN", "pooling"))
    return ours - stock - share * (case.about.input_bytes or 0)


def _column(cases: Sequence[Comparison], backend: str) -> dict[str, str]:
    large = [case for case in cases if (case.about.input_bytes or 0) >= COPY_SHARE_BYTES]
    shares = [case.copy_share(backend, direction) for case in large for direction in DIRECTIONS]
    column = {
        f"{COPY_SHARE:.0%} of copy bandwidth in each pass, from 64 MB": _worst(shares, COPY_SHARE, "{:.0%}"),
        f"No workload below {LEAST_SPEEDUP}x eager": _worst(
            [case.speedup(backend) for case in cases], LEAST_SPEEDUP, "{:.2f}x"
        ),
    }
    for group, least in MEAN_SPEEDUPS.items():
        speedups = [case.speedup(backend) for case in cases if case.about.group == group]
        column[f"{least}x eager for {group}, geometric mean"] = _mean(speedups, least)
    over_compile = [case.speedup(backend, "compile") for case in cases]
    column[f"{OVER_COMPILE}x `torch.compile`, geometric mean"] = _mean(over_compile, OVER_COMPILE)

    excesses = [excess for case in cases if (excess := excess_memory(case, backend)) is not None]
    above = sum(excess > 0 for excess in excesses)
    memory = f"{f'**missed** in {above}' if above else 'met'} ({len(excesses)} measured)"
    column["Peak memory within stock's, plus mask and partial sums"] = memory if excesses else "unmeasured"
    return column


def verdicts(cases: Sequence[Comparison], models: Sequence[Comparison]) -> str:
    """Speed-ups are of forward plus backward device time, but the training step's is of wall time."""
    columns = [_column(cases, backend) for backend in BACKENDS]
    lines: list[Sequence[object]] = [(name, *(column[name] for column in columns)) for name in columns[0]]
    steps = [
        case.speedup("fused", column="wall_us")
        for case in models
        if case.about.workload == "resnet50" and int(case.about.shape.split("x")[0]) not in SMALL_BATCHES
    ]
    name = f"{RESNET_SPEEDUP}x eager for a fused ResNet-50 step at batch 128, wall time, default backend"
    lines.append((name, _worst(steps, RESNET_SPEEDUP, "{:.2f}x"), None))
    return table(("Target on an H100", *BACKENDS), lines)
