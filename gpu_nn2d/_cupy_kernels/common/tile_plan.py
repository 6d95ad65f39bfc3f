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


def lay_out(*tiles: TileSize) -> SharedLayout:
    """Put a block's tiles one after another in its shared memory."""
    stagings, offset = [], 0
    for tile in tiles:
        staging = _staging(tile, shared_offset=offset)
        stagings.append(staging)
        runs = tile.pixels if staging.channels_last else tile.channels
        # One more vector leaves room for the misalignment of the first run.
        elements = runs * staging.pitch + tile.tensor.vector_size
        offset += round_up(elements * tile.tensor.itemsize, VECTOR_BYTES)
    return SharedLayout(tuple(stagings), shared_bytes=offset)


def _staging(tile: TileSize, shared_offset: int) -> Staging:
    tensor = tile.tensor
    vector_size, itemsize = tensor.vector_size, tensor.itemsize
    # Tiles start at multiples of `start_multiple` along a run's axis. It is 0 where one tile spans the axis.
    if tensor.channels_last:
        runs, run_length = tile.pixels, tile.channels
        run_stride, element_stride = tensor.pixel_stride, tensor.channel_stride
        channel_multiple = tile.first_channel_multiple or tile.channels
        start_multiple = channel_multiple if tile.channels < tensor.channels else 0
    else:
        runs, run_length = tile.channels, tile.pixels
        run_stride, element_stride = tensor.channel_stride, tensor.pixel_stride
        start_multiple = tile.first_pixel_multiple if tile.pixels < tensor.plane_size else 0
    contiguous = element_stride == 1

    # Every run starts at a multiple of `alignment` elements. If that is 2 and a vector has 8, a run can start
    # up to 6 elements into its first vector. Strided runs are gathered one by one, and stored aligned.
    alignment = (
        math.gcd(tensor.image_stride, run_stride, start_multiple, vector_size) if tensor.aligned else 1
    )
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
