"""Loads and stores each thread's patch, in x's planes or in y's.

In channels_last, one access moves a vector of channels at one position of the patch. In NCHW it moves a
vector of positions from one row, which the thread splits into a tile for each; only the halo's columns are
loaded one by one.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import unspecialized
from ...annotations import Indices, Int, Mask, Pointer, Pointers, Tile, Tiles
from ..arguments import Geometry
from .region import Patches


class Corner(NamedTuple):
    """Where each thread's patch starts in a tensor: its top left element, not counting the halo."""

    offset: Indices
    row: Indices
    column: Indices
    exists: Mask
    geometry: Geometry


class LoadedPatch(NamedTuple):
    values: Tiles  # in the tensor's dtype, with zeros outside the plane
    inside: Tiles  # for each of them, whether it lies in the plane


@triton.jit
def locate_corner(
    patches: Patches, encoded: Geometry, SCALE: tl.constexpr, TILE: tl.constexpr, VECTORS: tl.constexpr
) -> Corner:
    """SCALE is 2 for a tensor of x's shape, and 1 for one of y's."""
    given = Geometry(*unspecialized.decode_ints(encoded, TILE.int64_offsets))
    V: tl.constexpr = VECTORS.channels * VECTORS.columns
    geometry = Geometry(
        height=given.height,
        width=given.width,
        image_stride=given.image_stride // V * V,
        channel_stride=1 if VECTORS.channels > 1 else given.channel_stride // V * V,
        row_stride=given.row_stride // V * V,
        column_stride=1 if VECTORS.adjacent_columns else given.column_stride // V * V,
    )
    row, column = patches.row * (SCALE * TILE.rows), patches.column * (SCALE * TILE.columns)
    offset = patches.image * geometry.image_stride + patches.first_channel * geometry.channel_stride
    offset += row * geometry.row_stride + column * geometry.column_stride
    return Corner(offset, row, column, patches.exists, geometry)


@triton.jit
def _in_range(start: Indices, STEP: tl.constexpr, size: Int) -> Mask:
    return start > 0 if STEP < 0 else start < size - STEP


@triton.jit
def _is_inside(corner: Corner, ROW: tl.constexpr, COLUMN: tl.constexpr) -> Mask:
    """ROW and COLUMN are counted from the corner. They are -1 in the halo above it and to its left."""
    has_row = corner.exists & _in_range(corner.row, ROW, corner.geometry.height)
    return (has_row & _in_range(corner.column, COLUMN, corner.geometry.width))[:, None]


@triton.jit
def _pointers(
    pointer: Pointer,
    corner: Corner,
    ROW: tl.constexpr,
    COLUMN: tl.constexpr,
    COUNT: tl.constexpr,
    TILE: tl.constexpr,
) -> Pointers:
    """Return the addresses of one access: COUNT columns in NCHW, and a vector of channels otherwise."""
    geometry = corner.geometry
    first = pointer + (corner.offset + ROW * geometry.row_stride) + COLUMN * geometry.column_stride
    if TILE.channels_last:
        steps = tl.arange(0, TILE.channel_vector) * geometry.channel_stride
    else:
        steps = tl.arange(0, COUNT)
    return first[:, None] + steps[None, :]


@triton.jit
def _split_columns(vectors: Tile) -> Tiles:
    """Turn `[threads, V]` into V tiles. The values stay in their registers."""
    if vectors.shape[1] == 1:
        columns = (vectors,)
    else:
        halves = vectors.reshape(vectors.shape[0], 2, vectors.shape[1] // 2)
        left, right = halves.permute(0, 2, 1).split()
        columns = _split_columns(left) + _split_columns(right)
    return columns


@triton.jit
def _join_columns(columns: Tiles, FIRST: tl.constexpr, COUNT: tl.constexpr) -> Tile:
    """The inverse of `_split_columns`, for COUNT of these tiles."""
    if COUNT == 1:
        vectors = columns[FIRST]
    else:
        left = _join_columns(columns, FIRST, COUNT // 2)
        right = _join_columns(columns, FIRST + COUNT // 2, COUNT // 2)
        vectors = tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], COUNT)
    return vectors


@triton.jit
def _load_columns(
    pointer: Pointer,
    corner: Corner,
    ROW: tl.constexpr,
    COLUMN: tl.constexpr,
    COUNT: tl.constexpr,
    TILE: tl.constexpr,
) -> LoadedPatch:
    inside = _is_inside(corner, ROW, COLUMN)
    loaded = tl.load(_pointers(pointer, corner, ROW, COLUMN, COUNT, TILE), inside, other=0)
    values = (loaded,) if TILE.channels_last else _split_columns(loaded)
    return LoadedPatch(values, [inside for _ in values])


@triton.jit
def load_patch(
    pointer: Pointer,
    corner: Corner,
    SCALE: tl.constexpr,
    BEFORE: tl.constexpr,
    AFTER: tl.constexpr,
    TILE: tl.constexpr,
    VECTORS: tl.constexpr,
) -> LoadedPatch:
    """Load a patch with a halo of BEFORE rows and columns before it, and AFTER after it. Each is 0 or 1."""
    ROWS: tl.constexpr = SCALE * TILE.rows
    COLUMNS: tl.constexpr = SCALE * TILE.columns
    V: tl.constexpr = VECTORS.columns
    values, inside = (), ()
    for row in tl.static_range(-BEFORE, ROWS + AFTER):
        for column in tl.static_range(-BEFORE, COLUMNS + AFTER):
            if column < 0 or column == COLUMNS or column % V == 0:
                more_values, more_inside = _load_columns(
                    pointer, corner, row, column, 1 if column < 0 or column == COLUMNS else V, TILE
                )
                values += more_values
                inside += more_inside
    return LoadedPatch(values, inside)


@triton.jit
def store_patch(
    pointer: Pointer,
    corner: Corner,
    values: Tiles,
    SCALE: tl.constexpr,
    TILE: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    """Store the part of a patch that lies in the plane."""
    COLUMNS: tl.constexpr = SCALE * TILE.columns
    V: tl.constexpr = VECTORS.columns
    for first in tl.static_range(0, len(values), V):
        tl.store(
            _pointers(pointer, corner, first // COLUMNS, first % COLUMNS, V, TILE),
            _join_columns(values, first, V).to(pointer.dtype.element_ty),
            _is_inside(corner, first // COLUMNS, first % COLUMNS),
        )
