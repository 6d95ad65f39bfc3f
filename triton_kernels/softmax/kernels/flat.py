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
def load(
    pointer: Pointer, tile_index: Int, pixel_count: Int, other: Tile, TILE: tl.constexpr, C: tl.constexpr
) -> Tile:
    """Load a tile of pixels with all C channels, in the accumulator type. The padding gets `other`."""
    offsets, in_tile, in_tensor, is_last_tile = _flat_range(tile_index, pixel_count, TILE, C)
    flat = tiles.load_ragged(pointer + offsets, in_tile, in_tensor, is_last_tile)
    index = tl.arange(0, TILE.channels * TILE.pixels)  # in the tile
    pixel_start = index % TILE.pixels * C
    channel = index // TILE.pixels
    tile = tiles.to_accumulator(tl.gather(flat, pixel_start + channel, 0)).reshape(TILE.channels, TILE.pixels)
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
