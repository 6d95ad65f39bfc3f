"""Loads and stores rows of each thread's patch.

In channels_last, one access moves a vector of channels at one position of the patch. In NCHW it moves a
vector of positions from one row, which the thread splits into a tile for each. Only the halo's columns are
then loaded one by one.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...annotations import Pointer, Tile, Tiles
from .addressing import Corner, inside_bits, mask_at, pointers_at

_ACCESS_BITS = tl.constexpr(128)


class LoadedRows(NamedTuple):
    elements: Tiles  # in the tensor's dtype, with zeros outside the plane
    inside: Tiles  # the `inside_bits` of each


@triton.jit
def _halves(vectors: Tile) -> Tiles:
    """Cut each thread's vector in two. The values stay in their registers."""
    return vectors.reshape(vectors.shape[0], 2, vectors.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _split_columns(vectors: Tile) -> Tiles:
    """Turn `[threads, V]` into V tiles."""
    if vectors.shape[1] == 1:
        columns = (vectors,)
    else:
        left, right = _halves(vectors)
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
) -> LoadedRows:
    """Load COUNT columns in one access. In channels_last COUNT is 1."""
    pointers = pointers_at(pointer, corner, ROW, COLUMN, COUNT * TILE.channel_vector, TILE)
    vectors = tl.load(pointers, mask_at(corner, ROW, COLUMN), other=0)
    elements = (vectors,) if TILE.channels_last else _split_columns(vectors)
    return LoadedRows(elements, inside=(inside_bits(corner, ROW, COLUMN),) * COUNT)


@triton.jit
def load_rows(
    pointer: Pointer,
    corner: Corner,
    FIRST: tl.constexpr,
    STOP: tl.constexpr,
    TILE: tl.constexpr,
    ACCESS: tl.constexpr,
) -> LoadedRows:
    """Load `range(FIRST, STOP)` of a patch's rows, each with its halo."""
    COLUMNS: tl.constexpr = ACCESS.columns
    BEFORE: tl.constexpr = ACCESS.halo_before
    AFTER: tl.constexpr = ACCESS.halo_after
    V: tl.constexpr = ACCESS.column_vector
    elements, inside = (), ()
    for row in tl.static_range(FIRST, STOP):
        for column in tl.static_range(-BEFORE, COLUMNS + AFTER):
            if column < 0 or column % V == 0:  # An access starts here.
                more_elements, more_inside = _load_columns(
                    pointer, corner, row, column, 1 if column < 0 or column == COLUMNS else V, TILE
                )
                elements += more_elements
                inside += more_inside
    return LoadedRows(elements, inside)


@triton.jit
def _store_vectors(
    pointer: Pointer,
    corner: Corner,
    vectors: Tile,
    ROW: tl.constexpr,
    COLUMN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    COUNT: tl.constexpr = vectors.shape[1]
    mask = mask_at(corner, ROW, COLUMN)
    if COUNT * vectors.dtype.primitive_bitwidth > _ACCESS_BITS:
        # Eight half channels have become float32. Triton would deal them to two threads, in shared memory.
        low, high = _halves(vectors)
        pointers = pointers_at(pointer, corner, ROW, COLUMN, COUNT // 2, TILE)
        tl.store(pointers, low, mask)
        tl.store(pointers + COUNT // 2, high, mask)
    else:
        tl.store(pointers_at(pointer, corner, ROW, COLUMN, COUNT, TILE), vectors, mask)


@triton.jit
def store_rows(
    pointer: Pointer,
    corner: Corner,
    elements: Tiles,
    FIRST: tl.constexpr,
    TILE: tl.constexpr,
    ACCESS: tl.constexpr,
) -> None:
    """Store the rows of a patch from row FIRST on, as far as they lie in the plane. They have no halo."""
    COLUMNS: tl.constexpr = ACCESS.columns
    V: tl.constexpr = ACCESS.column_vector
    for i in tl.static_range(0, len(elements), V):
        vectors = _join_columns(elements, FIRST=i, COUNT=V).to(pointer.dtype.element_ty)
        _store_vectors(pointer, corner, vectors, ROW=FIRST + i // COLUMNS, COLUMN=i % COLUMNS, TILE=TILE)
