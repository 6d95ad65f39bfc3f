"""Chooses the channels and the chunks that each block of a group norm launch owns.

`kernels/sweep.cuh` explains the words tile, segment, chunk, split, row and step. Each possible tile gets the
longest chunk that fits in its share of shared memory, and then the tiles are ranked. On an H100,
in bfloat16:

| x, in 32 groups | Tile | Chunk, for the statistics | Chunk, for a float32 NCHW y |
|---|---|---|---|
| `[1, 128, 1024, 1024]`, NCHW | one channel | 16,384 pixels | 5,120 |
| the same in channels_last | 16 groups, which are a cache line | 224 | 80 |
| `[8, 320, 64, 64]`, channels_last | 8 groups, which are 5 sectors | 176 | 64 |
| `[8, 1280, 8, 8]`, in a single launch | 2 groups | the plane | the plane |
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..._gpu import RESERVED_SHARED_BYTES, Gpu
from ..._plan_tools import LINE_BYTES, SECTOR_BYTES, cdiv, iterations_per_program, round_up
from ..common.reduction_plan import block_reduction, mergeable_partials
from ..common.tile_plan import Runs, TileSize
from ..planning import (
    INT32_LIMIT,
    MAX_THREADS,
    WARP,
    Divisor,
    blocks_per_sm,
    even_piece_size,
    three_block_bytes,
)
from .operands import STEP_PIXELS, Layout, Operands, reduction_bytes
from .structs import SweepPlan

# A block alternates between waiting for its chunk and computing, so an SM needs several. Small blocks also
# give each thread more elements to spread its set-up over.
_TARGET_THREADS = MAX_THREADS // 2
# A thread spends a few hundred instructions on locating each chunk. So the chunks get the first of these even
# where fewer blocks then fit on an SM (three, on a T4), and the second even where some SMs then have none.
_USUAL_MIN_CHUNK_BYTES, _MIN_CHUNK_BYTES = 15 * 1024, 8 * 1024
_CHUNK_MULTIPLE = 16  # pixels, so that the chunks of an NCHW tensor start on sectors
_SETUP_CHUNKS = 0.5  # A block's set-up and its reduction take about as long as this many chunks.
# Tiles that reach these are ranked by their other qualities. See `_efficiency` and `_rank`.
_GOOD_EFFICIENCY, _GOOD_FULLNESS = 0.85, 0.6
_UNALIGNED_EFFICIENCY = 0.8  # of runs that are not whole vectors, and so take more instructions to copy
# A single launch moves a third fewer bytes than two. So it is still the faster at this fraction of their
# efficiency.
_MIN_SINGLE_EFFICIENCY = 0.8
_MAX_SINGLE_STEPS = 12  # of a single launch that leaves SMs idle. More take longer than a second launch.


class Room(NamedTuple):
    """A GPU, and how many threads of the kernel have registers on one of its SMs."""

    gpu: Gpu
    resident_threads: int

    @classmethod
    def of(cls, gpu: Gpu, itemsize: int, blocks: int) -> "Room":
        """The kernel is declared with `KERNEL(blocks)`, which common/numeric.cuh explains."""
        return cls(gpu, MAX_THREADS * (blocks // 2 if itemsize == 8 else blocks))


class Tiling(NamedTuple):
    operands: Operands
    groups: int
    segments: int
    width: int  # of a segment: a group's channels, or fewer
    rows: int
    chunk_pixels: int
    splits: int = 1

    @property
    def group_size(self) -> int:
        return self.operands.x.channels // self.groups

    @property
    def channels(self) -> int:
        return self.segments * self.width

    @property
    def block(self) -> int:
        return round_up(self.rows * self.channels, WARP)

    @property
    def group_pieces(self) -> int:
        return cdiv(self.group_size, self.width)

    @property
    def tiles(self) -> int:
        """The tiles across one image's channels."""
        return cdiv(self.groups, self.segments) * self.group_pieces

    @property
    def chunks(self) -> int:
        return cdiv(self.operands.x.plane_size, self.chunk_pixels)

    @property
    def steps(self) -> int:
        """A thread's steps in a full chunk."""
        return cdiv(self.chunk_pixels, self.rows * STEP_PIXELS)

    @property
    def blocks(self) -> int:
        return self.operands.x.images * self.tiles * self.splits

    @property
    def partial_count(self) -> int:
        """The partials that a reduction leaves for each group."""
        return self.splits * self.group_pieces

    @property
    def mergeable_partials(self) -> int:
        return mergeable_partials(self.segments, self.block)

    @property
    def chunk(self) -> TileSize:
        return TileSize(
            self.operands.x,
            self.channels,
            self.chunk_pixels,
            first_pixel_multiple=self.chunk_pixels,
            first_channel_multiple=math.gcd(self.channels, self.segments * self.group_size),
        )

    @property
    def can_write_mask(self) -> bool:
        """Whether each byte of ReLU's mask falls to one thread or, in channels_last, to 8 lanes in a row."""
        runs = Runs.of(self.chunk)
        return math.gcd(runs.start_multiple, runs.length, runs.axis_length) % 8 == 0

    def layout(self, *, has_mask: bool = False) -> Layout:
        return self.operands.lay_out(self.chunk, block=self.block, rows=self.rows, has_mask=has_mask)

    def grids(self) -> Iterator[tuple[int, int]]:
        """Yield the first image and the blocks of each launch. One is enough for up to 2^31 blocks."""
        images, image_blocks = self.operands.x.images, self.tiles * self.splits
        launch_images = (INT32_LIMIT - 1) // image_blocks
        for first_image in range(0, images, launch_images):
            yield first_image, min(launch_images, images - first_image) * image_blocks

    def sweep_plan(self, layout: Layout, *, first_image: int, reverse: bool) -> SweepPlan:
        return SweepPlan(
            first_image=first_image,
            plane_size=self.operands.x.plane_size,
            channels=self.operands.x.channels,
            groups=self.groups,
            group_size=self.group_size,
            group_pieces=Divisor.of(self.group_pieces),
            group_tiles=Divisor.of(cdiv(self.groups, self.segments)),
            splits=Divisor.of(self.splits),
            tile_channels=Divisor.of(self.channels),
            chunks=self.chunks,
            chunk_pixels=self.chunk_pixels,
            row_pixels=layout.row_pixels,
            pixel_step=Divisor.of(layout.pixel_step),
            reversed=reverse,
            reduction=block_reduction(
                segments=self.segments, rows=self.rows, width=self.width, block=self.block
            ),
        )


def single_launch(operands: Operands, groups: int, room: Room) -> Tiling | None:
    """Return a tiling in which a block holds entire groups at once, if that is faster than two launches."""
    x, group_size, gpu = operands.x, operands.x.channels // groups, room.gpu
    latency_bound = sum(tensor.nbytes for tensor in operands.present) < gpu.saturation_bytes
    preferred = _chunk_bytes(operands, room)
    tilings = []
    for segments in _sizes(groups, MAX_THREADS // group_size):
        channels = segments * group_size
        chunk_bytes = operands.chunk_bytes(channels, x.plane_size)
        if chunk_bytes > gpu.block_shared_bytes:
            break
        # So few of the large chunks fit on an SM that each needs a full block.
        threads = MAX_THREADS if latency_bound or chunk_bytes > 1.5 * preferred else _TARGET_THREADS
        rows = _rows(channels, x.plane_size, threads)
        tiling = Tiling(operands, groups, segments, width=group_size, rows=rows, chunk_pixels=x.plane_size)
        is_short, fills_gpu = tiling.steps <= _MAX_SINGLE_STEPS, 2 * tiling.blocks >= gpu.sm_count
        if fills_gpu or (latency_bound and is_short):
            tilings.append(tiling)
    best = _best(tilings, preferred, gpu, gpu.block_shared_bytes)
    if best is None or latency_bound or _efficiency(best) >= _MIN_SINGLE_EFFICIENCY * _GOOD_EFFICIENCY:
        return best
    alternative = split(operands, groups, room)
    return best if _efficiency(best) >= _MIN_SINGLE_EFFICIENCY * _efficiency(alternative) else None


def split(operands: Operands, groups: int, room: Room) -> Tiling:
    """Return a tiling with enough splits to fill the GPU, if possible in one wave."""
    x, group_size, gpu = operands.x, operands.x.channels // groups, room.gpu
    preferred = _chunk_bytes(operands, room)

    def with_longest_chunk(segments: int, width: int) -> Tiling | None:
        pixels = operands.fitting_pixels(segments * width, preferred)
        if pixels >= x.plane_size:
            rows = _rows(segments * width, x.plane_size, _TARGET_THREADS)
            return Tiling(operands, groups, segments, width, rows, chunk_pixels=x.plane_size)
        if pixels < _CHUNK_MULTIPLE:
            return None
        # A chunk is whole steps of all rows. An odd number of rows takes two steps to end on a sector.
        rows = _rows(segments * width, pixels // _CHUNK_MULTIPLE * _CHUNK_MULTIPLE, _TARGET_THREADS)
        rows -= rows % 2 if rows * _CHUNK_MULTIPLE > pixels else 0
        multiple = math.lcm(rows * STEP_PIXELS, _CHUNK_MULTIPLE)
        pixels = multiple * even_piece_size(cdiv(x.plane_size, multiple), pixels // multiple)
        return Tiling(operands, groups, segments, width, rows, chunk_pixels=pixels)

    pieces = ((1, width) for width in _sizes(group_size, MAX_THREADS) if width < group_size)
    whole_groups = ((count, group_size) for count in _sizes(groups, MAX_THREADS // group_size))
    tilings = (with_longest_chunk(segments, width) for segments, width in (*pieces, *whole_groups))
    max_bytes = max(gpu.block_shared_bytes, 2 * _USUAL_MIN_CHUNK_BYTES)  # Only the tests' GPUs have less.
    tiling = _best(filter(None, tilings), preferred, gpu, max_bytes)
    assert tiling is not None  # One channel always fits.

    resident = min(room.resident_threads // tiling.block, blocks_per_sm(gpu, tiling.layout().shared_bytes))
    block_chunks = iterations_per_program(
        tiling.chunks,
        x.images * tiling.tiles,
        sm_count=gpu.sm_count,
        resident=range(resident, resident + 1),
        setup_iterations=_SETUP_CHUNKS,
    )
    return tiling._replace(splits=cdiv(tiling.chunks, block_chunks))


def _chunk_bytes(operands: Operands, room: Room) -> int:
    """Return the shared memory to aim for in a block's chunks. Small tensors get less, to use all the SMs."""
    gpu, resident_threads = room
    sm_bytes = 2 * (gpu.block_shared_bytes + RESERVED_SHARED_BYTES)
    overhead = RESERVED_SHARED_BYTES + reduction_bytes(operands.x, _TARGET_THREADS)
    at_full_occupancy = sm_bytes * _TARGET_THREADS // resident_threads - overhead
    one_for_each_sm = sum(tensor.nbytes for tensor in operands.staged.values()) // gpu.sm_count
    return min(
        three_block_bytes(gpu),
        max(at_full_occupancy, _USUAL_MIN_CHUNK_BYTES),
        max(one_for_each_sm, _MIN_CHUNK_BYTES),
    )


def _sizes(total: int, limit: int) -> list[int]:
    """Return the sizes worth trying for the parts of `total`: those that divide it, and multiples of 8.

    The smallest few are there for totals that have no such size.
    """
    sizes = range(1, min(total, limit) + 1)
    return [size for size in sizes if total % size == 0 or size % 8 == 0 or size <= 16]


def _rows(channels: int, pixels: int, threads: int) -> int:
    """Return the rows that make about this many threads, with a step for each."""
    return max(1, min(round(threads / channels), MAX_THREADS // channels, cdiv(pixels, STEP_PIXELS)))


class _Rank(NamedTuple):
    """How good a tile is. Larger is better, and each field breaks ties in the ones before it."""

    has_blocks: bool  # whether it can give half of the SMs a block
    efficiency: float  # up to _GOOD_EFFICIENCY
    fullness: float  # the fraction of the preferred shared memory that a chunk uses, up to _GOOD_FULLNESS
    narrowness: int  # Fewer channels mean longer runs in NCHW, and fewer partials for a block to merge.


def _best(tilings: Iterable[Tiling], preferred_bytes: int, gpu: Gpu, max_bytes: int) -> Tiling | None:
    """Return the best of those whose blocks take at most `max_bytes` of shared memory."""
    ranked = sorted(tilings, key=lambda tiling: _rank(tiling, preferred_bytes, gpu), reverse=True)
    return next((tiling for tiling in ranked if tiling.layout().shared_bytes <= max_bytes), None)


def _rank(tiling: Tiling, preferred_bytes: int, gpu: Gpu) -> _Rank:
    chunk_bytes = tiling.operands.chunk_bytes(tiling.channels, tiling.chunk_pixels)
    return _Rank(
        has_blocks=2 * tiling.blocks * tiling.chunks >= gpu.sm_count,
        efficiency=min(_efficiency(tiling), _GOOD_EFFICIENCY),
        fullness=min(chunk_bytes / preferred_bytes, _GOOD_FULLNESS),
        narrowness=-tiling.channels,
    )


def _efficiency(tiling: Tiling) -> float:
    """Return the fraction of the threads' steps that is useful, times that of the worst tensor's accesses."""
    x, chunk = tiling.operands.x, tiling.chunk
    slots = tiling.tiles * tiling.block * tiling.chunks * tiling.steps * STEP_PIXELS
    access_efficiency = min(
        _access_efficiency(chunk._replace(tensor=t)) for t in tiling.operands.staged.values()
    )
    return x.channels * x.plane_size / slots * access_efficiency


def _access_efficiency(chunk: TileSize) -> float:
    """Runs that are apart should fill a cache line, and the sectors at their ends."""
    tensor, runs = chunk.tensor, Runs.of(chunk)
    if runs.length == runs.axis_length or runs.element_stride != 1:  # No other tile would do better.
        return 1
    run_bytes = runs.length * tensor.itemsize
    alignment = math.gcd(runs.start_multiple * tensor.itemsize, run_bytes, SECTOR_BYTES)
    efficiency = min(1, run_bytes / LINE_BYTES) * run_bytes / (run_bytes + SECTOR_BYTES - alignment)
    could_be_aligned = tensor.channels_last and tensor.channels % tensor.vector_size == 0
    return efficiency * (
        _UNALIGNED_EFFICIENCY if could_be_aligned and not runs.are_whole_vectors(tensor) else 1
    )
