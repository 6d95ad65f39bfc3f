"""Sees a tensor as a matrix in which each column belongs to one channel. Nothing is copied.

In such a *view*, batch norm is simple: sum down the columns, then scale and shift each column. The difficulty
is to do so with vectors, which are aligned groups of 8 elements (16 bytes of a half type), whatever the
layout and the sizes. That takes four kinds of view. Below, `c1` is an element of channel 1.

Mind the orientation. `../matrix.py` describes a tensor as `[channels, pixels]`, with channels as rows, but a
view has them as columns. A tile in registers is indexed `[column, row]`, so there channels come first again.

ROW_MAJOR: memory runs along the rows. The matrix is the tensor's memory, cut into rows of equal length.

    channels_last [64, 64, 56, 56]       c0 c1 ... c63       a row is one pixel:
                                         c0 c1 ... c63       200,704 rows of 64 columns

    Rows of 27 channels would not start on a vector. So a row takes several pixels, and each channel has
    several columns. 8 pixels would make a row of whole vectors. 64 make it whole 128-byte cache lines, which
    is preferred if it leaves plenty of rows. The last row may be short.

    channels_last [32, 27, 56, 56]       c0 ... c26 c0 ... c26 ...       a row is 64 pixels:
                                         c0 ... c26 c0 ... c26 ...       1,568 rows of 1,728 columns

    NCHW with tiny planes is seen in the same way, with one or several images in a row.

    NCHW [256, 512, 3, 3]                c0 (9 times) c1 (9 times) ...   a row is one image:
                                         c0 (9 times) c1 (9 times) ...   256 rows of 4,608 columns

    Each column gives a partial sum that must be written and merged, which costs too much for larger planes.

COLUMN_MAJOR: memory runs down the columns. A column is one channel's planes, one image after another.

    NCHW [64, 64, 56, 56]                c0 c1 ... c63   |  image 0:
                                         :  :      :     |  3,136 rows
                                         c0 c1 ... c63   |  image 1, and so on:
                                         :  :      :     |  200,704 rows of 64 columns

The other two kinds are for NCHW planes whose size is no multiple of 8. Most such planes start and end partway
through a vector. A *padded plane* is all the vectors that a plane touches, so its *padding* is real elements
of the neighbouring planes. With 7x7 planes, each is padded from 49 elements to 56:

                         6 vectors      1 vector       5 vectors        1 vector
    offsets in memory  | 0 ....... 47 | 48  49 .. 55 | 56 ........ 95 | 96 97  98 .. 103 | 104 ...
    channel            | c0           | c0  c1       | c1             | c1     c2        | c2
    padded plane 0     [-----------------------------]
    padded plane 1                    [--------------------------------------------------]
    padded plane 2                                                    [--------------------------

A vector that spans two planes is therefore read twice. Sums leave the padding out. The vector is written only
once, with the plane in which it starts, and its last elements take the next channel's scale and shift.

PADDED_COLUMN_MAJOR: as COLUMN_MAJOR, with padded planes. The padding is in different rows of each tile, so
    the kernel must test every element in its loop.

    NCHW [16, 256, 65, 65]               c0 c1 ... c255  |  image 0: 4,225 elements,
                                         :  :      :     |  padded to 4,232 rows
                                         c0 c1 ... c255  |  image 1, and so on:
                                         :  :      :     |  67,712 rows of 256 columns

PADDED_ROW_MAJOR: a row is one image, made of its padded planes. It is for small planes. If an image is a
    whole number of vectors, the padding has the same positions in every row. So the kernel can sum it along
    with the rest, and drop those elements once, after its loop.

    NCHW [64, 512, 7, 7]                 [56 of c0] [56 of c1] ... [56 of c511]      a row is one image:
                                         [56 of c0] [56 of c1] ... [56 of c511]      64 rows of 512 planes

    In the other views, a column is one element wide. Here a column of the view is a whole padded plane, while
    a column of a tile is still one element. So there are three units. For the example, in bfloat16:

    unit      what is counted in it                                  example
    plane     `columns` of a `View` or a `Strip`                     512
              `planes_per_strip`, and the partials of a strip        18
    vector    `vectors_per_plane`                                    7
              the sums that a program has after its loop             128, of which 18 * 7 = 126 are used
    element   `columns` of a tile                                    1,024, of which 126 * 8 = 1,008 are used

`simple_view` has one column for each channel and one row for each pixel: ROW_MAJOR for channels_last, and
COLUMN_MAJOR for NCHW. It suits any sizes and strides, but does not always vectorize. A single launch always
takes it. Other launches ask `vectorized_view`, which takes the first line that applies:

    channels_last or 1x1 planes, with enough rows                                     ROW_MAJOR
    channels_last or 1x1 planes, with too few                                         `simple_view`
    NCHW, H*W < 24, with enough rows                                                  ROW_MAJOR
    NCHW, H*W a multiple of 8, or below 8                                             `simple_view`
    NCHW, padded planes of at most 256 elements, C*H*W a multiple of 8, and N >= 4    PADDED_ROW_MAJOR
    any other NCHW                                                                    PADDED_COLUMN_MAJOR

"Enough rows" means that rows of whole vectors would number at least 80, or 40 for a sweep that does not sum.
`_MIN_ROWS` in `tiling.py` explains that. A line is also skipped if its view cannot follow the strides of the
residual or of the output's gradient, such as those of the other layout. The last resort is `simple_view`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from ..._norm_arguments import Epilogue
from ..._plan_tools import cdiv
from ..._schedule import Buffer
from ..matrix import CHANNELS, VECTOR, PixelMatrix
from ..planning import needs_int64

# The values of `View.kind`.
ROW_MAJOR, PADDED_ROW_MAJOR, COLUMN_MAJOR, PADDED_COLUMN_MAJOR = range(4)

LINE_ELEMENTS = 64  # of a half type, in a 128-byte cache line
_SECTOR_ELEMENTS = 16  # of a half type, in a 32-byte sector
# Planes of fewer elements prefer ROW_MAJOR. Padding wastes most on the smallest planes (3x3 is padded to 16),
# while ROW_MAJOR's partials grow with the plane. The exact boundary is only a tuned choice.
_TINY_PLANE = 24
# Below this many, a tile takes neighbouring channels together, so as to use the sectors between their planes.
SMALL_PLANE = 256
_MIN_IMAGES = 4  # for PADDED_ROW_MAJOR. Fewer would leave most rows of its tile empty.


class OtherInputs(NamedTuple):
    """The inputs that have x's shape but may have strides of their own. All other tensors have x's strides.

    A field is None if that input is absent or has x's strides, so that x's offsets serve for it.
    """

    grad_output: PixelMatrix | None = None
    residual: PixelMatrix | None = None

    @property
    def strided(self) -> list[PixelMatrix]:
        """Those that do have strides of their own."""
        return [other for other in self if other is not None]

    def map(self, function: Callable[[PixelMatrix], PixelMatrix]) -> "OtherInputs":
        return OtherInputs(*(None if other is None else function(other) for other in self))


class Layouts(NamedTuple):
    """How a kernel's inputs lie in memory. x is dense: NCHW or channels_last, without gaps."""

    x: PixelMatrix
    itemsize: int  # of the widest image, since that decides how many registers a tile takes
    others: OtherInputs = OtherInputs()
    scale_stride: int | None = None  # of the image scale, if there is one
    activation_first: bool = False

    @classmethod
    def of(
        cls,
        x: Buffer,
        epilogue: Epilogue[Buffer] | None = None,
        *,
        y: Buffer | None = None,
        grad_output: Buffer | None = None,
    ) -> "Layouts":
        epilogue = epilogue or Epilogue()
        dense = PixelMatrix.of(x.shape, x.strides)

        def if_different(other: Buffer | None) -> PixelMatrix | None:
            matrix = None if other is None else PixelMatrix.of(x.shape, other.strides)
            return None if matrix == dense else matrix

        return cls(
            x=dense,
            itemsize=(y or grad_output or x).itemsize,
            others=OtherInputs(if_different(grad_output), if_different(epilogue.residual)),
            scale_stride=None if epilogue.image_scale is None else epilogue.image_scale.strides[0],
            activation_first=epilogue.activation_first,
        )

    def only_x(self) -> "Layouts":
        """The layouts for a kernel whose images all have x's strides."""
        return self._replace(others=OtherInputs())

    @property
    def numel(self) -> int:
        return self.x.channels * self.x.pixel_count

    @property
    def reads_skip_slices(self) -> bool:
        """Whether this is `x + activation(z)` on vectorized slices of channels, in x's layout.

        YOLO's blocks split their input and concatenate their outputs, so most of their residuals and
        gradients are such slices. These variants have a tile and a register limit of their own.
        """
        if not (self.activation_first and self.others.strided):
            return False
        if self.x.access.contiguous_axis == CHANNELS:
            accesses = (other.access for other in self.others.strided)
            return all(access.contiguous_axis == CHANNELS and access.vector == VECTOR for access in accesses)
        return all(_is_aligned_slice(other, self.x) for other in self.others.strided)

    @property
    def int64_offsets(self) -> bool:
        return needs_int64(self.numel, *(other.max_offset for other in self.others.strided))


class View(NamedTuple):
    """A tensor seen as a matrix."""

    kind: int
    columns: int  # in elements, but in PADDED_ROW_MAJOR in planes
    rows: int
    others: OtherInputs  # restated, where necessary, in terms of this view's columns and rows
    # Only for ROW_MAJOR: the adjacent elements of a row that have one channel. It is 1 for channels_last, and
    # 9 for 3x3 planes.
    channel_width: int = 1
    vectors_per_plane: int = 0  # only for PADDED_ROW_MAJOR: 7 for 7x7 planes, which are padded to 56


def simple_view(layouts: Layouts) -> View:
    """Make each channel a column and each pixel a row. Any strides suit it, but odd sizes don't vectorize."""
    x = layouts.x
    kind = ROW_MAJOR if x.access.contiguous_axis == CHANNELS else COLUMN_MAJOR
    return View(kind, columns=x.channels, rows=x.pixel_count, others=layouts.others)


def vectorized_view(layouts: Layouts, min_rows: int) -> View:
    """Choose the view that vectorizes best, by the table in this module's docstring.

    Putting more into each row of a ROW_MAJOR view must leave it at least `min_rows` rows.
    """
    x = layouts.x
    if x.access.contiguous_axis == CHANNELS:
        return _row_major_view(layouts, channel_width=1, min_rows=min_rows) or simple_view(layouts)
    if x.plane_size < _TINY_PLANE:
        if view := _row_major_view(layouts, channel_width=x.plane_size, min_rows=min_rows):
            return view
    if x.plane_size % VECTOR != 0 and x.plane_size > VECTOR:
        if all(_is_expanded(other) or _is_aligned_slice(other, x) for other in layouts.others.strided):
            return _padded_view(layouts)
    return simple_view(layouts)


def _row_major_view(layouts: Layouts, channel_width: int, min_rows: int) -> View | None:
    """Cut memory into rows of whole vectors, or return None if that leaves too few rows.

    A row is a whole number of units that hold every channel once: pixels in channels_last, images in NCHW.
    """
    x, others = layouts.x, layouts.others
    if not all(_is_expanded(other) for other in others.strided):
        return _one_image_per_row(layouts, channel_width, min_rows)

    unit_size, unit_count = x.channels * channel_width, x.pixel_count // channel_width
    # Rows of whole cache lines are best, as long as there are plenty of them (3 is a tuned choice). Next are
    # rows of whole sectors.
    choices = (LINE_ELEMENTS, 3 * min_rows), (_SECTOR_ELEMENTS, min_rows), (VECTOR, min_rows)
    for alignment, required_rows in choices:
        units_per_row = alignment // math.gcd(unit_size, alignment)
        if unit_count >= units_per_row * required_rows:
            return View(
                ROW_MAJOR,
                columns=units_per_row * unit_size,
                rows=cdiv(unit_count, units_per_row),
                others=others,
                channel_width=channel_width,
            )
    return None


def _one_image_per_row(layouts: Layouts, channel_width: int, min_rows: int) -> View | None:
    """Return a ROW_MAJOR view of NCHW in which another input may have gaps between its images.

    Such an input is typically the gradient of one part of a `torch.cat`. A row cannot span a gap.
    """
    x, others = layouts.x, layouts.others
    image_size = x.channels * x.plane_size
    if channel_width == 1 or image_size % VECTOR != 0 or x.images < min_rows:
        return None
    if not all(_has_dense_images(other, x) for other in others.strided):
        return None

    def as_rows(other: PixelMatrix) -> PixelMatrix:
        """The kernel addresses this input with a column as its channel, and a row as its pixel."""
        return other._replace(
            channels=image_size, plane_size=1, channel_stride=1, pixel_stride=other.image_stride
        )

    return View(
        ROW_MAJOR, columns=image_size, rows=x.images, others=others.map(as_rows), channel_width=channel_width
    )


def _padded_view(layouts: Layouts) -> View:
    x = layouts.x
    padded_size = x.padded_plane_size
    others = layouts.others.map(_with_gap_between_images)
    images_are_whole_vectors = x.channels * x.plane_size % VECTOR == 0
    if padded_size <= SMALL_PLANE and images_are_whole_vectors and x.images >= _MIN_IMAGES:
        return View(
            PADDED_ROW_MAJOR,
            columns=x.channels,
            rows=x.images,
            others=others,
            vectors_per_plane=padded_size // VECTOR,
        )
    return View(PADDED_COLUMN_MAJOR, columns=x.channels, rows=x.images * padded_size, others=others)


def _is_expanded(other: PixelMatrix) -> bool:
    """Whether the tensor is one value with strides of 0, as the gradient of a sum is. It suits any view."""
    return other.channel_stride == other.pixel_stride == other.image_stride == 0


def _has_dense_images(other: PixelMatrix, x: PixelMatrix) -> bool:
    """Whether the tensor differs from NCHW x only by gaps between its images, as a slice of channels does."""
    return other.channel_stride == x.plane_size and other.pixel_stride == 1


def _is_aligned_slice(other: PixelMatrix, x: PixelMatrix) -> bool:
    """Whether, in addition, its images and gaps are whole vectors, so that its planes have x's padding."""
    image_size = x.channels * x.plane_size
    return _has_dense_images(other, x) and other.image_stride % VECTOR == 0 and image_size % VECTOR == 0


def _with_gap_between_images(other: PixelMatrix) -> PixelMatrix:
    """See each image of a slice as one plane, so that `image_gap` is what each image adds to x's offsets."""
    if _is_expanded(other):
        return other
    return other.as_one_channel()._replace(image_stride=other.image_stride)
