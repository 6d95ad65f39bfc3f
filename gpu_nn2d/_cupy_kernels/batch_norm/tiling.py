"""Chooses the tile that each block of a batch norm launch owns.

`kernels/walk.cuh` explains the words row, segment and access. A tile is some segments across. Along the other
axis the tensor is cut into "splits", each of which is some images, or a piece of one plane:

                      segments ->
                    +---------+---------+---------+
    images or rows  | block 0 | block 1 | block 2 |   split 0
          |         +---------+---------+---------+
          v         | block 3 | block 4 | block 5 |   split 1
                    +---------+---------+---------+
                      3 column tiles

More splits fill the GPU better, but in a reduction each split leaves partials that must be merged. An
"iteration" here is one access by each thread of a block. The kernels unroll two or four of them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..._gpu import Gpu
from ..._plan_tools import (
    LINE_BYTES,
    SECTOR_BYTES,
    cdiv,
    iterations_per_program,
    round_up,
)
from ..common.reduction_plan import block_reduction, mergeable_partials, shared_bytes
from ..planning import MAX_THREADS, Divisor, ImageBatch, blocks_per_sm
from .structs import WalkPlan
from .traversal import MASK_BYTE_ELEMENTS, Traversal, traversals

_RESIDENT_THREADS = 512  # on an SM, at the 128 registers that the vectorized column walk may take
# With fewer values than this in a channel, the partials would be nearly as large as the data.
_MIN_SPLIT_PIXEL_COUNT = 80
# A thread needs this many iterations to pay for its set-up. In a reduction it also pays for a
# `BlockReduction`.
_MIN_REDUCE_ITERATIONS, _MIN_APPLY_ITERATIONS = 16, 8
_SETUP_ITERATIONS = 4  # A block's set-up takes about as long as this many iterations.
_MERGE_LAUNCH_ITERATIONS = 8  # A launch that merges partials takes about as long as this many.
_GOOD_EFFICIENCY = 0.85  # Tile widths with at least this efficiency are ranked by their other qualities.


class Tiling(NamedTuple):
    """A traversal, and the size of its tiles."""

    traversal: Traversal
    segments: int
    block_images: int  # or rows, in the vectorized column walk
    block_pixels: int

    @property
    def column_tiles(self) -> int:
        return cdiv(self.traversal.row_segments, self.segments)

    @property
    def plane_pieces(self) -> int:
        return cdiv(self.traversal.plane_size, self.block_pixels)

    @property
    def splits(self) -> int:
        return self.plane_pieces * cdiv(self.traversal.images_or_rows, self.block_images)

    @property
    def grid(self) -> int:
        return self.column_tiles * self.splits

    @property
    def block(self) -> int:
        return self.traversal.block(self.segments)

    @property
    def partial_count(self) -> int:
        """The partials that a reduction leaves for each channel. A row may hold a channel several times."""
        return self.splits * self.traversal.row_segments // self.traversal.channels

    @property
    def max_merged_partials(self) -> int:
        """How many partials of each channel a block of MERGE_AND_APPLY can afford to merge."""
        return mergeable_partials(self.segments, self.block)

    def walk_plan(self, *, reverse: bool, partial_count: int) -> WalkPlan:
        traversal = self.traversal
        return WalkPlan(
            channels=Divisor.of(traversal.channels),
            row_segments=traversal.row_segments,
            images=traversal.images_or_rows,
            plane_size=traversal.plane_size,
            block_images=self.block_images,
            block_pixels=self.block_pixels,
            column_tiles=Divisor.of(self.column_tiles),
            plane_pieces=Divisor.of(self.plane_pieces),
            accesses_per_image=Divisor.of(traversal.accesses_per_image(self.block_pixels)),
            row_threads=Divisor.of(traversal.row_threads(self.segments)),
            partial_count=partial_count,
            reversed=reverse,
            reduction=block_reduction(
                segments=self.segments,
                rows=traversal.thread_rows(self.segments),
                width=traversal.segment_width,
                block=self.block,
            ),
            dense_strides=traversal.strides[0],
        )


def single_launch(
    tensors: Sequence[ImageBatch], gpu: Gpu, *, tensors_moved: int, max_iterations: int
) -> Tiling | None:
    """Return a tiling in which each block owns entire channels, if that is faster than two launches.

    It is so in a latency-bound layer, which moves too few bytes to saturate DRAM, and in one with very few
    values in each channel. `tensors_moved` counts the image tensors that the pass reads or writes.
    """
    dense = tensors[0]
    latency_bound = tensors_moved * dense.nbytes < gpu.saturation_bytes
    if not latency_bound and dense.pixel_count >= _MIN_SPLIT_PIXEL_COUNT:
        return None
    for traversal in traversals(tensors):
        traversal = traversal._replace(target_threads=MAX_THREADS)
        fits_int32 = (
            traversal.images_or_rows <= traversal.max_block_images
            and traversal.plane_size <= traversal.max_block_pixels
        )
        one_segment_per_channel = traversal.row_segments == traversal.channels
        if not (fits_int32 and one_segment_per_channel and (latency_bound or traversal.vectorized)):
            continue
        # Try the tiles that give every SM a block, from the most segments down. Last try the tile with the
        # fewest segments, which has the most rows of threads and so the fewest iterations.
        choices = traversal.segment_choices()
        filling = [segments for segments in choices if cdiv(traversal.row_segments, segments) >= gpu.sm_count]
        for segments in (*reversed(filling), *choices[:1]):
            if traversal.unsplit_iterations(segments) <= max_iterations:
                return Tiling(
                    traversal,
                    segments,
                    block_images=traversal.images_or_rows,
                    block_pixels=traversal.plane_size,
                )
    return None


def split(
    tensors: Sequence[ImageBatch], gpu: Gpu, *, partial_values: int = 0, max_merged_partials: int = 0
) -> Tiling:
    """Return a tiling with enough splits to fill the GPU, if possible in one wave.

    For a reduction, `partial_values` is the number of values in a partial. If each channel has at most
    `max_merged_partials`, the next launch merges them itself. Slightly longer blocks are worth taking for
    that.
    """
    dense = tensors[0]
    traversal = next(traversals(tensors))
    min_iterations = _MIN_REDUCE_ITERATIONS if partial_values else _MIN_APPLY_ITERATIONS

    # First choose the tile's width.
    segments = max(
        traversal.segment_choices(),
        key=lambda segments: _score_width(
            traversal, segments, itemsize=dense.itemsize, min_iterations=min_iterations, gpu=gpu
        ),
    )
    column_tiles, block = cdiv(traversal.row_segments, segments), traversal.block(segments)

    # Then choose the number of splits.
    block_bytes = shared_bytes(dense, block, reduced_values=traversal.thread_channels * partial_values)
    resident = min(_RESIDENT_THREADS // block, blocks_per_sm(gpu, block_bytes))
    total_iterations = traversal.unsplit_iterations(segments)
    block_iterations = iterations_per_program(
        total_iterations,
        column_tiles,
        sm_count=gpu.sm_count,
        resident=range(resident, 2 * resident),
        min_iterations=min_iterations,
        setup_iterations=_SETUP_ITERATIONS,
    )
    splits = cdiv(total_iterations, block_iterations)
    tiling = _with_splits(traversal, segments, splits)
    # Tiles are whole images, which can round the number of splits down. Ask for more if that has left over
    # half of the SMs without a block.
    if 2 * tiling.grid < gpu.sm_count <= 2 * column_tiles * splits:
        more = round_up(splits, traversal.images_or_rows) if splits > traversal.images_or_rows else 2 * splits
        tiling = _with_splits(traversal, segments, more)

    # Take fewer splits if that saves the merging launch, and adds less time than that launch would take. They
    # must still give half of the SMs a block, or else be no fewer than before.
    few_splits = max_merged_partials // (traversal.row_segments // traversal.channels)
    if tiling.partial_count > max_merged_partials and few_splits:
        extra_iterations = cdiv(total_iterations, few_splits) - block_iterations
        if extra_iterations <= _MERGE_LAUNCH_ITERATIONS:
            longer = _with_splits(traversal, segments, few_splits)
            if 2 * longer.grid >= min(gpu.sm_count, 2 * tiling.grid):
                return longer
    return tiling


class _WidthScore(NamedTuple):
    """How good a tile's width is. Larger is better, and each field breaks ties in the ones before it."""

    efficiency: float  # the fraction of threads, and of fetched bytes, that is useful; up to _GOOD_EFFICIENCY
    length: float  # the fraction of `min_iterations` that a thread gets; 0 if half of the SMs would be idle
    # Highest for a row of one cache line. Longer rows mean fewer column tiles, so more splits and partials.
    closeness_to_line: float


def _score_width(
    traversal: Traversal, segments: int, *, itemsize: int, min_iterations: int, gpu: Gpu
) -> _WidthScore:
    row_bytes = segments * traversal.segment_width * itemsize
    used_rows = min(traversal.thread_rows(segments), traversal.images_or_rows * traversal.plane_size)
    efficiency = traversal.row_threads(segments) * used_rows / traversal.block(segments)
    efficiency *= traversal.row_segments / round_up(traversal.row_segments, segments)  # the last tile's waste
    if segments < traversal.row_segments:
        # The tile's rows are apart, and may use only part of what they fetch.
        efficiency *= min(1, row_bytes / LINE_BYTES) * row_bytes / round_up(row_bytes, SECTOR_BYTES)

    affordable_splits = traversal.unsplit_iterations(segments) / min_iterations
    blocks = cdiv(traversal.row_segments, segments) * max(1, int(affordable_splits))
    return _WidthScore(
        efficiency=min(efficiency, _GOOD_EFFICIENCY),
        length=min(affordable_splits, 1) if 2 * blocks >= gpu.sm_count else 0,
        closeness_to_line=-abs(math.log(row_bytes / LINE_BYTES)),
    )


def _with_splits(traversal: Traversal, segments: int, splits: int) -> Tiling:
    """Return a tiling with about this many splits. At two or more per image, they are pieces of planes."""
    if splits < 2 * traversal.images_or_rows and traversal.plane_size <= traversal.max_block_pixels:
        images = min(cdiv(traversal.images_or_rows, splits), traversal.max_block_images)
        return Tiling(traversal, segments, block_images=images, block_pixels=traversal.plane_size)
    pieces = max(1, splits // traversal.images_or_rows)
    pixels = min(cdiv(traversal.plane_size, pieces), traversal.max_block_pixels)
    if traversal.vectorized:
        pixels = round_up(pixels, MASK_BYTE_ELEMENTS)
    return Tiling(traversal, segments, block_images=1, block_pixels=pixels)
