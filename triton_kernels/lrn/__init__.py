"""Local response normalisation's plans and launches."""

import math
from types import ModuleType
from typing import NamedTuple

from ..._gpu import Gpu
from ..._plan_tools import cdiv, next_power_of_two
from ..._schedule import Buffer, Schedule, Shape, accumulator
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
from ..positional import opaque
from . import long_windows, runs, walk
from .formulas import Window

# The longest windows, less their centre, that each kernel holds without spilling registers.
_WALK_REACH = 6
_RUNS_REACH = 16
_FLOAT64_BACKWARD_REACH = 6
# Up to here, a kernel has registers to spare for more channels at a time.
_ROOMY_REACH = 4
# A walk over part of the channels reloads its window, so it covers this many windows where it can.
_WALK_WINDOWS = 6
# The runs on either side of a program's channels are half of a sector each. With this many, it uses 90%.
_RUNS_CHANNELS = 128
# Where it has to be cut into segments, each covers this many.
_SEGMENT_WINDOWS = 4
_MAX_SEGMENTS = 16
_WALK_THREADS = 128
_WALKS_PER_PROCESSOR = 3  # as many as its registers hold in backward


class _Pass(NamedTuple):
    """What the choice of a kernel and its tile depends on."""

    x: PixelMatrix
    accesses: list[Access]
    itemsize: int
    reach: int
    backward: bool
    keep_first: bool
    roomy: bool

    @property
    def loops(self) -> bool:
        return self.reach > (_FLOAT64_BACKWARD_REACH if self.backward and self.itemsize == 8 else _RUNS_REACH)

    @property
    def all_channels(self) -> bool:
        return self.backward and (self.keep_first or self.loops)

    @property
    def narrow(self) -> bool:
        return any(access.vector < VECTOR for access in self.accesses)


class _Choice(NamedTuple):
    kernels: ModuleType
    channels: int
    pixels: int
    warps: int
    arguments: tuple[int, ...] = ()


def _walk_tile(work: _Pass, gpu: Gpu) -> _Choice:
    """A thread has 32 to 64 bytes of each tensor in flight."""
    x, itemsize = work.x, work.itemsize
    vector = max(access.vector for access in work.accesses)
    per_thread = max(min(vector, 16 // itemsize), 4 // itemsize, 1)
    turn = 8 if per_thread * itemsize < 16 else 4 if work.roomy else 2
    if not work.backward and per_thread * itemsize <= 4:  # One tensor has to keep as much in flight as two.
        turn *= 2
    segments = 1
    # Programs that own all channels can fill the GPU only by taking fewer pixels each.
    while (
        work.all_channels
        and segments < _MAX_SEGMENTS
        and x.channels >= 2 * segments * _SEGMENT_WINDOWS * max(work.reach, 1)
    ):
        if x.pixel_count * segments >= gpu.sm_count * _WALK_THREADS * per_thread * _WALKS_PER_PROCESSOR:
            break
        segments *= 2
    return _Choice(walk, turn, _WALK_THREADS * per_thread // segments, _WALK_THREADS // 32, (segments,))


def _choose(work: _Pass, gpu: Gpu) -> _Choice:
    x, reach, itemsize = work.x, work.reach, work.itemsize
    busy = len(work.accesses) * x.channels * x.pixel_count * itemsize >= gpu.saturation_bytes
    most_pixels = max(1, 2 * x.pixel_count // gpu.sm_count) if work.all_channels and busy else math.inf
    if reach <= _WALK_REACH and all(access.contiguous_axis != CHANNELS for access in work.accesses):
        choice = _walk_tile(work, gpu)
        if choice.pixels <= most_pixels:
            return choice

    # Narrow accesses take over 128 registers in backward, and then smaller programs pack a processor better.
    warps = 4 if work.backward and work.narrow else 8
    two_runs = itemsize == 2 and (work.roomy if work.narrow else reach <= _WALK_REACH)
    elements = 32 * warps * runs.RUN.value * (2 if two_runs else 1)
    block = max(channels_last_tile_width(x.channels), runs.RUN.value)
    while elements // block > most_pixels and block < min(elements, next_power_of_two(x.channels)):
        block *= 2
    return _Choice(long_windows if work.loops else runs, block, elements // block, warps)


def _plan(
    shape: Shape, strides: tuple[Shape, ...], window: Window, backward: bool, itemsize: int, gpu: Gpu
) -> Launch:
    images = [PixelMatrix.of(shape, each) for each in strides]
    accesses = [image.access for image in images]
    x, reach = images[-1], window.before + window.after
    wide = needs_int64(*(image.max_offset for image in images))
    # In backward, a general power or 64-bit offsets use up the spare registers.
    roomy = reach <= _ROOMY_REACH and (not backward or (window.three_quarters and not wide))
    work = _Pass(x, accesses, itemsize, reach, backward, window.keep_first, roomy)
    kernels, block, pixels, warps, trailing = _choose(work, gpu)

    pixel_blocks, channel_blocks = cdiv(x.pixel_count, pixels), cdiv(x.channels, block)
    fewest = cdiv(_WALK_WINDOWS * reach, block) if kernels is walk else cdiv(_RUNS_CHANNELS, block)
    steps = (
        channel_blocks
        if work.all_channels
        else split_loops(
            channel_blocks, pixel_blocks, gpu, resident=RESIDENT_WARPS // warps, min_iterations=max(fewest, 1)
        )
    )
    tile = make_tile(block, pixels, accesses, wide)
    leading: tuple[Shape, ...] = ()
    if kernels is long_windows:
        leading, window = (opaque(window.before, window.after),), window._replace(before=0, after=0)
    programs, *sizes = plan_grid(x, tile, steps)
    arguments = (*leading, *sizes, *(image.strides for image in images), tile, window, *accesses, *trailing)
    plain = not backward and reach <= _WALK_REACH and (kernels is walk or not work.narrow)
    limit = register_limit(itemsize, int64_offsets=wide, fits_128=plain)
    kernel = kernels.backward_kernel if backward else kernels.forward_kernel
    return Launch(kernel, programs, warps, arguments, limit)


def lrn_forward(
    schedule: Schedule,
    x: Buffer,
    y: Buffer,
    before: int,
    after: int,
    keep_first: bool,
    coefficient: float,
    beta: float,
    k: float,
) -> None:
    window = Window(before, after, keep_first, beta == 0.75)
    plan = _plan(x.shape, (x.strides, y.strides), window, False, x.itemsize, schedule.gpu)
    schedule.launch(plan, x, y, coefficient, beta, k)


def lrn_backward(
    schedule: Schedule,
    grad_output: Buffer,
    x: Buffer,
    grad_input: Buffer,
    before: int,
    after: int,
    keep_first: bool,
    coefficient: float,
    beta: float,
    k: float,
) -> None:
    window = Window(before, after, keep_first, beta == 0.75)
    strides = grad_output.strides, x.strides, grad_input.strides
    plan = _plan(x.shape, strides, window, True, x.itemsize, schedule.gpu)
    tensors = [grad_output, x, grad_input]
    if plan.kernel is long_windows.backward_kernel:
        tensors.append(schedule.empty_like(grad_input, accumulator(x.dtype)))
    schedule.launch(plan, *tensors, coefficient, beta, k)
