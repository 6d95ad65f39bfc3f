"""What `explain` returns, and how it prints."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

# A norm that fused no activation, or missed a step, has a verdict in its reason: from one of these to
# the first "; ".
NOTHING_FOLLOWS = "nothing follows to fuse"
MISSED = "missed"
COMPOSED = "ran as separate ops, for want of a kernel"

_MAX_REASONS = 5


class Row(NamedTuple):
    """One call of one layer."""

    layer: str  # its name in `named_modules`
    kind: str  # its class's name
    shape: tuple[int, ...]  # of its input
    backend: str  # "triton", "cupy", "torch", or "stock" if the layer's own code ran
    fused: tuple[str, ...]  # such as ("add", "relu")
    reason: str  # why no kernel ran, or why no more was fused

    @property
    def missed(self) -> bool:
        """Whether this is a norm of ours, and an op of a kind that it can fuse ran after it unfused."""
        return self.reason.startswith(MISSED)


class Explanation(tuple[Row, ...]):
    """The rows, in the order in which the layers ran. It prints as a table and a summary."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "\n".join([*_table(self), *_summary(self)])


def _table(rows: Explanation) -> list[str]:
    lines = [Row._fields]
    for layer, kind, shape, backend, fused, reason in rows:
        cells = layer or "(model)", kind, "x".join(map(str, shape)), backend, " + ".join(fused) or "-"
        lines.append((*cells, reason))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def _summary(rows: Explanation) -> Iterator[str]:
    on_kernels = [row for row in rows if row.backend not in ("torch", "stock")]
    fused = [row for row in rows if row.fused]
    yield f"layer calls: {len(rows)}, on kernels: {len(on_kernels)}, fused: {len(fused)}"
    total = sum(map(_size, rows))
    if not total:
        return

    outcomes: Counter[str] = Counter(dict.fromkeys(("fused", "with nothing to fuse", "missed", "stock"), 0))
    reasons: Counter[str] = Counter()
    for row in rows:
        outcomes[_outcome(row)] += _size(row)
        reasons.update(dict.fromkeys(_losses(row), _size(row)))
    shares = ", ".join(f"{_share(size, total)} {outcome}" for outcome, size in outcomes.items())
    yield f"by input size: {_share(sum(map(_size, on_kernels)), total)} on kernels; {shares}"
    if reasons:
        yield "main reasons:"
        for reason, size in reasons.most_common(_MAX_REASONS):
            yield f"{_share(size, total):>6}  {reason}"


def _size(row: Row) -> int:
    return math.prod(row.shape)


def _share(size: int, total: int) -> str:
    """Only none is 0%, and only all is 100%."""
    text = f"{size / total:.0%}"
    return "<1%" if text == "0%" and size else ">99%" if text == "100%" and size < total else text


def _outcome(row: Row) -> str:
    if row.backend == "stock":
        return "stock"
    return "fused" if row.fused else "missed" if row.missed else "with nothing to fuse"


def _losses(row: Row) -> Iterator[str]:
    """Yield what keeps this call from being as fast as it could be."""
    if row.backend == "stock":
        yield f"stock {row.kind}: {row.reason}"
        return
    about_backend = row.reason
    if row.reason.startswith((MISSED, NOTHING_FOLLOWS)):
        about_fusion, _, about_backend = row.reason.partition("; ")
        if row.missed:
            yield about_fusion
    if row.backend == "torch" and about_backend:
        yield f"torch ops: {about_backend}"
    elif about_backend.endswith(COMPOSED):
        yield f"{row.backend}: {about_backend}"
