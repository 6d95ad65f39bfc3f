"""Cuts a tensor into the matrix that batch norm's kernels walk.

They all see it as a matrix in which each column belongs to one channel. A program owns a strip: one
tile's width of columns, and a range of rows. There are four ways to cut that matrix.

ROWS     Memory is the matrix, row after row. A row holds several pixels of channels_last data, or several
         images of tiny NCHW planes, as many as make its length a multiple of 16 bytes.
GROUPED  A row is an image of small, odd NCHW planes, and a strip has a group of whole channels. Each plane
         is widened to 16-byte bounds, and a thread keeps to one vector of one plane, so what is its
         neighbour's can wait until after the loop.
PLANES   A column is a channel of NCHW data, running through its planes one image after another.
ROUNDED  As PLANES, with each plane widened to 16-byte bounds. Sums drop the neighbours' elements.

A vector that spans two widened planes is written by the program of the plane in which it starts.
"""

import math
from typing import NamedTuple

from ..._plan_tools import cdiv, round_up
from ..._schedule import Buffer
from ..matrix import CHANNELS, VECTOR, PixelMatrix
from ..planning import needs_int64

ROWS, GROUPED, PLANES, ROUNDED = range(4)

LINE = 64  # 2-byte elements in a cache line: the usual width of a tile of ROWS.
# Below this many elements, widening a plane would waste over a quarter of the lanes, and ROWS is better.
_TINY_PLANE = 24
# Below this many, a tile takes neighbouring channels together, so as to use the sectors between their planes.
SMALL_PLANE = 256
_FEW_IMAGES = 4  # Fewer leave most rows of a GROUPED tile empty.


class Problem(NamedTuple):
    """A dense x, and other tensors of its shape."""

    x: PixelMatrix
    others: tuple[PixelMatrix | None, ...]  # None for one that is absent or laid out like x
    itemsize: int
    crowded: bool = False  # whether the kernel needs more than the usual registers

    @classmethod
    def of(cls, dense: Buffer, *others: Buffer | None) -> "Problem":
        x = PixelMatrix.of(dense.shape, dense.strides)
        images = (None if other is None else PixelMatrix.of(dense.shape, other.strides) for other in others)
        return cls(x, tuple(None if other == x else other for other in images), dense.itemsize)

    @property
    def wide(self) -> bool:
        return needs_int64(
            self.x.channels * self.x.pixel_count, *(other.max_offset for other in self.others if other)
        )


class Cut(NamedTuple):
    kind: int
    columns: int
    rows: int
    inner: int = 1  # adjacent columns that belong to one channel; for GROUPED, vectors
    others: tuple[PixelMatrix | None, ...] = ()

    @property
    def plane_vectors(self) -> int:
        """For GROUPED, a bound on `inner`. Having just two keeps the variants few."""
        if self.kind != GROUPED:
            return 0
        return 8 if self.inner <= 8 else SMALL_PLANE // VECTOR

    def table(self, tile_columns: int) -> int:
        """How many channels' statistics a program holds."""
        if self.kind == GROUPED:
            return 32 if self.inner <= 8 else 16
        return tile_columns * (2 if self.kind == ROUNDED else 1)

    def block_columns(self, tile_columns: int) -> int:
        """How many of `columns` a strip has. For GROUPED they are channels, and the table holds one more."""
        if self.kind == GROUPED:
            return min(tile_columns // (VECTOR * self.inner), self.table(tile_columns) - 1)
        return tile_columns


def plain_cut(problem: Problem) -> Cut:
    """One column per channel. It suits any strides, but odd sizes get narrow accesses."""
    x = problem.x
    return Cut(
        ROWS if x.access.contiguous_axis == CHANNELS else PLANES, x.channels, x.pixel_count, 1, problem.others
    )


def vector_cut(problem: Problem, min_rows: int) -> Cut | None:
    """Return a cut with 16-byte accesses and full tiles, where the plain cut may lack them."""
    x, others = problem.x, problem.others
    if x.access.contiguous_axis == CHANNELS:
        return _fold(x, others, 1, min_rows)
    cut = _fold(x, others, x.plane_size, min_rows) if x.plane_size < _TINY_PLANE else None
    if cut is None and x.plane_size % VECTOR and x.plane_size > VECTOR:
        if all(_is_uniform(other) or _is_aligned_slice(other, x) for other in others):
            widened = round_up(x.plane_size + VECTOR - math.gcd(x.plane_size, VECTOR), VECTOR)
            others = tuple(map(_by_image, others))
            # With whole vectors in an image, a channel's plane has the same place in its vectors in each.
            if widened <= SMALL_PLANE and x.channels * x.plane_size % VECTOR == 0 and x.images >= _FEW_IMAGES:
                return Cut(GROUPED, x.channels, x.images, widened // VECTOR, others)
            return Cut(ROUNDED, x.channels, x.images * widened, 1, others)
    return cut


def _is_aligned_slice(other: PixelMatrix | None, x: PixelMatrix) -> bool:
    """Whether it differs from NCHW x only by gaps of whole vectors between images, like a slice of `cat`."""
    if other is None or (other.channel_stride, other.pixel_stride) != (x.plane_size, 1):
        return False
    return other.image_stride % VECTOR == x.channels * x.plane_size % VECTOR == 0


def _by_image(other: PixelMatrix | None) -> PixelMatrix | None:
    """See each image of a slice as one plane, so that its `skip` is the gap between images."""
    if other is None or _is_uniform(other):
        return other
    return other.as_one_channel()._replace(image_stride=other.image_stride)


def _is_uniform(other: PixelMatrix | None) -> bool:
    """Whether the tensor can follow any cut of x: it is laid out like x, or is one value expanded."""
    return other is None or other.channel_stride == other.pixel_stride == other.image_stride == 0


def _fold(x: PixelMatrix, others: tuple[PixelMatrix | None, ...], inner: int, min_rows: int) -> Cut | None:
    """Cut into ROWS, of a whole number of periods: runs that pass through every channel once."""
    period, periods = x.channels * inner, x.pixel_count // inner
    if not all(_is_uniform(other) for other in others):
        # Slices of a concatenation have gaps between images, so a row can hold just one.
        if inner == 1 or period % VECTOR or periods < min_rows:
            return None
        if not all(
            other is None or (other.channel_stride, other.pixel_stride) == (inner, 1) for other in others
        ):
            return None
        rows = (
            other and PixelMatrix(periods, period, 1, other.image_stride, 1, other.image_stride)
            for other in others
        )
        return Cut(ROWS, period, periods, inner, tuple(rows))
    # Rows of whole lines are best, and then rows of whole sectors, as long as there are plenty of them.
    for multiple, fewest_rows in ((LINE, 3 * min_rows), (2 * VECTOR, min_rows), (VECTOR, min_rows)):
        group = multiple // math.gcd(period, multiple)
        if periods >= group * fewest_rows:
            return Cut(ROWS, group * period, cdiv(periods, group), inner, others)
    return None
