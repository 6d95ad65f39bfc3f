"""Chooses how batch norm's kernels walk the tensors: by columns or by planes, and vectorized or scalar.

`kernels/walk.cuh` explains both walks, and the words row, segment and access, with diagrams. Each function
here takes all the image tensors that a launch reads. The first is dense, and also stands for those written.

The first line that applies gives the walk. The examples are in bfloat16.

| Tensors | Walk | Examples |
|---|---|---|
| Unaligned, or with strides that suit no line below | scalar | NCHW x with a channels_last residual |
| channels_last | column | |
| NCHW, if the plane walk is wasteful and a tile fits | column | `[256, 512, 7, 7]`, `[2, 64, 32, 32]` |
| Any other NCHW | plane | `[64, 64, 32, 32]`, `[64, 64, 17, 17]` |

The plane walk is *wasteful* if H*W is no multiple of 8, or is below 64, or if a channel has fewer than 512
vectors: N*H*W < 4,096 in a half type. A tile of the column walk *fits* if a block has a thread for each
vector of its row, which is 2,048 elements of a half type at most. That row must be whole planes, and a
multiple of 8 elements, so odd planes go 8 at a time. 15x15 fits, as 8 * 225 = 1,800. 17x17 does not, as
8 * 289 = 2,312, and so it takes the plane walk, although that is wasteful.

A single launch may take a later walk, if the first cannot give each block entire channels in a short loop.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..._plan_tools import cdiv, round_up
from ..planning import MAX_THREADS, WARP, ImageBatch, Strides

# Vectorized tiles start at multiples of this many elements, so that they start on a byte of the ReLU mask.
MASK_BYTE_ELEMENTS = 8
# The threads of a block. Every thread repeats the block's set-up, so more threads would cost too much where
# tiles are short. A block is larger only if one row needs more threads, or in a single launch, which cannot
# split a channel over blocks.
_TARGET_THREADS = MAX_THREADS // 2
# The elements that a tile may span along each axis. Their sum stays below the cap of `Strides::remaining` in
# common/numeric.cuh, so offsets within a tile fit in 32 bits.
_MAX_TILE_EXTENT = 2**28
# The plane walk wastes elements at both ends of a plane, and threads where a channel has few vectors. It is
# the first choice only for planes of at least this size, and channels that give each thread this many
# accesses.
_MIN_PLANE_SIZE, _MIN_PLANE_WALK_ACCESSES = 64, 4


class Traversal(NamedTuple):
    """A walk, and the tensors' shape as that walk sees it.

    For a bfloat16 tensor with N = 10 and C = 12:

    | Walk | Tensor | `images_or_rows` | `plane_size` | `row_segments` | `segment_width` |
    |---|---|---|---|---|---|
    | Column | channels_last, 7x7 | 245 rows of 2 pixels | 1 | 24 | 1 |
    | Column | NCHW, 7x7 | 5 rows of 2 images | 1 | 24 | 49 |
    | Plane | NCHW, 56x56 | 10 | 3136 | 12 | 1 |
    | Either, scalar | any, 7x7 | 10 | 49 | 12 | 1 |

    The kernels see each row of a vectorized column walk as an image of one pixel. So in that walk, every name
    with "image" in it, such as `block_images`, refers to rows.

    The methods that take `segments` describe a block whose tile is that many segments across.
    """

    by_columns: bool  # the column walk, and not the plane walk
    vector_size: int
    channels: int
    images_or_rows: int
    plane_size: int
    row_segments: int
    segment_width: int
    strides: tuple[Strides, ...]  # of each tensor
    target_threads: int = _TARGET_THREADS  # in a block

    @property
    def vectorized(self) -> bool:
        return self.vector_size > 1

    @property
    def tile_fits_in_a_block(self) -> bool:
        """Whether a block has enough threads for one row of the smallest tile."""
        return len(self.segment_choices()) > 0

    @property
    def thread_channels(self) -> int:
        """The columns that one thread covers. It keeps sums or coefficients for each."""
        return self.vector_size if self.by_columns else 1

    @property
    def max_block_images(self) -> int:
        return _MAX_TILE_EXTENT // max(1, *(strides.image for strides in self.strides)) + 1

    @property
    def max_block_pixels(self) -> int:
        return _MAX_TILE_EXTENT // max(1, *(strides.pixel for strides in self.strides)) + 1

    def accesses_per_image(self, pixels: int) -> int:
        """Return the accesses that cover this many pixels of a plane, wherever the plane starts."""
        if self.by_columns or not self.vectorized:
            return pixels
        # Planes start at multiples of the gcd, so one of 196 elements starts 0 or 4 past a multiple of 8.
        max_misalignment = MASK_BYTE_ELEMENTS - math.gcd(self.plane_size, MASK_BYTE_ELEMENTS)
        return round_up(pixels + max_misalignment, MASK_BYTE_ELEMENTS) // self.vector_size

    def row_threads(self, segments: int) -> int:
        return segments * self.segment_width // self.thread_channels

    def thread_rows(self, segments: int) -> int:
        return max(1, self.target_threads // self.row_threads(segments))

    def block(self, segments: int) -> int:
        """Return the threads of a block. It needs at least one for each segment, to be its leader."""
        return round_up(max(segments, self.thread_rows(segments) * self.row_threads(segments)), WARP)

    def unsplit_iterations(self, segments: int) -> int:
        """Return the accesses of each thread if one block took these segments of the whole batch."""
        return cdiv(
            self.images_or_rows * self.accesses_per_image(self.plane_size), self.thread_rows(segments)
        )

    def segment_choices(self) -> range:
        """Return the numbers of segments that a tile can have. It is empty if no tile fits in a block."""
        if not self.by_columns:
            return range(1, 2)
        # A vectorized tile's width is a multiple of 8 elements, which takes 8 segments of width 49.
        multiple = 1
        if self.vectorized:
            multiple = MASK_BYTE_ELEMENTS // math.gcd(self.segment_width, MASK_BYTE_ELEMENTS)
        fitting_in_a_block = MAX_THREADS * self.vector_size // self.segment_width
        return range(multiple, min(self.target_threads, fitting_in_a_block, self.row_segments) + 1, multiple)


def traversals(tensors: Sequence[ImageBatch]) -> Iterator[Traversal]:
    """Yield the traversals that suit all the tensors, best first. The last is scalar, and suits any."""
    dense = tensors[0]
    scalar = Traversal(
        by_columns=dense.channels_last,
        vector_size=1,
        channels=dense.channels,
        images_or_rows=dense.images,
        plane_size=dense.plane_size,
        row_segments=dense.channels,
        segment_width=1,
        strides=tuple(tensor.strides for tensor in tensors),
    )
    if all(tensor.aligned for tensor in tensors):
        if dense.channels_last or _plane_walk_is_wasteful(dense):
            column_walk = _vectorized_column_walk(tensors)
            if column_walk is not None and column_walk.tile_fits_in_a_block:
                yield column_walk
        if not dense.channels_last and all(_planes_line_up(tensor, dense) for tensor in tensors):
            yield scalar._replace(vector_size=dense.vector_size)
    yield scalar


def _plane_walk_is_wasteful(dense: ImageBatch) -> bool:
    return (
        dense.plane_size % MASK_BYTE_ELEMENTS != 0
        or dense.plane_size < _MIN_PLANE_SIZE
        or dense.pixel_count < _MIN_PLANE_WALK_ACCESSES * _TARGET_THREADS * dense.vector_size
    )


def _planes_line_up(tensor: ImageBatch, dense: ImageBatch) -> bool:
    """Whether each plane is contiguous, and starts as far into a vector as the dense tensor's does."""
    differences = tensor.image_stride - dense.image_stride, tensor.channel_stride - dense.channel_stride
    return tensor.pixel_stride == 1 and math.gcd(*differences) % dense.vector_size == 0


def _vectorized_column_walk(tensors: Sequence[ImageBatch]) -> Traversal | None:
    """Return the tensors as matrices, if their strides allow it.

    A "record" here is a stretch that holds each channel once: a pixel in channels_last, or an image in NCHW.
    A row of the matrix is as few records as make a multiple of 8 elements.
    """
    dense = tensors[0]
    segment_width = 1 if dense.channels_last else dense.plane_size
    record_length = dense.channels * segment_width
    row_records = MASK_BYTE_ELEMENTS // math.gcd(record_length, MASK_BYTE_ELEMENTS)
    matrix_strides = []
    for tensor in tensors:
        image, channel, pixel, span = tensor.strides
        if dense.channels_last and dense.plane_size > 1:
            record_stride = pixel
            regular = channel == 1 and image == dense.plane_size * pixel
        else:
            record_stride = image
            regular = channel == segment_width and (pixel == 1 or segment_width == 1)
        # Records may have gaps between them, as in a slice of the channels, but only between aligned rows.
        gaps_allowed = row_records == 1 and record_stride % dense.vector_size == 0
        if not regular or (record_stride != record_length and not gaps_allowed):
            return None
        matrix_strides.append(Strides(image=record_stride * row_records, channel=1, pixel=0, span=span))
    return Traversal(
        by_columns=True,
        vector_size=dense.vector_size,
        channels=dense.channels,
        images_or_rows=cdiv(dense.numel, record_length * row_records),
        plane_size=1,
        row_segments=dense.channels * row_records,
        segment_width=segment_width,
        strides=tuple(matrix_strides),
    )
