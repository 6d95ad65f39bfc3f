"""The second launch of a split reduction. The partials are already divided by the area, so it only adds.

The partials have the result's layout, with each pixel replaced by one pixel for each split. `split_stride` is
the distance between two partials of one result. For results `a`, `b` and `c`, in two splits:

    NCHW, three pixels              a0 a1 b0 b1 c0 c1     split_stride = 1
    channels_last, three channels   a0 b0 c0 a1 b1 c1     split_stride = 3, the channel count
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import tiles, unspecialized
from ...annotations import Int, Pointer


class FinishTile(NamedTuple):
    results: int
    splits: int
    int64_offsets: bool


class FinishSizes(NamedTuple):
    result_count: Int
    splits: Int
    split_stride: Int


@triton.jit
def finish_kernel(partials: Pointer, result: Pointer, sizes: FinishSizes, TILE: tl.constexpr) -> None:
    """A program writes `TILE.results` consecutive elements, and reads each of their partials once."""
    result_count, splits, split_stride = unspecialized.decode_ints(sizes, TILE.int64_offsets)
    index = tl.program_id(0).to(result_count.dtype) * TILE.results + tl.arange(0, TILE.results)
    exists = index < result_count
    first_partial = index // split_stride * splits * split_stride + index % split_stride

    total = tiles.zeros(partials, TILE.splits, TILE.results)
    for first_split in range(0, splits, TILE.splits):
        split = first_split + tl.arange(0, TILE.splits)
        mask = (split < splits)[:, None] & exists[None, :]
        total += tl.load(partials + (split * split_stride)[:, None] + first_partial[None, :], mask, other=0.0)
    tl.store(result + index, tl.sum(total, 0).to(result.dtype.element_ty), exists)
