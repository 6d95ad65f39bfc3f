"""Where each thread's patch lies in a tensor: in x's planes or in y's.

A position is a compile-time ROW and COLUMN, counted from the patch's corner. So each is -1 in the halo above
the patch and to its left.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import unspecialized
from ...annotations import Indices, Int, Mask, Pointer, Pointers
from ..arguments import Geometry
from .region import Patches


class Corner(NamedTuple):
    """Each thread's top left element, not counting the halo."""

    offset: Indices
    row: Indices
    column: Indices
    exists: Mask
    geometry: Geometry  # decoded


@triton.jit
def locate_corner(patches: Patches, encoded: Geometry, ACCESS: tl.constexpr) -> Corner:
    given = Geometry(*unspecialized.decode_ints(encoded, patches.row.dtype == tl.int64))
    V: tl.constexpr = ACCESS.channel_vector * ACCESS.column_vector
    geometry = Geometry(
        height=given.height,
        width=given.width,
        image_stride=given.image_stride // V * V,
        channel_stride=1 if ACCESS.channel_vector > 1 else given.channel_stride // V * V,
        row_stride=given.row_stride // V * V,
        column_stride=1 if ACCESS.adjacent_columns else given.column_stride // V * V,
    )
    row, column = patches.row * ACCESS.rows, patches.column * ACCESS.columns
    offset = patches.image * geometry.image_stride + patches.first_channel * geometry.channel_stride
    offset += row * geometry.row_stride + column * geometry.column_stride
    return Corner(offset, row, column, patches.exists, geometry)


@triton.jit
def pointers_at(
    pointer: Pointer,
    corner: Corner,
    ROW: tl.constexpr,
    COLUMN: tl.constexpr,
    COUNT: tl.constexpr,
    TILE: tl.constexpr,
) -> Pointers:
    """Return the `[threads, COUNT]` addresses of one access: of channels in channels_last, or of columns."""
    geometry = corner.geometry
    first = pointer + (corner.offset + ROW * geometry.row_stride) + COLUMN * geometry.column_stride
    steps = tl.arange(0, COUNT) * (geometry.channel_stride if TILE.channels_last else 1)
    return first[:, None] + steps[None, :]


@triton.jit
def _in_range(start: Indices, STEP: tl.constexpr, size: Int) -> Mask:
    """Whether `0 <= start + STEP < size`. No patch starts so far out that a step back could stay outside."""
    return start > 0 if STEP < 0 else start < size - STEP


@triton.jit
def mask_at(corner: Corner, ROW: tl.constexpr, COLUMN: tl.constexpr) -> Mask:
    """Return the mask of an access. A vector never straddles the plane's edge."""
    has_row = corner.exists & _in_range(corner.row, ROW, corner.geometry.height)
    return (has_row & _in_range(corner.column, COLUMN, corner.geometry.width))[:, None]


@triton.jit
def _range_bits(start: Indices, STEP: tl.constexpr, size: Int) -> Indices:
    """`_in_range`, made by spreading a sign bit."""
    negative_if_in_range = -start if STEP < 0 else start - (size - STEP)
    return (negative_if_in_range >> (start.dtype.primitive_bitwidth - 1)).to(tl.int32)


@triton.jit
def inside_bits(corner: Corner, ROW: tl.constexpr, COLUMN: tl.constexpr) -> Indices:
    """Return -1, which has all bits set, where a position lies in the plane, and 0 where it does not.

    A thread has only seven predicate registers. If the arithmetic used the loads' own masks, ptxas would free
    those registers by finishing with one load before it issues the next.
    """
    has_row = _range_bits(corner.row, ROW, corner.geometry.height)
    return (has_row & _range_bits(corner.column, COLUMN, corner.geometry.width))[:, None]
