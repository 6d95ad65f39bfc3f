"""Chooses softmax's variant, tile and grid. The first row that applies wins:

    variant        when                                             reads its inputs
    flat           up to 32 channels, but no multiple of 8, in      once
                   channels_last tensors that are all dense
    in registers   the channels of enough pixels fit in registers   once
    two passes     otherwise                                        twice

The flat variant also works in registers. It differs in how it loads and stores: see `kernels/flat.py`.

A program always owns all channels of its pixels. So the more channels there are, the fewer pixels fit in its
registers. "Enough" is 16 pixels if any tensor is NCHW, and 1 if all are channels_last. In NCHW bfloat16 with
aligned planes:

    channels   warps   a program holds
    21         4       6 tiles of 4 channels x 256 pixels
    150        8       5 tiles of 32 channels x 64 pixels
    768        8       6 tiles of 128 channels x 16 pixels
    1000       8       one tile of 128 channels x 32 pixels at a time, in two passes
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
from .arguments import SoftmaxSizes, SoftmaxVariant
from .kernels import backward_kernel, forward_kernel

_SMALL_PROGRAM_WARPS, _LARGE_PROGRAM_WARPS = 4, 8
# Values of each tensor that a thread holds. Backward holds two tensors, in about 128 registers.
_THREAD_VALUES = 48
# A tile of NCHW data needs this many pixels to use whole 32-byte sectors.
_MIN_NCHW_PIXELS = 16
# Several small tiles need less padding than one large one: 150 channels take 5 tiles of 32, or one of 256.
# But the loop over them is unrolled, so each costs compile time.
_MAX_REGISTER_TILES = 8
# A pixel with more channels than this fills a whole warp's access by itself, without the flat path.
_MAX_FLAT_CHANNELS = 32
# Bytes of each plane that a program takes, where planes start partway through a sector. They touch 9 sectors,
# and use 89% of their bytes.
_MIN_UNALIGNED_BYTES = 256
# Below this many waves, a part-filled last one would cost more than a loop that makes them a single wave.
_FEW_WAVES = 4


class _SoftmaxProblem(NamedTuple):
    """One pass of one layer, and the conditions on it that the rules below use."""

    matrices: tuple[PixelMatrix, ...]  # every tensor that the pass reads or writes. They have one shape.
    itemsize: int  # of x, and of its gradient
    backward: bool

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
    def suits_flat_path(self) -> bool:
        all_dense = all(matrix.is_dense_channels_last for matrix in self.channels_last)
        pixels_unaligned = self.channels % VECTOR != 0
        few_channels = self.channels <= _MAX_FLAT_CHANNELS
        return bool(self.channels_last) and all_dense and pixels_unaligned and few_channels

    @property
    def has_short_nchw_vectors(self) -> bool:
        return any(matrix.access.vector * self.itemsize < 16 for matrix in self.nchw)

    @property
    def planes_start_mid_sector(self) -> bool:
        return bool(self.nchw) and self.plane_size * self.itemsize % SECTOR_BYTES != 0


class _SoftmaxTiling(NamedTuple):
    channels: int  # of one tile
    pixels: int
    warps: int
    variant: SoftmaxVariant


def plan_forward(x: PixelMatrix, y: PixelMatrix, itemsize: int, gpu: Gpu) -> Launch:
    problem = _SoftmaxProblem((x, y), itemsize, backward=False)
    layouts = dict(x_strides=x.strides, y_strides=None if y == x else y.strides, X=x.access, Y=y.access)
    return _plan(problem, gpu, layouts)


def plan_backward(
    grad: PixelMatrix, y: PixelMatrix, grad_input: PixelMatrix, itemsize: int, gpu: Gpu
) -> Launch:
    problem = _SoftmaxProblem((grad, y, grad_input), itemsize, backward=True)
    layouts = dict(
        grad_strides=grad.strides,
        y_strides=None if y == grad else y.strides,
        grad_input_strides=None if grad_input == grad else grad_input.strides,
        GRAD=grad.access,
        Y=y.access,
        GRAD_INPUT=grad_input.access,
    )
    return _plan(problem, gpu, layouts)


def _plan(problem: _SoftmaxProblem, gpu: Gpu, layouts: dict[str, Any]) -> Launch:
    """`layouts` has the kernel's arguments that describe each tensor.

    A tensor that is laid out like the first has None for its strides. The kernel then uses the first one's,
    and so computes the offsets only once.
    """
    tiling = _choose_tiling(problem, gpu)
    int64_offsets = needs_int64(*(matrix.max_offset for matrix in problem.matrices))
    pixel_tiles = cdiv(problem.pixel_count, tiling.pixels)
    iterations = _iterations(problem, tiling, pixel_tiles, gpu)
    sizes = SoftmaxSizes(problem.channels, problem.pixel_count, pixel_tiles, iterations)
    fits_128 = problem.itemsize == 2 and tiling.warps == _LARGE_PROGRAM_WARPS
    return Launch.of(
        backward_kernel if problem.backward else forward_kernel,
        programs=cdiv(pixel_tiles, iterations),
        warps=tiling.warps,
        arguments=dict(
            layouts,
            sizes=unspecialized.encode(sizes),
            plane_size=unspecialized.encode(Divisor.of(problem.plane_size)),
            TILE=make_tile(tiling.channels, tiling.pixels, problem.accesses, int64_offsets),
            VARIANT=tiling.variant._replace(loops=iterations > 1),
        ),
        registers=register_limit(problem.itemsize, int64_offsets=int64_offsets, fits_128=fits_128),
    )


def _choose_tiling(problem: _SoftmaxProblem, gpu: Gpu) -> _SoftmaxTiling:
    if problem.suits_flat_path:
        return _flat_tiling(problem)
    max_pixels = _max_tile_pixels(problem, gpu)
    min_pixels = min(_MIN_NCHW_PIXELS if problem.nchw else 1, max_pixels)

    # Take a small program if it holds four times the minimum of pixels. Otherwise try a large one.
    for warps, enough_pixels in (_SMALL_PROGRAM_WARPS, 4 * min_pixels), (_LARGE_PROGRAM_WARPS, min_pixels):
        pixels = min(_pixels_in_registers(problem, warps), max_pixels)
        if pixels >= enough_pixels:
            return _register_tiling(problem, pixels, warps)
    return _two_pass_tiling(problem, pixels=min(2 * min_pixels, max_pixels))


def _max_tile_pixels(problem: _SoftmaxProblem, gpu: Gpu) -> int:
    """Keep tiles so small that half of the SMs get one, unless the launch is too small to saturate DRAM."""
    bytes_moved = len(problem.matrices) * problem.channels * problem.pixel_count * problem.itemsize
    if bytes_moved >= gpu.saturation_bytes:
        return floor_power_of_two(2 * problem.pixel_count // gpu.sm_count)
    return 2**30  # no limit


def _pixels_in_registers(problem: _SoftmaxProblem, warps: int) -> int:
    """Return how many pixels a program can hold with all their channels: a power of two, or 0."""
    thread_values = problem.thread_values
    if problem.backward and problem.has_short_nchw_vectors:
        # Backward holds two tensors, and a scalar access takes a register and an address for every value.
        thread_values //= 2
    pixels = 32 * warps * thread_values // problem.channels
    return floor_power_of_two(pixels) if pixels else 0


def _flat_tiling(problem: _SoftmaxProblem) -> _SoftmaxTiling:
    """A single tile holds all channels, of as many pixels as fit."""
    channels = next_power_of_two(problem.channels)
    program_values = 32 * _SMALL_PROGRAM_WARPS * problem.thread_values
    return _SoftmaxTiling(
        channels=channels,
        pixels=floor_power_of_two(program_values // channels),
        warps=_SMALL_PROGRAM_WARPS,
        variant=SoftmaxVariant(register_tiles=1, flat_channels=problem.channels),
    )


def _register_tiling(problem: _SoftmaxProblem, pixels: int, warps: int) -> _SoftmaxTiling:
    """Cut the channels into the smallest tiles that three lower bounds allow, for the least padding."""
    # In a tile with less than one vector for every thread, Triton would hold each value in two threads.
    vector = min(max(access.vector for access in problem.accesses), 16 // problem.itemsize)
    min_for_threads = 32 * warps * vector // pixels
    min_for_unrolling = next_power_of_two(cdiv(problem.channels, _MAX_REGISTER_TILES))
    # In channels_last, a tile's channels are all that is contiguous: in a half type, two sectors or one.
    if problem.channels_last:
        min_for_sectors = best_tile_length(problem.channels, (4 * VECTOR, 2 * VECTOR), min_utilization=0.75)
    else:
        min_for_sectors = 1
    channels = max(min_for_threads, min_for_unrolling, min_for_sectors)
    channels = min(channels, next_power_of_two(problem.channels))
    variant = SoftmaxVariant(register_tiles=cdiv(problem.channels, channels))
    return _SoftmaxTiling(channels=channels, pixels=pixels, warps=warps, variant=variant)


def _two_pass_tiling(problem: _SoftmaxProblem, pixels: int) -> _SoftmaxTiling:
    """The tile is sized for a small program but given to a large one, which halves each thread's values."""
    elements = floor_power_of_two(32 * _SMALL_PROGRAM_WARPS * problem.thread_values)
    return _SoftmaxTiling(
        channels=elements // pixels,
        pixels=pixels,
        warps=_LARGE_PROGRAM_WARPS,
        variant=SoftmaxVariant(register_tiles=0),
    )


def _iterations(problem: _SoftmaxProblem, tiling: _SoftmaxTiling, pixel_tiles: int, gpu: Gpu) -> int:
    """Return how many consecutive tiles of pixels each program takes."""
    two_passes = tiling.variant.register_tiles == 0
    if two_passes:
        return 1
    # A tile that starts partway through a sector shares that sector with the tile before it. If one program
    # takes both, it finds the sector in L1.
    min_iterations = 1
    if problem.planes_start_mid_sector:
        min_iterations = cdiv(_MIN_UNALIGNED_BYTES, tiling.pixels * problem.itemsize)

    resident = RESIDENT_WARPS // tiling.warps
    wave_tiles = gpu.sm_count * resident * min_iterations
    if pixel_tiles >= _FEW_WAVES * wave_tiles:
        return min_iterations
    return split_loops(pixel_tiles, loops=1, gpu=gpu, resident=resident, min_iterations=min_iterations)
