"""Lays tiles out in shared memory. tile.cuh explains runs and their pitch, with a diagram."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from ..._gpu import Gpu
from ..._plan_tools import SECTOR_BYTES, cdiv, round_up
from ..planning import MAX_THREADS, VECTOR_BYTES, Divisor, ImageBatch, Strides

# Six blocks of this size fit on an H100's SM, and keep over 64 KB of its loads in flight.
_PREFERRED_BYTES = 36 * 1024
_MIN_BYTES = 4 * 1024  # one vector for each thread
# Above this size so few blocks fit on an SM that each needs the maximum number of warps.
_FULL_BLOCK_BYTES = 48 * 1024
# A thread spends some 200 instructions on locating its tiles, whatever their size. To pay for that, a block
# has MAX_THREADS only if each thread gets this many elements.
_MIN_THREAD_ELEMENTS = 36
_MIN_RUN_THREADS = 4  # In an `AlignedCopy`, this many neighbouring threads take two whole sectors.

# The team size that avoids bank conflicts in a channels_last tile. Four lanes take neighbouring channels of a
# pixel, so a warp covers 8 pixels. Those are an odd number of vectors apart, which spreads it over all 32
# banks.
CONFLICT_FREE_TEAM_SIZE = 4


class TileSize(NamedTuple):
    """The largest tile that a block takes from one tensor."""

    tensor: ImageBatch
    channels: int
    pixels: int
    first_pixel_multiple: int  # Every tile starts at a pixel whose index is a multiple of this.
    first_channel_multiple: int | None = None  # The same for its first channel, if that is not `channels`.


class Staging(NamedTuple):
    """Mirrors `Staging` in common/tile.cuh."""

    strides: Strides
    gap: int
    element_stride: int
    channels_last: bool
    single_run: bool
    pitch: int
    shared_offset: int
    channel_bytes: int
    pixel_bytes: int
    vectors_per_run: Divisor


class AlignedCopy(NamedTuple):
    """Mirrors `AlignedCopy` in common/tile.cuh."""

    applies: bool
    along_runs: bool
    runs: int
    run_threads: Divisor
    shared_step: int
    tensor_step: int


class SharedLayout(NamedTuple):
    stagings: tuple[Staging, ...]  # one for each tile
    shared_bytes: int


def preferred_bytes(tensors: Iterable[ImageBatch], gpu: Gpu) -> int:
    """Return the shared memory to aim for. Small tensors get less, so that each SM still has two blocks."""
    two_blocks_per_sm = sum(tensor.nbytes for tensor in tensors) // (2 * gpu.sm_count)
    return min(_PREFERRED_BYTES, gpu.block_shared_bytes, max(_MIN_BYTES, two_blocks_per_sm))


def block_threads(tile_elements: int, shared_bytes: int) -> int:
    """Return the size of a block whose tiles have about `tile_elements` each."""
    full = tile_elements >= _MIN_THREAD_ELEMENTS * MAX_THREADS or shared_bytes > _FULL_BLOCK_BYTES
    return MAX_THREADS if full else MAX_THREADS // 2


def lay_out(*tiles: TileSize, offset: int = 0) -> SharedLayout:
    """Put a block's tiles one after another in its shared memory, after its first `offset` bytes."""
    stagings, offset = [], round_up(offset, VECTOR_BYTES)
    for tile in tiles:
        staging = _staging(tile, shared_offset=offset)
        stagings.append(staging)
        runs = tile.pixels if staging.channels_last else tile.channels
        # One more vector leaves room for the misalignment of the first run.
        elements = runs * staging.pitch + tile.tensor.vector_size
        offset += round_up(elements * tile.tensor.itemsize, VECTOR_BYTES)
    return SharedLayout(tuple(stagings), shared_bytes=offset)


class Runs(NamedTuple):
    """The runs of a full tile."""

    number: int
    length: int
    stride: int  # from one to the next, in the tensor
    element_stride: int
    # In all tiles, each run starts a multiple of this many elements after the tensor's start. It may be 0.
    start_multiple: int
    axis_length: int  # of the tensor, in the direction of the runs

    @classmethod
    def of(cls, tile: TileSize) -> "Runs":
        tensor = tile.tensor
        if tensor.channels_last:
            number, length, axis_length = tile.pixels, tile.channels, tensor.channels
            stride, element_stride = tensor.pixel_stride, tensor.channel_stride
            tile_multiple = tile.first_channel_multiple or tile.channels
        else:
            number, length, axis_length = tile.channels, tile.pixels, tensor.plane_size
            stride, element_stride = tensor.channel_stride, tensor.pixel_stride
            tile_multiple = tile.first_pixel_multiple
        start_multiple = math.gcd(tensor.image_stride, stride, tile_multiple if length < axis_length else 0)
        return cls(number, length, stride, element_stride, start_multiple, axis_length)

    def are_whole_vectors(self, tensor: ImageBatch) -> bool:
        """Whether they all start and end at multiples of 16 bytes, also in a last, smaller tile."""
        multiple = math.gcd(self.start_multiple, self.length, self.axis_length)
        return tensor.aligned and self.element_stride == 1 and multiple % tensor.vector_size == 0


def aligned_copy(tile: TileSize, staging: Staging, block: int) -> AlignedCopy:
    """A block needs a thread for each of the tile's channels."""
    tensor, runs = tile.tensor, Runs.of(tile)
    number, length = (1, runs.number * runs.length) if staging.single_run else (runs.number, runs.length)
    vectors = cdiv(length, tensor.vector_size)
    # Move in the direction that takes fewer steps. But a warp needs a few vectors of each run that it meets.
    across_steps = cdiv(number, block // vectors) if vectors <= block else math.inf
    along_threads = block // number // _MIN_RUN_THREADS * _MIN_RUN_THREADS or block // number
    may_go_along = along_threads >= _MIN_RUN_THREADS or vectors > block
    along_runs = number == 1 or (may_go_along and cdiv(vectors, along_threads) < across_steps)
    covered_runs, run_threads = (number, along_threads) if along_runs else (block // vectors, vectors)
    return AlignedCopy(
        applies=runs.are_whole_vectors(tensor),
        along_runs=along_runs,
        runs=covered_runs,
        run_threads=Divisor.of(run_threads),
        shared_step=run_threads * VECTOR_BYTES
        if along_runs
        else covered_runs * staging.pitch * tensor.itemsize,
        tensor_step=run_threads * VECTOR_BYTES
        if along_runs
        else covered_runs * runs.stride * tensor.itemsize,
    )


def _staging(tile: TileSize, shared_offset: int) -> Staging:
    tensor = tile.tensor
    vector_size, itemsize = tensor.vector_size, tensor.itemsize
    runs, run_length, run_stride, element_stride, start_multiple, _ = Runs.of(tile)
    contiguous = element_stride == 1

    # Every run starts at a multiple of `alignment` elements. If that is 2 and a vector has 8, a run can start
    # up to 6 elements into its first vector. Strided runs are gathered one by one, and stored aligned.
    alignment = math.gcd(start_multiple, vector_size) if tensor.aligned else 1
    max_misalignment = vector_size - alignment if contiguous else 0

    # Runs that follow each other directly are copied as one, unless each is an even number of vectors long.
    # All of those would start in the same few banks, so they are kept apart and padded.
    single_run = contiguous and run_stride == run_length and run_length * itemsize % SECTOR_BYTES != 0
    if single_run:
        pitch = run_stride
        vectors_per_run = cdiv(runs * run_length + max_misalignment, vector_size)
    else:
        # Take the smallest pitch that keeps runs apart and equals the tensor's stride modulo the vector size.
        min_pitch = run_length + max_misalignment
        pitch = min_pitch + ((run_stride if contiguous else 0) - min_pitch) % vector_size
        if pitch // vector_size % 2 == 0 and run_length > vector_size:
            pitch += vector_size  # An odd number of vectors spreads the runs over the banks.
        vectors_per_run = cdiv(min_pitch, vector_size)
    return Staging(
        strides=tensor.strides,
        gap=run_stride - pitch,
        element_stride=element_stride,
        channels_last=tensor.channels_last,
        single_run=single_run,
        pitch=pitch,
        shared_offset=shared_offset,
        channel_bytes=itemsize if tensor.channels_last else pitch * itemsize,
        pixel_bytes=pitch * itemsize if tensor.channels_last else itemsize,
        vectors_per_run=Divisor.of(vectors_per_run),
    )
