"""Loads the *image scale*: one value for each image, such as drop path's noise, that multiplies all of it.

A load for each element would cost more than the element does. So one load serves a *run* of a tile's elements
that are adjacent in memory. The kernels' `IMAGES_PER_RUN` says how many images a run may touch:

    view                  a run is                  it may touch a second image
    ROW_MAJOR             a row of the tile         unless an image is a whole number of the view's rows
    PADDED_ROW_MAJOR      a row of the tile         never
    COLUMN_MAJOR          a vector, or an element   never
    PADDED_COLUMN_MAJOR   a vector                  unless an image is a whole number of vectors

For example, channels_last `[128, 160, 7, 7]` has two pixels in a row. Row 24 holds the last pixel of image 0
and the first of image 1, so it loads both scales, and each element selects its own. Only if an image is
smaller than a run, as `[3, 3, 3]` is, does each element load for itself.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import unspecialized
from ...annotations import Fields, Indices, Int, Pointer, Tile
from ...division import divide
from ...tiles import to_accumulator
from .addressing import TileLocation, locate_tile
from .strip import PADDED_ROW_MAJOR, ROW_MAJOR, VECTOR, Strip


class ImageScale(NamedTuple):
    """The kernel's arguments of these names. All are None if there is no image scale."""

    pointer: Pointer
    last_scale: Int  # encoded: the index of the last image's value, which is 0 if one value serves all
    image_size: Fields  # an encoded `Divisor`: C * H * W


@triton.jit
def _load(scale: ImageScale, image: Indices, TILE: tl.constexpr) -> Tile:
    """Images beyond the tensor get the last one's value, so the load needs no mask."""
    last_scale = unspecialized.decode_int(scale.last_scale, TILE.int64_offsets)
    return to_accumulator(tl.load(scale.pointer + tl.minimum(image, last_scale)))


@triton.jit
def _repeat_down_vectors(values: Tile, TILE: tl.constexpr) -> Tile:
    """Given a value for each vector of a column, return each row's, in the shape `[1, rows]`."""
    return values[:, None].broadcast_to(TILE.rows // VECTOR, VECTOR).reshape(1, TILE.rows)


@triton.jit
def load_image_scale(
    scale: ImageScale, strip: Strip, at: TileLocation, TILE: tl.constexpr, IMAGES_PER_RUN: tl.constexpr
) -> Tile:
    """Return each element's scale, in a shape that broadcasts over the tile."""
    if TILE.view == ROW_MAJOR:
        image_size = unspecialized.decode_divisor(scale.image_size, TILE.int64_offsets)
        if IMAGES_PER_RUN > 2:
            tile = _load(scale, divide(at.offsets, image_size).quotient, TILE)
        else:
            image, in_image = divide(at.row * strip.columns + strip.first_column, image_size)
            tile = _load(scale, image, TILE)[None, :]
            if IMAGES_PER_RUN == 2:
                # With a multiple of 8 channels, no vector spans two images, so one test serves each vector.
                V: tl.constexpr = TILE.channel_vector
                column_in_tile = tl.arange(0, TILE.columns) // V * V
                in_first_image = column_in_tile[:, None] < (image_size.size - in_image)[None, :]
                tile = tl.where(in_first_image, tile, _load(scale, image + 1, TILE)[None, :])

    elif TILE.view == PADDED_ROW_MAJOR or TILE.vector_down_column == 1:
        tile = _load(scale, at.image, TILE)[None, :]

    else:
        image = locate_tile(strip, at.first_row, TILE, SPACING=VECTOR).image
        tile = _repeat_down_vectors(_load(scale, image, TILE), TILE)
        if IMAGES_PER_RUN == 2:  # The padding after the last channel's plane belongs to the next image.
            in_first_image = at.before_next_plane | (at.column < strip.channel_count - 1)[:, None]
            tile = tl.where(in_first_image, tile, _repeat_down_vectors(_load(scale, image + 1, TILE), TILE))
    return tile
