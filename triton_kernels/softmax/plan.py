"""Chooses softmax's algorithm, tile and grid. The first row that applies wins:

    algorithm            when                                                    reads its inputs
    in registers, flat   up to 32 channels, but no multiple of 8, and at least   once
                         one tensor is channels_last, and all such are dense
    in registers         the channels of enough pixels fit in registers          once
    in two sweeps        otherwise                                               twice

A *sweep* is one trip over a pixel's channels. The *flat path* differs only in how it loads and stores the
channels_last tensors: see `kernels/flat.py`. Its rule counts channels and ignores the dtype. So float32 with
20 channels takes it too, although its pixels of 80 bytes would vectorize without it.

A program always owns all channels of its pixels. So the more channels there are, the fewer pixels fit in its
registers. In NCHW bfloat16, with many pixels and with planes that start at multiples of 16 bytes:

    channels   warps   a program holds
    21         4       6 tiles of 4 channels x 256 pixels
    150        8       5 tiles of 32 channels x 64 pixels
    768        8       6 tiles of 128 channels x 16 pixels
    1000       8       one tile of 128 channels x 32 pixels at a time, in two sweeps

"Enough" pixels are normally 16 if any tensor is NCHW, and 1 if all are channels_last. Two things move the
boundary between the algorithms. The examples are in bfloat16, on an H100:

- Fewer pixels are enough if tiles of 16 would leave over half of the SMs idle. `[4, 1000, 8, 16]` has only
  512 pixels, so it stays in registers, with 4 pixels in each program.
- Backward holds half as many values if an NCHW tensor's planes are not aligned to 16 bytes. So
  `[8, 500, 63, 63]` runs forward in registers, but backward in two sweeps.
"""

from typing import Any, NamedTuple

from ..._gpu import Gpu
from ..._plan_tools import SECTOR_BYTES, cdiv, floor_power_of_two, next_power_of_two
from .. import unspecialized
from ..division import Divisor
from ..matrix import CHANNELS, VECTOR, Access, PixelMatrix
from ..planning import (
    RESIDENT_WARPS,
    Launch,
    best_tile_length,
    make_tile,
    needs_int64,
    register_limit,
    split_loops,
)
from .arguments import SoftmaxAlgorithm, SoftmaxSizes
from .kernels import backward_kernel, forward_kernel

_SMALL_PROGRAM_WARPS, _LARGE_PROGRAM_WARPS = 4, 8
# Values of each tensor that a thread holds. Backward holds two tensors, in about 128 registers.
_THREAD_VALUES = 48
# A tile of NCHW data in a half type needs this many pixels to use whole 32-byte sectors.
_MIN_NCHW_PIXELS = 16
# Several small tiles need less padding than one large one: 150 channels take 5 tiles of 32, or one of 256.
# But the loop over them is unrolled, so each costs compile time.
_MAX_REGISTER_TILES = 8
# The flat path's limit, which is a tuned choice. With more channels the tiles are loaded in the usual way, in
# vectors as short as the pixels' alignment requires: single elements, if the count is odd.
_MAX_FLAT_CHANNELS = 32
# Where planes start partway through a sector, a program takes at least this many consecutive bytes of each.
# 256 bytes are worth 8 sectors and then straddle 9, so the program uses 89% of what it fetches.
_MIN_UNALIGNED_BYTES = 256
# Programs are as short as possible if that gives at least this many waves, which is a tuned choice. With
# fewer, a part-filled last wave would be a large part of the time. `split_loops` then chooses how many tiles
# each program loops over, usually so that all programs fit in one wave.
_FEW_WAVES = 4
# A program that ends in a reduction to one partial takes this many tiles, to spread that cost. It takes more
# where the partials would otherwise be too many for the single program that adds them up.
_PARTIAL_ITERATIONS, _MAX_PARTIALS_PER_SM = 4, 64


class SoftmaxProblem(NamedTuple):
    """One pass of one layer, and the conditions on it that the rules below use."""

    matrices: tuple[PixelMatrix, ...]  # the tensors of x's shape that the pass reads or writes
    itemsize: int  # of x, and of its gradient
    holds_more: bool = False  # than one of them: a second tensor, or several values for each pixel
    # These two are for cross-entropy.
    maps: tuple[PixelMatrix, ...] = ()  # tensors with one value for each pixel
    writes_partials: bool = False  # whether each program leaves a result that a later launch must read

    @property
    def channels(self) -> int:
        return self.matrices[0].channels

    @property
    def pixel_count(self) -> int:
        return self.matrices[0].pixel_count

    @property
    def plane_size(self) -> int:
        return self.matrices[0].plane_size

    @property
    def accesses(self) -> list[Access]:
        return [matrix.access for matrix in self.matrices]

    @property
    def channels_last(self) -> list[PixelMatrix]:
        """The tensors whose channels are adjacent."""
        return [matrix for matrix in self.matrices if matrix.access.contiguous_axis == CHANNELS]

    @property
    def nchw(self) -> list[PixelMatrix]:
        """The other tensors."""
        return [matrix for matrix in self.matrices if matrix.access.contiguous_axis != CHANNELS]

    @property
    def thread_values(self) -> int:
        return _THREAD_VALUES // 2 if self.itemsize == 8 else _THREAD_VALUES  # A float64 takes two registers.

    @property
    def max_pixels(self) -> int:
        """A pixel's label and what is made from it take registers too. A thread has room for 8 of them."""
        return 32 * _SMALL_PROGRAM_WARPS * 8 if self.maps else 2**30

    @property
    def suits_flat_path(self) -> bool:
        all_dense = all(matrix.is_dense_channels_last for matrix in self.channels_last)
        no_multiple_of_8 = self.channels % VECTOR != 0
        few_channels = self.channels <= _MAX_FLAT_CHANNELS
        return bool(self.channels_last) and all_dense and no_multiple_of_8 and few_channels

    @property
    def has_short_nchw_vectors(self) -> bool:
        return any(matrix.access.vector * self.itemsize < 16 for matrix in self.nchw)

    @property
    def planes_start_mid_sector(self) -> bool:
        return bool(self.nchw) and self.plane_size * self.itemsize % SECTOR_BYTES != 0


class SoftmaxTiling(NamedTuple):
    channels: int  # of one tile
    pixels: int
    warps: int
    algorithm: SoftmaxAlgorithm
    fits_128: bool = False  # in a half type; see `register_limit`


def plan_forward(x: PixelMatrix, y: PixelMatrix, itemsize: int, gpu: Gpu) -> Launch:
    problem = SoftmaxProblem((x, y), itemsize)
    layouts = dict(
        x_strides=x.encoded_strides, y_strides=None if y == x else y.encoded_strides, X=x.access, Y=y.access
    )
    return plan_launch(forward_kernel, problem, choose_tiling(problem, gpu), gpu, layouts)


def plan_backward(
    grad: PixelMatrix, y: PixelMatrix, grad_input: PixelMatrix, itemsize: int, gpu: Gpu
) -> Launch:
    problem = SoftmaxProblem((grad, y, grad_input), itemsize, holds_more=True)
    layouts = dict(
        grad_strides=grad.encoded_strides,
        y_strides=None if y == grad else y.encoded_strides,
        grad_input_strides=None if grad_input == grad else grad_input.encoded_strides,
        GRAD=grad.access,
        Y=y.access,
        GRAD_INPUT=grad_input.access,
    )
    return plan_launch(backward_kernel, problem, choose_tiling(problem, gpu), gpu, layouts)


def plan_launch(
    kernel: Any, problem: SoftmaxProblem, tiling: SoftmaxTiling, gpu: Gpu, layouts: dict[str, Any]
) -> Launch:
    """`layouts` has the kernel's arguments that describe each tensor.

    A tensor that is laid out like the first has None for its strides. The kernel then uses the first one's,
    and so computes the offsets only once.
    """
    int64_offsets = needs_int64(*(matrix.max_offset for matrix in (*problem.matrices, *problem.maps)))
    pixel_tiles = cdiv(problem.pixel_count, tiling.pixels)
    iterations = _iterations(problem, tiling, pixel_tiles, gpu)
    sizes = SoftmaxSizes(problem.channels, problem.pixel_count, pixel_tiles, iterations)
    fits_128 = problem.itemsize == 2 and tiling.fits_128
    return Launch.of(
        kernel,
        programs=cdiv(pixel_tiles, iterations),
        warps=tiling.warps,
        arguments=dict(
            layouts,
            sizes=unspecialized.encode(sizes),
            plane_size=unspecialized.encode(Divisor.of(problem.plane_size)),
            TILE=make_tile(tiling.channels, tiling.pixels, problem.accesses, int64_offsets),
            ALGORITHM=tiling.algorithm._replace(loops=iterations > 1),
        ),
        registers=register_limit(problem.itemsize, int64_offsets=int64_offsets, fits_128=fits_128),
    )


def choose_tiling(problem: SoftmaxProblem, gpu: Gpu) -> SoftmaxTiling:
    if problem.suits_flat_path:
        return _flat_tiling(problem)
    max_pixels = _max_tile_pixels(problem, gpu)
    min_pixels = min(_MIN_NCHW_PIXELS if problem.nchw else 1, max_pixels)

    # Take a small program if it holds four times the minimum of pixels. Otherwise try a large one.
    for warps, enough_pixels in (_SMALL_PROGRAM_WARPS, 4 * min_pixels), (_LARGE_PROGRAM_WARPS, min_pixels):
        pixels = min(_pixels_in_registers(problem, warps), max_pixels, problem.max_pixels)
        if pixels >= enough_pixels:
            return _register_tiling(problem, pixels, warps)
    return _two_sweep_tiling(problem, pixels=min(2 * min_pixels, max_pixels))


def _max_tile_pixels(problem: SoftmaxProblem, gpu: Gpu) -> int:
    """Return the most pixels that a tile can have if at least half of the SMs are to get a tile.

    There is no limit if the launch is too small to saturate DRAM.
    """
    bytes_moved = len(problem.matrices) * problem.channels * problem.pixel_count * problem.itemsize
    if bytes_moved >= gpu.saturation_bytes:
        return floor_power_of_two(2 * problem.pixel_count // gpu.sm_count)
    return 2**30  # no limit


def _pixels_in_registers(problem: SoftmaxProblem, warps: int) -> int:
    """Return how many pixels a program can hold with all their channels: a power of two, or 0."""
    thread_values = problem.thread_values
    if problem.holds_more and problem.has_short_nchw_vectors:
        # Registers are short already, and a scalar access takes one and an address for every value.
        thread_values //= 2
    pixels = 32 * warps * thread_values // problem.channels
    return floor_power_of_two(pixels) if pixels else 0


def _flat_tiling(problem: SoftmaxProblem) -> SoftmaxTiling:
    """A single tile holds all channels, of as many pixels as fit."""
    channels = next_power_of_two(problem.channels)
    program_values = 32 * _SMALL_PROGRAM_WARPS * problem.thread_values
    return SoftmaxTiling(
        channels=channels,
        pixels=min(floor_power_of_two(program_values // channels), problem.max_pixels),
        warps=_SMALL_PROGRAM_WARPS,
        algorithm=SoftmaxAlgorithm(register_tiles=1, flat_channels=problem.channels),
    )


def _register_tiling(problem: SoftmaxProblem, pixels: int, warps: int) -> SoftmaxTiling:
    """Cut the channels into the smallest tiles that three lower bounds allow, for the least padding."""
    # In a tile with less than one vector for every thread, Triton would hold each value in two threads.
    vector = min(max(access.vector for access in problem.accesses), 16 // problem.itemsize)
    min_for_threads = 32 * warps * vector // pixels
    min_for_unrolling = next_power_of_two(cdiv(problem.channels, _MAX_REGISTER_TILES))
    # In channels_last, a tile is contiguous only along its channels, so those should fill whole sectors. In a
    # half type, 32 channels fill two. If over a quarter of such tiles would be padding, take 16 channels,
    # which fill one, provided that they pad less.
    if problem.channels_last:
        min_for_sectors = best_tile_length(problem.channels, (4 * VECTOR, 2 * VECTOR), min_utilization=0.75)
    else:
        min_for_sectors = 1
    channels = max(min_for_threads, min_for_unrolling, min_for_sectors)
    channels = min(channels, next_power_of_two(problem.channels))
    algorithm = SoftmaxAlgorithm(register_tiles=cdiv(problem.channels, channels))
    return SoftmaxTiling(
        channels=channels,
        pixels=pixels,
        warps=warps,
        algorithm=algorithm,
        fits_128=warps == _LARGE_PROGRAM_WARPS,
    )


def _two_sweep_tiling(problem: SoftmaxProblem, pixels: int) -> SoftmaxTiling:
    """Give a program of 8 warps a tile of 4,096 values, which is 16 for each thread, or 8 in float64.

    That size is a tuned choice. It is the largest tile that a program of 4 warps could hold in registers.
    """
    elements = floor_power_of_two(32 * _SMALL_PROGRAM_WARPS * problem.thread_values)
    return SoftmaxTiling(
        channels=elements // pixels,
        pixels=pixels,
        warps=_LARGE_PROGRAM_WARPS,
        algorithm=SoftmaxAlgorithm(register_tiles=0),
        fits_128=True,
    )


def _iterations(problem: SoftmaxProblem, tiling: SoftmaxTiling, pixel_tiles: int, gpu: Gpu) -> int:
    """Return how many consecutive tiles of pixels each program takes."""
    two_sweeps = tiling.algorithm.register_tiles == 0
    if two_sweeps and not problem.writes_partials:
        return 1
    # A tile that starts partway through a sector shares that sector with the tile before it. If one program
    # takes both, it finds the sector in L1.
    min_iterations = 1
    if problem.planes_start_mid_sector:
        min_iterations = cdiv(_MIN_UNALIGNED_BYTES, tiling.pixels * problem.itemsize)

    resident = RESIDENT_WARPS // tiling.warps
    wave_tiles = gpu.sm_count * resident * min_iterations
    spare = pixel_tiles // (
        _FEW_WAVES * wave_tiles
    )  # Programs this many times as long still make enough waves.
    if spare and problem.writes_partials:
        for_few_partials = cdiv(pixel_tiles, _MAX_PARTIALS_PER_SM * gpu.sm_count)
        return max(min_iterations, min(floor_power_of_two(spare), _PARTIAL_ITERATIONS), for_few_partials)
    if spare:
        return min_iterations
    return split_loops(pixel_tiles, loops=1, gpu=gpu, resident=resident, min_iterations=min_iterations)
