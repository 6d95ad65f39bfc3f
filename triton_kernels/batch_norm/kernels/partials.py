"""The layout of the partials that one launch leaves for the next: `partials[field, partial, channel]`.

Forward's fields are a count, a mean and a sum of squared deviations. Backward's are two sums, and a third
if PReLU's slopes need a gradient. A channel has one partial for each of its columns in each split. In a toy
case of 3 channels, two pixels in a row and two splits, each field is:

                                c0  c1  c2
    split 0, columns 0..2        .   .   .     partial 0
    split 0, columns 3..5        .   .   .     partial 1
    split 1, columns 0..2        .   .   .     partial 2
    split 1, columns 3..5        .   .   .     partial 3

Each entry has one writer, and partials are merged in a fixed order. So there are no atomics, and results are
the same on every run. A launch that merges writes the same layout, with fewer partials.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import coalescing, tiles, unspecialized
from ...annotations import Indices, Int, Mask, Pointer, Tiles
from ..arguments import MergeSizes
from .strip import Strip


@triton.jit
def store_partials(
    partials: Pointer, partial_count: Int, strip: Strip, fields: Tiles, TILE: tl.constexpr
) -> None:
    """Write one partial for each column of a strip. `partial_count` is the kernel's encoded argument."""
    count = unspecialized.decode_int(partial_count, TILE.int64_offsets)
    for field in tl.static_range(len(fields)):
        field_start = partials + field * count * strip.channel_count
        tl.store(field_start + strip.partial_offset, fields[field], strip.in_matrix)


@triton.jit
def load_partials(
    partials: Pointer, partial_count: Int, strip: Strip, TILE: tl.constexpr, FIELDS: tl.constexpr
) -> Tiles:
    """Load all the partials of `strip.factor_channel`, as a `[channel, partial]` tile for each field.

    The plan has made sure that there are at most `TILE.max_partials`. The rest of each tile is zero.
    """
    count = unspecialized.decode_int(partial_count, TILE.int64_offsets)
    partial = tl.arange(0, TILE.max_partials)
    offsets = strip.factor_channel[:, None] + (partial * strip.channel_count)[None, :]
    # Lay a warp's lanes along the channels, so that the loads coalesce.
    SWAP: tl.constexpr = (1, 0) if TILE.channel_vector == 1 and strip.factor_channel.shape[0] > 1 else None
    if SWAP is not None:
        offsets = tl.max_contiguous(tl.multiple_of(offsets, (1, 1)), (coalescing.TIE_WINNER, 1))
    fields = ()
    for field in tl.static_range(FIELDS):
        field_start = partials + field * count * strip.channel_count
        fields += (coalescing.load(field_start + offsets, (partial < count)[None, :], SWAP),)
    return fields


class MergeRegion(NamedTuple):
    """What one program of a merging launch owns: a range of the partials of a few channels."""

    channel_count: Int  # These three are as in `MergeSizes`.
    partial_count: Int
    merged_count: Int
    channel: Indices
    channel_mask: Mask
    start: Int  # the range of partials that it reads
    stop: Int
    merged_index: Int  # the one partial that it writes


@triton.jit
def locate_merge_region(sizes: MergeSizes, TILE: tl.constexpr) -> MergeRegion:
    sizes = MergeSizes(*unspecialized.decode_ints(sizes, TILE.int64_offsets))
    channel_tile = tl.program_id(0) // sizes.merged_count
    merged_index = tl.program_id(0) % sizes.merged_count
    channels = tiles.channels_at(channel_tile * TILE.channels, sizes.channel_count, TILE)
    start = merged_index * sizes.partials_per_program
    return MergeRegion(
        channel_count=sizes.channel_count,
        partial_count=sizes.partial_count,
        merged_count=sizes.merged_count,
        channel=channels.number,
        channel_mask=channels.mask,
        start=start,
        stop=tl.minimum(start + sizes.partials_per_program, sizes.partial_count),
        merged_index=merged_index,
    )
