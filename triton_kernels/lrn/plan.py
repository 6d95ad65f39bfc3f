"""Chooses LRN's kernel, tile and grid. The first row that applies wins:

    kernels          layouts                       window's length          a thread owns
    sliding_window   no tensor is channels_last    up to 7                  a few pixels, channel by channel
    grouped          any                           up to 17, but up to 7    8 channels of a pixel at a time
                                                   in float64's backward
    long_window      any                           any                      its part of a tile

`window.py` defines the window, the halo and `keep_first`. Each kernel's module draws its own algorithm.

All three use the grid of `channel_loop.py`: a program takes one tile of pixels, and loops over a range of
channels. Usually the channels are split over as many programs as it takes to fill the GPU. In two cases of
backward they cannot be (`_LrnProblem.needs_all_channels`), and then the tiles of pixels are made smaller. If
the sliding window's smallest tile still leaves too many SMs idle, the grouped kernel takes over.
"""

import math
from types import ModuleType
from typing import Any, NamedTuple

from ..._gpu import Gpu
from ..._plan_tools import cdiv, next_power_of_two
from .. import unspecialized
from ..channel_loop import plan_grid
from ..matrix import CHANNELS, VECTOR, Access, PixelMatrix
from ..planning import (
    RESIDENT_WARPS,
    Launch,
    channels_last_tile_width,
    make_tile,
    needs_int64,
    register_limit,
    split_loops,
)
from .kernels import grouped, long_window, sliding_window
from .window import LrnWindow, WindowSides

# The longest windows that the kernels hold without spilling registers.
_MAX_SLIDING_WINDOW = 7
_MAX_GROUPED_WINDOW = 17
_MAX_FLOAT64_BACKWARD_WINDOW = 7
# Up to this length, a window leaves registers to spare for loading more channels at a time.
_MAX_SHORT_WINDOW = 5
# The grouped kernel needs fewer registers if all its accesses are whole vectors. Up to this length, a thread
# then has room for two groups of a half type, and forward fits in 128 registers.
_MAX_LIGHT_GROUPED_WINDOW = 7

_SLIDING_THREADS = 128
# An SM holds 2 to 4 programs of the sliding window's backward, depending on the registers that the variant
# takes. Cutting into segments assumes 3. Splitting the channels over programs assumes 4, by `RESIDENT_WARPS`.
_SEGMENTED_PROGRAMS_PER_SM = 3
# Each range of channels that the window slides over also loads its halo. To keep that cost small, a range is
# at least this many times as long as `before + after`, where it can be. Both numbers are tuned choices.
_MIN_SLIDING_RANGE_IN_HALOS = 6  # a program's range
_MIN_SEGMENT_IN_HALOS = 4
_MAX_SEGMENTS = 16

# A program of the grouped kernel also loads 8 channels on each side of its range. In a half type and
# channels_last, each side wastes the other half of a 32-byte sector. With a range of 128 channels, the
# program loads 144 channels of each pixel: 288 bytes, or 90% of the 10 sectors that it touches. The long
# window's forward takes the same minimum.
_MIN_GROUPED_RANGE_CHANNELS = 128


class _LrnProblem(NamedTuple):
    """One pass of one layer, and the conditions on it that the rules below use."""

    matrices: tuple[PixelMatrix, ...]  # every tensor that the pass reads or writes. They have one shape.
    window: LrnWindow
    itemsize: int  # of x
    backward: bool

    @property
    def channels(self) -> int:
        return self.matrices[0].channels

    @property
    def pixel_count(self) -> int:
        return self.matrices[0].pixel_count

    @property
    def accesses(self) -> list[Access]:
        return [matrix.access for matrix in self.matrices]

    @property
    def int64_offsets(self) -> bool:
        return needs_int64(*(matrix.max_offset for matrix in self.matrices))

    @property
    def neighbours(self) -> int:
        return self.window.before + self.window.after

    @property
    def window_length(self) -> int:
        return self.neighbours + 1

    @property
    def window_fits_registers(self) -> bool:
        float64_backward = self.backward and self.itemsize == 8
        return self.window_length <= (
            _MAX_FLOAT64_BACKWARD_WINDOW if float64_backward else _MAX_GROUPED_WINDOW
        )

    @property
    def has_spare_registers(self) -> bool:
        """A short window leaves some. In backward, a general power or 64-bit offsets use them up."""
        used_up = self.backward and (self.int64_offsets or not self.window.beta_is_three_quarters)
        return self.window_length <= _MAX_SHORT_WINDOW and not used_up

    @property
    def needs_all_channels(self) -> bool:
        """Whether one program must own every channel of its pixels, since programs never communicate.

        With `keep_first`, channel 0's gradient is a sum over all channels. And the long window's backward
        reads its neighbours' terms from scratch memory, so the same program must have written them.
        """
        return self.backward and (self.window.keep_first or not self.window_fits_registers)

    @property
    def fully_vectorized(self) -> bool:
        return all(access.vector == VECTOR for access in self.accesses)


class _LrnTiling(NamedTuple):
    kernels: ModuleType  # one of the three, each with a `forward_kernel` and a `backward_kernel`
    channels: int  # that one iteration takes
    pixels: int
    warps: int
    segments: int = 1  # for the sliding window, whose module explains them


def plan_forward(x: PixelMatrix, y: PixelMatrix, window: LrnWindow, itemsize: int, gpu: Gpu) -> Launch:
    problem = _LrnProblem((x, y), window, itemsize, backward=False)
    return _plan(
        problem, gpu, dict(x_strides=x.encoded_strides, y_strides=y.encoded_strides, X=x.access, Y=y.access)
    )


def plan_backward(
    grad: PixelMatrix, x: PixelMatrix, grad_input: PixelMatrix, window: LrnWindow, itemsize: int, gpu: Gpu
) -> Launch:
    problem = _LrnProblem((grad, x, grad_input), window, itemsize, backward=True)
    layouts = dict(
        grad_strides=grad.encoded_strides,
        x_strides=x.encoded_strides,
        grad_input_strides=grad_input.encoded_strides,
        GRAD=grad.access,
        X=x.access,
        GRAD_INPUT=grad_input.access,
    )
    return _plan(problem, gpu, layouts)


def _plan(problem: _LrnProblem, gpu: Gpu, layouts: dict[str, Any]) -> Launch:
    """`layouts` has the kernel's arguments that describe each tensor."""
    tiling = _choose_tiling(problem, gpu)
    tile = make_tile(tiling.channels, tiling.pixels, problem.accesses, problem.int64_offsets)
    grid = plan_grid(problem.matrices[0], tile, _iterations(problem, tiling, gpu))

    kernels, window = tiling.kernels, problem.window
    arguments = dict(layouts, sizes=grid.sizes, divisors=grid.divisors, TILE=tile, WINDOW=window)
    if kernels is sliding_window:
        arguments["SEGMENTS"] = tiling.segments
    elif kernels is long_window:  # The length is a run-time value, so that all lengths share one variant.
        arguments["sides"] = unspecialized.encode(WindowSides(window.before, window.after))
        arguments["WINDOW"] = window._replace(before=0, after=0)

    is_light = problem.fully_vectorized and problem.window_length <= _MAX_LIGHT_GROUPED_WINDOW
    fits_128 = not problem.backward and (kernels is sliding_window or is_light)
    return Launch.of(
        kernels.backward_kernel if problem.backward else kernels.forward_kernel,
        programs=grid.programs,
        warps=tiling.warps,
        arguments=arguments,
        registers=register_limit(problem.itemsize, int64_offsets=problem.int64_offsets, fits_128=fits_128),
    )


def _choose_tiling(problem: _LrnProblem, gpu: Gpu) -> _LrnTiling:
    max_pixels = _max_tile_pixels(problem, gpu)
    any_channels_last = any(access.contiguous_axis == CHANNELS for access in problem.accesses)
    if not any_channels_last and problem.window_length <= _MAX_SLIDING_WINDOW:
        tiling = _sliding_window_tiling(problem, gpu)
        if tiling.pixels <= max_pixels:
            return tiling
    return _grouped_or_long_window_tiling(problem, max_pixels)


def _max_tile_pixels(problem: _LrnProblem, gpu: Gpu) -> float:
    """Return the most pixels that a tile can have if at least half of the SMs are to get a program.

    There is no limit if the channels can be split instead, or if the launch is too small to saturate DRAM.
    """
    bytes_moved = len(problem.matrices) * problem.channels * problem.pixel_count * problem.itemsize
    if problem.needs_all_channels and bytes_moved >= gpu.saturation_bytes:
        return max(1, 2 * problem.pixel_count // gpu.sm_count)
    return math.inf


def _sliding_window_tiling(problem: _LrnProblem, gpu: Gpu) -> _LrnTiling:
    """Give each thread 32 to 64 bytes of each tensor in flight: its pixels times an iteration's channels."""
    # A thread takes one vector of pixels, but no more than 16 bytes and no fewer than 4.
    vector = max(access.vector for access in problem.accesses)
    thread_pixels = max(min(vector, 16 // problem.itemsize), 4 // problem.itemsize, 1)
    thread_bytes = thread_pixels * problem.itemsize

    if thread_bytes == 16:
        channels = 4 if problem.has_spare_registers else 2
    elif thread_bytes == 4 and not problem.backward:
        channels = 16  # Forward loads one tensor, which has to keep as much in flight as backward's two.
    else:
        channels = 8

    unsegmented_pixels = _SLIDING_THREADS * thread_pixels
    segments = _segment_count(problem, unsegmented_pixels, gpu) if problem.needs_all_channels else 1
    return _LrnTiling(
        sliding_window,
        channels=channels,
        pixels=unsegmented_pixels // segments,
        warps=_SLIDING_THREADS // 32,
        segments=segments,
    )


def _segment_count(problem: _LrnProblem, unsegmented_pixels: int, gpu: Gpu) -> int:
    """Programs that own all channels can fill the GPU only by taking fewer pixels each.

    Twice the segments means half the pixels in a program of the same threads, and so twice the programs.
    """
    wave_pixels = gpu.sm_count * _SEGMENTED_PROGRAMS_PER_SM * unsegmented_pixels
    min_segment_channels = _MIN_SEGMENT_IN_HALOS * max(problem.neighbours, 1)
    segments = 1
    while segments < _MAX_SEGMENTS:
        fills_a_wave = problem.pixel_count * segments >= wave_pixels
        halves_too_short = problem.channels < 2 * segments * min_segment_channels
        if fills_a_wave or halves_too_short:
            break
        segments *= 2
    return segments


def _grouped_or_long_window_tiling(problem: _LrnProblem, max_pixels: float) -> _LrnTiling:
    """Give each thread one group of 8 channels, or two groups of a half type where the registers allow."""
    if problem.fully_vectorized:
        warps = 8
        two_groups_fit = problem.window_length <= _MAX_LIGHT_GROUPED_WINDOW
    else:
        # With shorter accesses, backward needs more than 128 registers a thread. Only one program of 8 warps
        # would then fit on an SM, where up to three of 4 warps do.
        warps = 4 if problem.backward else 8
        two_groups_fit = problem.has_spare_registers
    thread_groups = 2 if problem.itemsize == 2 and two_groups_fit else 1
    elements = 32 * warps * thread_groups * grouped.GROUP.value

    # If the tile has too many pixels, trade them for channels, as far as the tensor has any.
    channels = max(channels_last_tile_width(problem.channels), grouped.GROUP.value)
    max_channels = min(elements, next_power_of_two(problem.channels))
    while elements // channels > max_pixels and channels < max_channels:
        channels *= 2
    kernels = grouped if problem.window_fits_registers else long_window
    return _LrnTiling(kernels, channels=channels, pixels=elements // channels, warps=warps)


def _iterations(problem: _LrnProblem, tiling: _LrnTiling, gpu: Gpu) -> int:
    """Return how many tiles of channels each program takes."""
    channel_tiles = cdiv(problem.channels, tiling.channels)
    if problem.needs_all_channels:
        return channel_tiles
    if tiling.kernels is sliding_window:
        min_channels = max(_MIN_SLIDING_RANGE_IN_HALOS * problem.neighbours, 1)
    else:
        min_channels = _MIN_GROUPED_RANGE_CHANNELS
    return split_loops(
        iterations=channel_tiles,
        loops=cdiv(problem.pixel_count, tiling.pixels),
        gpu=gpu,
        resident=RESIDENT_WARPS // tiling.warps,
        min_iterations=cdiv(min_channels, tiling.channels),
    )
