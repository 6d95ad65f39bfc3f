"""Chooses how batch norm's kernels walk a tensor.

They all see it as a matrix in which each column belongs to one channel. A program owns a strip: one
tile's width of columns, and a range of rows. There are three ways to cut that matrix.

ROWS     Memory is the matrix, row after row. A row holds several pixels of channels_last data, or several
         images of small NCHW planes, as many as make its length a multiple of 16 bytes.
PLANES   A column is a channel of NCHW data, running through its planes one image after another.
ROUNDED  As PLANES, with each plane widened to 16-byte bounds. Sums drop the neighbours' elements. A vector
         that spans two planes is written by the program of the plane in which it starts.
"""

import math
from typing import NamedTuple

from ..._plan_tools import cdiv, round_up
from ..device import Device
from ..planning import (
    CHANNELS,
    PIXELS,
    VECTOR,
    Access,
    Image,
    Shape,
    best_block,
    divisors,
    is_wide,
    opaque,
    span,
    tile_elements,
)

ROWS, PLANES, ROUNDED = range(3)

# A 128-byte line of halves: the usual width of a tile of ROWS.
_LINE = 64
_FEW_ROWS = 256
# The lengths of a tile along a plane. They are few, so that a new image size rarely compiles a kernel.
_PLANE_TILE_ROWS = (4096, 512, 64)
# Each column of a strip costs 24 bytes of partial sums. With this many rows that is 5% of the traffic.
_MIN_ROWS = 80
# Larger planes waste under 3% of their lanes as ROUNDED, and would give ROWS too many partial sums.
_SMALL_PLANE = 256
# One launch does it all if no program has more elements than this. Even at a quarter of one processor's
# bandwidth that takes about as long as the two launches that it saves.
_SMALL_STRIP = 65536


class View(NamedTuple):
    """The compile-time part of a walk."""

    kind: int
    columns: int  # of a tile
    rows: int
    column_vector: int  # a known factor of the number of columns
    row_vector: int  # and of a plane's rows
    ragged: bool  # the tensor's last vector is incomplete
    wide: bool

    @property
    def owns_mask_bytes(self) -> bool:
        """Whether the eight elements of each mask byte fall in one tile."""
        return (self.column_vector if self.kind == ROWS else self.row_vector) == VECTOR


class Walk(NamedTuple):
    programs: int
    warps: int
    slots: int  # partial sums per channel; 0 if each program owns whole channels
    view: View
    # For the kernels: the sizes, then each other tensor's strides, the view, and each one's access.
    # Strides and access are None for a tensor that is absent or laid out like x.
    arguments: tuple[object, ...]


class _Cut(NamedTuple):
    kind: int
    columns: int
    rows: int
    inner: int = 1  # adjacent columns that belong to one channel
    others: tuple[Image | None, ...] = ()


def plan_walk(
    shape: Shape,
    strides: Shape,
    other_strides: tuple[Shape | None, ...],
    itemsize: int,
    reduces: bool,
    may_fuse: bool,
    device: Device,
) -> Walk:
    """Plan for a dense x and for other tensors of its shape. `may_fuse` allows the one-launch kernels."""
    x = Image.of(shape, strides)
    images = (None if other is None else Image.of(shape, other) for other in other_strides)
    others = tuple(None if other == x else other for other in images)
    numel = x.channels * x.pixels
    wide = is_wide(numel, *(other.reach for other in others if other))
    elements = tile_elements(itemsize)

    cut = _plain_cut(x, others)
    small = numel * itemsize < device.large_bytes
    if may_fuse and (small or x.pixels < _MIN_ROWS):
        columns, rows, warps = _fused_tile(cut, itemsize, small, wide)
        if columns * cut.rows <= _SMALL_STRIP:
            return _walk(x, cut, columns, rows, warps, cdiv(cut.rows, rows), wide, fused=True)

    cut = _vector_cut(x, others, _MIN_ROWS if reduces else _MIN_ROWS // 2) or cut
    if cut.kind == ROWS or any(other and other.access.unit == CHANNELS for other in cut.others):
        # Over few rows, wider tiles give a program more of them to spread its reductions over.
        rows = elements // (2 * _LINE if cut.rows < _FEW_ROWS and cut.columns >= 2 * _LINE else _LINE)
    else:
        rows = min(best_block(cut.rows, _PLANE_TILE_ROWS, enough=0.6), elements)
    columns = elements // rows
    # Before and after its loop, a program spends as many instructions as on two tiles, or on four if it sums.
    tiles = span(cdiv(cut.rows, rows), cdiv(cut.columns, columns), device, at_least=4 if reduces else 2)
    return _walk(x, cut, columns, rows, 8, tiles, wide, fused=False)


def _plain_cut(x: Image, others: tuple[Image | None, ...]) -> _Cut:
    """One column per channel. It suits any strides, but odd sizes get narrow accesses."""
    return _Cut(ROWS if x.access.unit == CHANNELS else PLANES, x.channels, x.pixels, 1, others)


def _fused_tile(cut: _Cut, itemsize: int, small: bool, wide: bool) -> tuple[int, int, int]:
    """Return columns, rows and warps for programs that own whole channels."""
    elements = tile_elements(itemsize)
    if cut.kind == PLANES:
        rows = min(best_block(cut.rows, _PLANE_TILE_ROWS, enough=0.25), elements)
        return elements // rows, rows, 8
    if small:
        # The narrowest strips that have 16-byte accesses, to use as many processors as possible. Each loop
        # turn waits for memory, so tiles are doubled where twice the warps have the registers for it.
        doubled = itemsize == 2 and cut.columns % VECTOR == 0 and not (wide or any(cut.others))
        return VECTOR, elements // VECTOR * (1 + doubled), 8 * (1 + doubled)
    return _LINE, elements // _LINE, 8


def _vector_cut(x: Image, others: tuple[Image | None, ...], min_rows: int) -> _Cut | None:
    """Return a cut with 16-byte accesses and full tiles, where the plain cut may lack them."""
    if x.access.unit == CHANNELS:
        return _fold(x, others, 1, min_rows)
    aligned = x.plane % VECTOR == 0
    cut = _fold(x, others, x.plane, min_rows) if x.plane < (_LINE if aligned else _SMALL_PLANE) else None
    if cut is None and not aligned and x.plane > VECTOR and all(_is_uniform(other) for other in others):
        widened = round_up(x.plane + VECTOR - math.gcd(x.plane, VECTOR), VECTOR)
        return _Cut(ROUNDED, x.channels, x.images * widened, 1, others)
    return cut


def _is_uniform(other: Image | None) -> bool:
    """Whether the tensor can follow any cut of x: it is laid out like x, or is one value expanded."""
    return other is None or other.channel_stride == other.pixel_stride == other.image_stride == 0


def _fold(x: Image, others: tuple[Image | None, ...], inner: int, min_rows: int) -> _Cut | None:
    """Cut into ROWS, of a whole number of periods: runs that pass through every channel once."""
    period, periods = x.channels * inner, x.pixels // inner
    if not all(_is_uniform(other) for other in others):
        # Slices of a concatenation have gaps between images, so a row can hold just one.
        if inner == 1 or period % VECTOR or periods < min_rows:
            return None
        if not all(
            other is None or (other.channel_stride, other.pixel_stride) == (inner, 1) for other in others
        ):
            return None
        rows = (
            other and Image(periods, period, 1, other.image_stride, 1, other.image_stride) for other in others
        )
        return _Cut(ROWS, period, periods, inner, tuple(rows))
    for multiple in (_LINE, VECTOR):
        group = multiple // math.gcd(period, multiple)
        if periods >= group * min_rows:
            return _Cut(ROWS, group * period, cdiv(periods, group), inner, others)
    return None


def _access(other: Image | None) -> Access | None:
    if other is None:
        return None
    # Vectors of 2 and 4, and single images, would each be one more variant to compile.
    unit, vector, linear = other.access
    if unit == PIXELS:
        return Access(unit, VECTOR if vector == VECTOR and other.plane % VECTOR == 0 else 1, False)
    return Access(unit, VECTOR if vector == VECTOR else 1, linear)


def _walk(
    x: Image, cut: _Cut, columns: int, rows: int, warps: int, tiles: int, wide: bool, fused: bool
) -> Walk:
    numel = x.channels * x.pixels
    splits = cdiv(cut.rows, tiles * rows)
    slots = 0 if fused else splits * cut.columns // x.channels
    wide = wide or is_wide(cut.rows, 3 * x.channels * max(slots, 1))  # Each channel has three statistics.
    accesses = [_access(other) for other in cut.others]
    units = {access.unit for access in accesses if access}
    whole_columns = cut.columns % VECTOR == 0 and (cut.kind == ROWS or CHANNELS in units)
    whole_rows = cut.kind == ROUNDED or (x.plane % VECTOR == 0 and (cut.kind == PLANES or PIXELS in units))
    ragged = numel % VECTOR != 0 and (cut.kind == ROUNDED or (cut.kind == ROWS and whole_columns))
    view = View(
        cut.kind, columns, rows, VECTOR if whole_columns else 1, VECTOR if whole_rows else 1, ragged, wide
    )

    blocks = cdiv(cut.columns, columns)
    image_rows = cut.rows // x.images if cut.kind == ROUNDED else x.plane
    counts = opaque(x.plane, numel, cut.columns, cut.rows, tiles, cut.columns // x.channels)
    sizes = counts, divisors(blocks, x.channels, cut.inner, image_rows)
    strides = [other and other.strides for other in cut.others]
    return Walk(blocks * splits, warps, slots, view, (sizes, *strides, view, *accesses))
