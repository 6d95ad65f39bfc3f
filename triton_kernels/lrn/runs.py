"""LRN for channels_last and for mixed layouts: a thread owns a run of 8 channels of one pixel.

A program owns some pixels in a range of channels. It reads each tile from memory once. The runs on either
side, which the windows reach into, are the same tile shifted by 8 channels, and come from cache.
"""

import triton
import triton.language as tl

from .. import tiles
from ..channel_loop import program_region
from ..positional import Value
from ..tiles import Channels
from . import formulas

RUN = tl.constexpr(8)


@triton.jit
def _unzip(tile: Value, TILE: tl.constexpr) -> Value:
    """Split `[channels, pixels]` into 8 tensors of `[runs, pixels]`, one for each place in a run."""
    RUNS: tl.constexpr = TILE.channels // RUN
    even, odd = (
        tile.reshape(RUNS, RUN, TILE.pixels).permute(0, 2, 1).reshape(RUNS, TILE.pixels, 2, 2, 2).split()
    )
    at_0_4, at_2_6 = even.split()
    at_1_5, at_3_7 = odd.split()
    x0, x4 = at_0_4.split()
    x1, x5 = at_1_5.split()
    x2, x6 = at_2_6.split()
    x3, x7 = at_3_7.split()
    return x0, x1, x2, x3, x4, x5, x6, x7


@triton.jit
def _zip(run: Value, TILE: tl.constexpr) -> Value:
    even = tl.join(tl.join(run[0], run[4]), tl.join(run[2], run[6]))
    odd = tl.join(tl.join(run[1], run[5]), tl.join(run[3], run[7]))
    joined = tl.join(even, odd).reshape(TILE.channels // RUN, TILE.pixels, RUN)
    return joined.permute(0, 2, 1).reshape(TILE.channels, TILE.pixels)


@triton.jit
def _load_around(
    tensor: Value,
    first: Value,
    BEFORE: tl.constexpr,
    AFTER: tl.constexpr,
    TILE: tl.constexpr,
    ACCESS: tl.constexpr,
) -> Value:
    """Return the channels from BEFORE ahead of each run to AFTER behind it."""
    pointer, strides, channel_count, pixels = tensor
    # Loads along channels stay aligned. Others may start anywhere, which saves a tile.
    AHEAD: tl.constexpr = (
        (BEFORE + RUN - 1) // RUN * RUN if ACCESS.contiguous_axis == tiles.CHANNELS else BEFORE
    )
    values = ()
    for shift in tl.static_range(-AHEAD, RUN + AFTER, RUN):
        channels = tiles.channels_at(first + shift, channel_count, TILE)
        values += _unzip(tiles.load_raw(pointer, strides, channels, pixels, ACCESS), TILE)
    return [tiles.to_accumulator(value) for value in values[AHEAD - BEFORE : AHEAD + RUN + AFTER]]


@triton.jit
def _reaches(channel: Value, LEAST: tl.constexpr) -> Value:
    """Return `channel >= LEAST` for the starts of runs. In this form, a run's places share their tests."""
    return channel >= (LEAST + RUN - 1) // RUN * RUN if LEAST > 0 else True


@triton.jit
def first_channel(tensor: Value, ACCESS: tl.constexpr) -> Value:
    """Return channel 0 as `[1, pixels]`."""
    pointer, strides, _, pixels = tensor
    channel = tl.arange(0, 1)
    return tiles.load(pointer, strides, Channels(channel, channel == 0), pixels, ACCESS)


@triton.jit
def forward_kernel(
    x_pointer: Value,
    y_pointer: Value,
    coefficient: tl.float64,
    beta: tl.float64,
    k: tl.float64,
    sizes: Value,
    divisors: Value,
    x_strides: Value,
    y_strides: Value,
    TILE: tl.constexpr,
    WINDOW: tl.constexpr,
    X: tl.constexpr,
    Y: tl.constexpr,
) -> None:
    numbers = formulas.constants(x_pointer, coefficient, beta, k)
    pixels, start, stop, channel_count, _ = program_region(sizes, divisors, TILE)
    x = x_pointer, tiles.decode_strides(x_strides, TILE.int64_offsets), channel_count, pixels
    y_strides = tiles.decode_strides(y_strides, TILE.int64_offsets)
    first_x = first_channel(x, X) if WINDOW.keep_first else tiles.zeros(x_pointer, 1, TILE.pixels)
    first_squared = first_x * first_x

    for first in range(start, stop, TILE.channels):
        channel = (first + tl.arange(0, TILE.channels // RUN) * RUN)[:, None]
        xs = _load_around(x, first, WINDOW.before, WINDOW.after, TILE, X)
        run = ()
        for i in tl.static_range(RUN):
            past_first = _reaches(channel, WINDOW.before + 1 - i)
            squares = formulas.window_squares(xs, i, first_squared, past_first, WINDOW)
            result = xs[WINDOW.before + i] * formulas.power(squares, numbers, WINDOW)[0]
            run += (result.to(y_pointer.dtype.element_ty),)
        channels = tiles.channels_at(first, channel_count, TILE)
        tiles.store(y_pointer, y_strides, channels, pixels, _zip(run, TILE), Y)


@triton.jit
def backward_kernel(
    grad_pointer: Value,
    x_pointer: Value,
    grad_input_pointer: Value,
    coefficient: tl.float64,
    beta: tl.float64,
    k: tl.float64,
    sizes: Value,
    divisors: Value,
    grad_strides: Value,
    x_strides: Value,
    grad_input_strides: Value,
    TILE: tl.constexpr,
    WINDOW: tl.constexpr,
    GRAD: tl.constexpr,
    X: tl.constexpr,
    GRAD_INPUT: tl.constexpr,
) -> None:
    """Walks down the channels. With `keep_first` a program owns them all, so channel 0 has every ratio."""
    REACH: tl.constexpr = WINDOW.before + WINDOW.after
    V: tl.constexpr = TILE.channel_vector
    numbers = formulas.constants(x_pointer, coefficient, beta, k)
    pixels, start, stop, channel_count, _ = program_region(sizes, divisors, TILE)
    grad = grad_pointer, tiles.decode_strides(grad_strides, TILE.int64_offsets), channel_count, pixels
    x = x_pointer, tiles.decode_strides(x_strides, TILE.int64_offsets), channel_count, pixels
    grad_input_strides = tiles.decode_strides(grad_input_strides, TILE.int64_offsets)
    first_x = first_channel(x, X) if WINDOW.keep_first else tiles.zeros(x_pointer, 1, TILE.pixels)
    first_squared = first_x * first_x
    later = tiles.zeros(x_pointer, TILE.channels // RUN, TILE.pixels)

    steps = (stop - start + TILE.channels - 1) // TILE.channels
    for step in range(steps):
        first = start + (steps - 1 - step) * TILE.channels
        channel = (first + tl.arange(0, TILE.channels // RUN) * RUN)[:, None]
        xs = _load_around(x, first, REACH, REACH, TILE, X)
        grads = _load_around(grad, first, WINDOW.after, WINDOW.before, TILE, GRAD)
        directs, ratios = (), ()
        later_here = later
        for i in tl.static_range(RUN + REACH):  # channel `channel + i - after`
            past_first = _reaches(channel, REACH + 1 - i)
            squares = formulas.window_squares(xs, i, first_squared, past_first, WINDOW)
            factor, inverse = formulas.power(squares, numbers, WINDOW)
            directs += (grads[i] * factor,)
            ratio = directs[i] * xs[WINDOW.before + i] * inverse
            # With `k` at 0, a channel outside the tensor has a NaN ratio. Runs that start there are dropped.
            if i < WINDOW.after:
                ratio = tl.where(_reaches(channel, WINDOW.after - i), ratio, 0.0)
            elif i - WINDOW.after >= V:
                ratio = tl.where(channel + (i - WINDOW.after) // V * V < channel_count, ratio, 0.0)
            ratios += (ratio,)
            if WINDOW.keep_first and i >= WINDOW.after and i < WINDOW.after + RUN:
                later_here += tl.where(past_first, ratio, 0.0)
        later = tl.where(channel < channel_count, later_here, later)

        run = ()
        for i in tl.static_range(RUN):
            total = formulas.window_sum(ratios, i, WINDOW)
            if WINDOW.keep_first and i == 0:
                if first == 0:
                    total = tl.where(channel == 0, total + tl.sum(later, 0)[None, :], total)
            result = formulas.pull(directs[WINDOW.after + i], xs[REACH + i], total, numbers)
            run += (result.to(grad_input_pointer.dtype.element_ty),)
        channels = tiles.channels_at(first, channel_count, TILE)
        tiles.store(grad_input_pointer, grad_input_strides, channels, pixels, _zip(run, TILE), GRAD_INPUT)
