"""Finds where a tile of a strip lies in x, and which of its elements to read, write and sum."""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import coalescing
from ...annotations import Indices, Int, Mask
from ...division import divide_vectors
from .strip import PADDED_COLUMN_MAJOR, PADDED_ROW_MAJOR, ROW_MAJOR, VECTOR, Strip


class TileLocation(NamedTuple):
    first_row: Int
    column: Indices  # one for each column of the tile
    row: Indices  # one for each row
    image: Indices  # of each row

    # These are `[column, row]`. The three masks differ only in padded views and ragged tensors.
    offsets: Indices  # in x
    readable: Mask  # the same for all elements of a vector, so that loads vectorize
    writable: Mask  # the readable vectors, except one that starts in the previous plane
    summed: Mask  # the elements that count in their column's sums
    before_next_plane: Mask  # only for PADDED_COLUMN_MAJOR: false for the padding after a plane

    # For a ragged tensor, as in `tiles.load_ragged`.
    in_tensor: Mask
    is_last_tile: Mask


class PaddedColumns(NamedTuple):
    """Where the columns of a PADDED_ROW_MAJOR tile lie. These are single elements, unlike a strip's columns.

    Offsets count from the start of an image.
    """

    offsets: Indices
    plane_start: Indices  # the offset of the first real element of the column's plane
    readable: Mask
    writable: Mask
    factor_index: Indices  # for a writable element, where its channel is in `Strip.factor_channel`


@triton.jit
def padded_columns(strip: Strip, TILE: tl.constexpr, SPACING: tl.constexpr) -> PaddedColumns:
    """Locate every column of a PADDED_ROW_MAJOR tile or, with `SPACING=VECTOR`, the first of each vector.

    Each plane takes `strip.vectors_per_plane` vectors of the tile, starting with the one that holds its first
    element. For 7x7 planes, in the strip that starts at channel 0:

        columns     0..55    56..111    112..167
        offsets     0..55    48..103    96..151
        the plane   0..48    49..97     98..146
    """
    column = tl.arange(0, TILE.columns // SPACING) * SPACING
    vector = column // VECTOR
    plane = vector // strip.vectors_per_plane  # counted from the strip's first
    first_plane = strip.first_column
    plane_start = (first_plane + plane) * strip.plane_size
    vector_start = (plane_start // VECTOR + vector - plane * strip.vectors_per_plane) * VECTOR
    offsets = vector_start + column % VECTOR
    readable = (plane < strip.planes_in_strip) & (vector_start < plane_start + strip.plane_size)
    in_next_plane = offsets >= plane_start + strip.plane_size
    return PaddedColumns(
        offsets=offsets,
        plane_start=plane_start,
        readable=readable,
        writable=readable & (vector_start >= plane_start),
        factor_index=tl.minimum(plane + in_next_plane, TILE.factor_count - 1).to(tl.int32),
    )


@triton.jit
def locate_tile(strip: Strip, first_row: Int, TILE: tl.constexpr, SPACING: tl.constexpr = 1) -> TileLocation:
    """Locate the tile that starts at `first_row`.

    With `SPACING=VECTOR`, locate only the first element of each vector: one for each byte of the ReLU mask.
    """
    COLUMN_SPACING: tl.constexpr = SPACING if TILE.contiguous_rows else 1
    ROW_SPACING: tl.constexpr = SPACING // COLUMN_SPACING
    V: tl.constexpr = TILE.vector_down_column
    column = strip.first_column + tl.arange(0, TILE.columns // COLUMN_SPACING) * COLUMN_SPACING
    row_in_tile = tl.arange(0, TILE.rows // ROW_SPACING) * ROW_SPACING
    row = first_row // TILE.rows * TILE.rows + row_in_tile
    in_strip = (row < strip.stop_row // V * V)[None, :]
    readable = (column < strip.columns)[:, None] & in_strip
    is_last_tile = strip.rows - first_row <= TILE.rows

    if TILE.view == PADDED_ROW_MAJOR:
        image = row
        padded = padded_columns(strip, TILE, SPACING)
        offsets = (
            padded.offsets[:, None]
            + (image * (strip.channel_count * strip.plane_size // VECTOR * VECTOR))[None, :]
        )
        readable = padded.readable[:, None] & in_strip
        writable = padded.writable[:, None] & in_strip
        # The padding is summed too, in columns of its own, and `sum_columns` drops those after the loop.
        summed, before_next_plane = readable, readable

    elif TILE.view == PADDED_COLUMN_MAJOR:
        # As much as possible is computed from a vector's first row, so that it is done once for each vector.
        vector_row = first_row // TILE.rows * TILE.rows + row_in_tile // VECTOR * VECTOR
        in_vector = (row_in_tile % VECTOR)[None, :]
        image = vector_row // strip.rows_per_image.size
        plane_start = (column[:, None] + (image * strip.channel_count)[None, :]) * strip.plane_size
        # Where each vector starts, relative to its plane. A 65x65 plane at offset 4,225 has one element of
        # padding before it, so its vectors start at -1, 7, 15 and so on up to 4,223.
        row_in_image = (vector_row - image * strip.rows_per_image.size)[None, :]
        vector_in_plane = row_in_image - (plane_start & (VECTOR - 1))
        offsets = (plane_start + vector_in_plane) // VECTOR * VECTOR + in_vector
        readable &= vector_in_plane < strip.plane_size
        writable = readable & (vector_in_plane >= 0)
        before_next_plane = in_vector < strip.plane_size - vector_in_plane
        # One unsigned comparison tests both ends of the plane, since a negative position becomes huge.
        length = tl.where(readable, strip.plane_size, 0)
        summed = (vector_in_plane + in_vector).to(tl.uint64 if TILE.int64_offsets else tl.uint32) < length
        # Up to one whole vector of padding may follow the tensor's last element.
        in_last_rows = strip.rows - first_row <= TILE.rows + VECTOR
        is_last_tile = in_last_rows & (strip.columns - strip.first_column <= TILE.columns)

    else:
        # ROW_MAJOR needs `image` only for an input with strides of its own.
        image, in_plane = divide_vectors(row, strip.rows_per_image, V if SPACING == 1 else 1)
        if TILE.view == ROW_MAJOR:
            offsets = column[:, None] + (row * strip.columns)[None, :]
            # Mask the end of a short last row. In this view, V > 1 only when another input is NCHW. The plan
            # then takes `simple_view`, in which each row is one pixel, so that no row is short.
            if V == 1:
                last_length = strip.numel - (strip.rows - 1) * strip.columns
                last_length = (
                    (last_length + TILE.vector_along_row - 1) // TILE.vector_along_row * TILE.vector_along_row
                )
                readable &= (column < last_length)[:, None] | (row < strip.rows - 1)[None, :]
        else:  # COLUMN_MAJOR
            plane = column[:, None] + (image * strip.channel_count)[None, :]
            offsets = plane * (strip.plane_size // V * V) + in_plane[None, :]
            if V == 1:  # Lay a warp's lanes down the column, so that accesses coalesce.
                offsets = tl.max_contiguous(tl.multiple_of(offsets, (1, 1)), (1, coalescing.TIE_WINNER))
        writable, summed, before_next_plane = readable, readable, readable

    in_tensor = offsets < strip.numel
    if TILE.ragged and TILE.view == ROW_MAJOR:
        summed &= in_tensor
    return TileLocation(
        first_row=first_row,
        column=column,
        row=row,
        image=image,
        offsets=offsets,
        readable=readable,
        writable=writable,
        summed=summed,
        before_next_plane=before_next_plane,
        in_tensor=in_tensor,
        is_last_tile=is_last_tile,
    )
