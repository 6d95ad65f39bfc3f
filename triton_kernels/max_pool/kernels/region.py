"""Which channels and patches a program owns, and which of them each thread takes. See `../plan.py`."""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import unspecialized
from ...annotations import Indices, Int, Mask, Tile
from ...division import Divisor, divide
from ...tiles import Channels
from ..arguments import PatchDivisors, PatchSizes


class Region(NamedTuple):
    """A range of the patches of a tile's channels."""

    channels: Channels  # Those beyond the tensor repeat its last one, and are masked.
    channel_count: Int
    partial_index: Int  # this program's place among those that share its channels
    partial_count: Int
    start: Int  # the range of patches
    stop: Int
    tile_count: Int
    patches_across: Divisor
    patches_down: Divisor
    # One entry for each thread:
    first_channel: Indices
    patch_in_tile: Indices


class Patches(NamedTuple):
    """Each thread's patch. Its row and column are counted in patches."""

    image: Indices
    first_channel: Indices
    row: Indices
    column: Indices
    exists: Mask


@triton.jit
def locate_region(sizes: PatchSizes, divisors: PatchDivisors, TILE: tl.constexpr) -> Region:
    sizes = PatchSizes(*unspecialized.decode_ints(sizes, TILE.int64_offsets))
    divisors = PatchDivisors(*unspecialized.decode_divisors(divisors, TILE.int64_offsets))
    partial_index, channel_tile = divide(tl.program_id(0), divisors.channel_tiles)
    channel = channel_tile * TILE.channels + tl.arange(0, TILE.channels)
    start = partial_index * sizes.patches_per_program
    patch_count = tl.minimum(sizes.patches_per_program, sizes.patch_count - start)

    thread = tl.arange(0, TILE.threads)
    if TILE.channels_last:
        THREADS_PER_PATCH: tl.constexpr = TILE.channels // TILE.channel_vector
        channel_in_tile = thread % THREADS_PER_PATCH * TILE.channel_vector
        patch_in_tile = thread // THREADS_PER_PATCH
    else:
        channel_in_tile, patch_in_tile = thread // TILE.patches, thread % TILE.patches
    return Region(
        channels=Channels(tl.minimum(channel, sizes.channel_count - 1), channel < sizes.channel_count),
        channel_count=sizes.channel_count,
        partial_index=partial_index,
        partial_count=sizes.partial_count,
        start=start,
        stop=start + patch_count,
        tile_count=(patch_count + TILE.patches - 1) // TILE.patches,
        patches_across=divisors.patches_across,
        patches_down=divisors.patches_down,
        first_channel=channel_tile * TILE.channels + channel_in_tile,
        patch_in_tile=patch_in_tile,
    )


@triton.jit
def locate_patches(region: Region, tile_index: Int, TILE: tl.constexpr) -> Patches:
    patch = region.start + tile_index * TILE.patches + region.patch_in_tile
    batch_row, column = divide(patch, region.patches_across)
    image, row = divide(batch_row, region.patches_down)
    exists = (patch < region.stop) & (region.first_channel < region.channel_count)
    return Patches(image, region.first_channel, row, column, exists)


@triton.jit
def spread(per_channel: Tile, TILE: tl.constexpr) -> Tile:
    """Given a value for each of `Region.channels`, return the tile in which each element has its own."""
    if TILE.channels_last:
        repeated = per_channel[None, :].broadcast_to(TILE.patches, TILE.channels)
    else:
        repeated = per_channel[:, None].broadcast_to(TILE.channels, TILE.patches)
    return repeated.reshape(TILE.threads, TILE.channel_vector)


@triton.jit
def sum_by_channel(tile: Tile, TILE: tl.constexpr) -> Tile:
    """Return a sum for each of `Region.channels`."""
    if TILE.channels_last:
        sums = tl.sum(tile.reshape(TILE.patches, TILE.channels), 0)
    else:
        sums = tl.sum(tile.reshape(TILE.channels, TILE.patches), 1)
    return sums
