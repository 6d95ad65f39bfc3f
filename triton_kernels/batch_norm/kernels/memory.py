"""Loads and stores a tile. Loads give the accumulator type, with zeros where the tile is not readable."""

import triton
import triton.language as tl

from ... import tiles
from ...annotations import Pointer, Tile
from ...matrix import Strides
from .addressing import TileLocation
from .strip import PADDED_COLUMN_MAJOR, PADDED_ROW_MAJOR, VECTOR


@triton.jit
def load_tile(pointer: Pointer, at: TileLocation, TILE: tl.constexpr) -> Tile:
    """Load from a tensor that has x's strides."""
    if TILE.ragged:
        tile = tiles.load_ragged(pointer + at.offsets, at.readable, at.in_tensor, at.is_last_tile)
    else:
        tile = tl.load(pointer + at.offsets, at.readable, other=0.0)
    return tiles.to_accumulator(tile)


@triton.jit
def load_strided_tile(
    pointer: Pointer, strides: Strides, at: TileLocation, TILE: tl.constexpr, ACCESS: tl.constexpr
) -> Tile:
    """Load from the residual or from grad_output. `strides` and ACCESS are None if it has x's strides."""
    IS_PADDED: tl.constexpr = TILE.view == PADDED_COLUMN_MAJOR or TILE.view == PADDED_ROW_MAJOR
    if ACCESS is None:
        tile = load_tile(pointer, at, TILE)
    elif IS_PADDED and ACCESS.contiguous_axis == tiles.PIXELS:
        # The plan has made sure that the tensor differs from x only by a gap after each image.
        gap = tiles.decode_strides(strides, TILE.int64_offsets).image_gap // VECTOR * VECTOR
        pointers = pointer + at.offsets + (at.image * gap)[None, :]
        tile = tiles.to_accumulator(tl.load(pointers, at.readable, other=0.0))
    else:
        # The plan has made sure that these strides take a column as the channel, and a row as the pixel.
        decoded = tiles.decode_strides(strides, TILE.int64_offsets)
        offsets = tiles.offsets(decoded, channel=at.column, pixel=at.row, image=at.image, ACCESS=ACCESS)
        mask = at.readable & at.in_tensor if TILE.ragged else at.readable
        tile = tiles.to_accumulator(tl.load(pointer + offsets, mask, other=0.0))
    return tile


@triton.jit
def store_tile(pointer: Pointer, at: TileLocation, tile: Tile, TILE: tl.constexpr) -> None:
    """Store to a tensor that has x's strides, as every output does."""
    tile = tile.to(pointer.dtype.element_ty)
    if TILE.ragged:
        tiles.store_ragged(pointer + at.offsets, tile, at.writable, at.in_tensor, at.is_last_tile)
    else:
        tl.store(pointer + at.offsets, tile, at.writable)
