"""The flat path: vectorized access to dense channels_last tensors whose channel count is no multiple of 8.

With 19 channels of a half type, pixels start every 38 bytes, so a `[channels, pixels]` tile would load 2
bytes at a time. But a tile's pixels are one contiguous stretch of memory, and every 8 pixels end on a 16-byte
boundary. So the program loads that stretch as a flat array, in vectors, and rearranges it with `tl.gather`,
which goes through shared memory. Here are C = 3 channels of pixels a to d, in a tile of 4 x 4. A real tile
has at least 64 pixels.

    flat index    0  1  2  3  4  5  6  7  8  9 10 11 12 13 14 15
    memory       a0 a1 a2 b0 b1 b2 c0 c1 c2 d0 d1 d2  .  .  .  .      The last four are masked.

                        |  load: tile[channel, pixel] = flat[pixel * C + channel]
                        v
    channel 0    a0 b0 c0 d0
    channel 1    a1 b1 c1 d1
    channel 2    a2 b2 c2 d2
    padding       .  .  .  .      A tile's sides are powers of two.

A store does the reverse. `tl.gather` works on one axis, so both see the tile as a flat array too, in which
`tile[channel, pixel]` is at `channel * TILE.pixels + pixel`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import tiles
from ...annotations import Indices, Int, Mask, Pointer, Tile


class _FlatRange(NamedTuple):
    """A tile's stretch of memory, with the masks that `tiles.load_ragged` takes."""

    offsets: Indices
    in_tile: Mask  # whole vectors
    in_tensor: Mask  # single elements
    is_last_tile: Mask


@triton.jit
def _flat_range(tile_index: Int, pixel_count: Int, TILE: tl.constexpr, C: tl.constexpr) -> _FlatRange:
    index = tl.arange(0, TILE.channels * TILE.pixels)
    offsets = tile_index * (TILE.pixels * C) + index
    return _FlatRange(
        offsets=offsets,
        in_tile=index < TILE.pixels * C,
        in_tensor=offsets < pixel_count * C,
        is_last_tile=pixel_count - tile_index * TILE.pixels <= TILE.pixels,
    )


@triton.jit
def _gather_across_banks(flat: Tile, pixel_start: Indices, channel: Indices) -> Tile:
    """Return `flat[pixel_start + channel]`, with a sixth of the bank conflicts but a few more instructions.

    `tl.gather` stores elements to shared memory one at a time. A warp's lanes hold vectors of 8, so they
    would store 16 bytes apart, in only 8 banks. Listing every vector's first element, then every second one
    and so on, makes them store side by side. That reordering moves no data.
    """
    VECTORS: tl.constexpr = flat.numel // 8
    reordered = flat.reshape(VECTORS, 8).trans().reshape(8 * VECTORS)
    near = (pixel_start + channel % 8).to(tl.uint32)  # Channels that are 8 apart share this arithmetic.
    return tl.gather(reordered, (near % 8 * VECTORS + near // 8).to(tl.int32) + channel // 8, 0)


@triton.jit
def load(
    pointer: Pointer,
    tile_index: Int,
    pixel_count: Int,
    other: Tile,
    TILE: tl.constexpr,
    ALGORITHM: tl.constexpr,
) -> Tile:
    """Load a tile of pixels with all their channels, in the accumulator type. The padding gets `other`."""
    C: tl.constexpr = ALGORITHM.flat_channels
    offsets, in_tile, in_tensor, is_last_tile = _flat_range(tile_index, pixel_count, TILE, C)
    flat = tiles.load_ragged(pointer + offsets, in_tile, in_tensor, is_last_tile)
    index = tl.arange(0, TILE.channels * TILE.pixels)  # in the tile
    pixel_start = index % TILE.pixels * C
    channel = index // TILE.pixels
    if ALGORITHM.spreads_banks:
        gathered = _gather_across_banks(flat, pixel_start, channel)
    else:
        gathered = tl.gather(flat, pixel_start + channel, 0)
    tile = tiles.to_accumulator(gathered).reshape(TILE.channels, TILE.pixels)
    return tl.where((tl.arange(0, TILE.channels) < C)[:, None], tile, other)


@triton.jit
def store(
    pointer: Pointer, tile_index: Int, pixel_count: Int, tile: Tile, TILE: tl.constexpr, C: tl.constexpr
) -> None:
    SIZE: tl.constexpr = TILE.channels * TILE.pixels
    index = tl.arange(0, SIZE)  # in memory
    if C >= 8:
        # Divide by C once for each vector of 8, which extends at most into the next pixel. With C = 19, the
        # vector at 16 starts at pixel 0, and counts channels 16 to 23. From 19 on, those wrap around. They
        # are channels 0 to 4 of pixel 1, which is C rows up in the tile, and one column to the right.
        vector_start = index // 8 * 8
        channel = vector_start % C + index % 8
        wrap_around = tl.where(channel < C, 0, 1 - C * TILE.pixels)
        source = channel * TILE.pixels + vector_start // C + wrap_around
    else:
        source = index % C * TILE.pixels + index // C
    # The masked elements all read one address of shared memory, which causes no bank conflict.
    source = tl.where(index < C * TILE.pixels, source, 0)
    flat = tl.gather(tile.to(pointer.dtype.element_ty).reshape(SIZE), source, 0)
    offsets, in_tile, in_tensor, is_last_tile = _flat_range(tile_index, pixel_count, TILE, C)
    tiles.store_ragged(pointer + offsets, flat, in_tile, in_tensor, is_last_tile)
