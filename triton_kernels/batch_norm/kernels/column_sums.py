"""Sums a tile down its columns, and tells what each of those sums covers.

In three views there is one *sum* for each column of the tile. In PADDED_ROW_MAJOR there is one for each
vector of a row: its 8 elements are added up, except those that are padding. `group_by_channel` then brings
the vectors of each plane together, so that the strip writes one partial for each channel.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...annotations import Indices, Int, Tile
from ...division import divide
from .addressing import padded_columns
from .strip import PADDED_COLUMN_MAJOR, PADDED_ROW_MAJOR, ROW_MAJOR, VECTOR, Strip


class _Range(NamedTuple):
    start: Indices
    stop: Indices


@triton.jit
def _without_padding(strip: Strip, TILE: tl.constexpr) -> _Range:
    """Return which elements of each PADDED_ROW_MAJOR vector belong to its plane.

    The 7x7 plane at offsets 49..97 has `range(1, 8)` of its first vector, and `range(0, 2)` of its last.
    """
    vectors = padded_columns(strip, TILE, SPACING=VECTOR)
    start = tl.minimum(tl.maximum(vectors.plane_start - vectors.offsets, 0), VECTOR)
    stop = tl.minimum(vectors.plane_start + strip.plane_size - vectors.offsets, VECTOR)
    return _Range(start, tl.where(vectors.readable, stop, start))


@triton.jit
def sum_columns(strip: Strip, tile: Tile, TILE: tl.constexpr) -> Tile:
    """The tile must be zero outside `TileLocation.summed`."""
    total = tl.sum(tile, 1)
    if TILE.view == PADDED_ROW_MAJOR:
        start, stop = _without_padding(strip, TILE)
        in_vector = tl.arange(0, VECTOR)[None, :]
        in_plane = (in_vector >= start[:, None]) & (in_vector < stop[:, None])
        total = tl.sum(tl.where(in_plane, total.reshape(TILE.columns // VECTOR, VECTOR), 0.0), 1)
    return total


@triton.jit
def broadcast_to_columns(values: Tile, TILE: tl.constexpr) -> Tile:
    """Given a value for each sum, return each column's, in the shape `[columns, 1]`."""
    if TILE.view == PADDED_ROW_MAJOR:
        values = values[:, None].broadcast_to(TILE.columns // VECTOR, VECTOR).reshape(TILE.columns)
    return values[:, None]


@triton.jit
def channel_starts(strip: Strip, TILE: tl.constexpr) -> Indices:
    """Return, for each sum, the offset in x of its channel's first element."""
    if TILE.view == PADDED_ROW_MAJOR:
        plane_start = padded_columns(strip, TILE, SPACING=VECTOR).plane_start
        offsets = tl.minimum(plane_start, (strip.channel_count - 1) * strip.plane_size)
    elif TILE.channel_vector > 1:
        offsets = strip.channel
    else:
        offsets = strip.channel * (strip.channel_width if TILE.view == ROW_MAJOR else strip.plane_size)
    return offsets


@triton.jit
def count_above(strip: Strip, row: Int, TILE: tl.constexpr) -> Indices:
    """Return how many elements each sum would have if it covered all of the matrix's rows before `row`."""
    column = strip.first_column + tl.arange(0, TILE.columns)
    if TILE.view == ROW_MAJOR:
        # A short last row leaves the columns beyond its end with one element fewer.
        V: tl.constexpr = TILE.channel_vector
        last_length = (strip.numel - (strip.rows - 1) * strip.columns) // V * V
        count = tl.minimum(row, strip.rows - (column >= last_length))
    elif TILE.view == PADDED_ROW_MAJOR:
        start, stop = _without_padding(strip, TILE)
        count = row * (stop - start)
    elif TILE.view == PADDED_COLUMN_MAJOR:
        # Count the whole planes, and then the real elements of the plane that `row` is in.
        image, row_in_image = divide(row, strip.rows_per_image)
        leading_padding = ((column + image * strip.channel_count) * strip.plane_size) & (VECTOR - 1)
        count = image * strip.plane_size + tl.minimum(
            tl.maximum(row_in_image - leading_padding, 0), strip.plane_size
        )
    else:
        count = row + tl.zeros_like(column)
    return count


@triton.jit
def group_by_channel(strip: Strip, values: Tile, TILE: tl.constexpr) -> Tile:
    """Rearrange a value for each PADDED_ROW_MAJOR vector as `[channel, vector of its plane]`.

    Both axes must be powers of two, so the rest is filled with zeros. With 7x7 planes, 18 channels of 7
    vectors become a 32 by 8 array.
    """
    index = tl.arange(0, TILE.factor_count * TILE.max_plane_vectors)
    plane, vector = index // TILE.max_plane_vectors, index % TILE.max_plane_vectors
    exists = (plane < strip.planes_in_strip) & (vector < strip.vectors_per_plane)
    vector_in_tile = tl.where(exists, plane * strip.vectors_per_plane + vector, 0)
    picked = tl.gather(values, vector_in_tile.to(tl.int32), 0)
    return tl.where(exists, picked, 0.0).reshape(TILE.factor_count, TILE.max_plane_vectors)
