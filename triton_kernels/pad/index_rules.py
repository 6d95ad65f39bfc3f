"""The two rules by which an axis is padded. With 4 positions, padded by 2 before and 2 after:

    padded position    0 1 2 3 4 5 6 7
    replication        a a a b c d d d      `a` has the copies 0, 1 and 2.
    reflection         c b a b c d c b      `b` has the copies 1, 3 and 7.

Forward asks `fold` which position a padded one copies. Backward asks `axis_copies` the reverse.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..annotations import Indices, Int


@triton.jit
def fold(index: Indices, size: Int, REFLECT: tl.constexpr) -> Indices:
    """Bring an index that may lie in the padding, and so be negative, into an axis of `size` positions."""
    if REFLECT:
        result = tl.minimum(tl.abs(index), 2 * (size - 1) - index)
    else:
        result = tl.minimum(tl.maximum(index, 0), size - 1)
    return result


class AxisCopies(NamedTuple):
    """The padded positions along one axis that are copies of an input position, in rising order.

    Copy `n` lies at `first + copy_offset(copies, n)`, and exists if that offset is less than `length`.
    """

    first: Indices
    length: Indices  # 0 or less where all copies are cropped away
    # The offsets of copies 1 and 2, for reflection. Replication's copies are consecutive.
    second: Indices
    third: Indices


@triton.jit
def axis_copies(
    index: Indices, size: Int, before: Int, padded_size: Int, REFLECT: tl.constexpr
) -> AxisCopies:
    """Return the copies of positions on an axis that has `before` positions of padding at its start."""
    if REFLECT:
        # The candidates are the mirror image before the start, the position's own copy, and the mirror image
        # beyond the end. The first and last positions are their own mirror images, and count only once.
        before_start, own = before - index, before + index
        beyond_end = before_start + 2 * (size - 1)
        uncropped = tl.where(own >= 0, own, tl.where(beyond_end >= 0, beyond_end, padded_size))
        first = tl.where(before_start >= 0, before_start, uncropped)
        second = tl.where(first < own, own, tl.where(first < beyond_end, beyond_end, padded_size))
        third = tl.where(second < beyond_end, beyond_end, padded_size)
        copies = AxisCopies(
            first=first, length=padded_size - first, second=second - first, third=third - first
        )
    else:
        first = tl.where(index == 0, 0, tl.minimum(tl.maximum(index + before, 0), padded_size))
        stop = tl.where(index == size - 1, padded_size, tl.minimum(index + before + 1, padded_size))
        copies = AxisCopies(first=first, length=stop - first, second=1, third=2)
    return copies


@triton.jit
def copy_offset(copies: AxisCopies, n: Int, REFLECT: tl.constexpr) -> Indices:
    """Return how far copy `n` lies behind the first."""
    return tl.where(n == 0, 0, tl.where(n == 1, copies.second, copies.third)) if REFLECT else n
