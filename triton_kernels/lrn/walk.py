"""LRN for NCHW: a program walks along the channels of some pixels, with the window in registers.

It reads each element once, apart from the few channels on either side of its range. Each turn loads
`TILE.channels` channels before it uses any, to keep enough bytes in flight. Where there are few pixels, the
range is cut into SEGMENTS that different threads walk side by side.
"""

import triton
import triton.language as tl

from .. import tiles
from ..channel_loop import program_region
from ..positional import Value
from . import formulas


@triton.jit
def _line(pointer: Value, strides: Value, pixels: Value, WIDE: tl.constexpr, ACCESS: tl.constexpr) -> Value:
    """Return the pointers to these pixels in channel 0, their mask, and the step to the next channel."""
    strides = tiles.decode_strides(strides, WIDE)
    where = tiles.offsets(strides, tl.arange(0, 1), pixels[0], pixels[1], ACCESS)
    return pointer + where, pixels[2][None, :], strides[0] // ACCESS.vector * ACCESS.vector


@triton.jit
def _segments(start: Value, stop: Value, SEGMENTS: tl.constexpr) -> Value:
    """Return each segment's first and last channel as `[SEGMENTS, 1]`, and their common length."""
    length = (stop - start + SEGMENTS - 1) // SEGMENTS
    starts = (start + tl.arange(0, SEGMENTS) * length)[:, None]
    return starts, tl.minimum(starts + length, stop), length


@triton.jit
def _load(line: Value, channel: Value, stop: Value) -> Value:
    pointers, mask, stride = line
    return tiles.to_accumulator(
        tl.load(pointers + channel * stride, mask & (channel >= 0) & (channel < stop), other=0.0)
    )


@triton.jit
def _store(line: Value, channel: Value, wanted: Value, values: Value) -> None:
    pointers, mask, stride = line
    tl.store(pointers + channel * stride, values.to(pointers.dtype.element_ty), mask & wanted)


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
    SEGMENTS: tl.constexpr,
) -> None:
    TURN: tl.constexpr = TILE.channels
    numbers = formulas.constants(x_pointer, coefficient, beta, k)
    pixels, start, stop, channel_count, _ = program_region(sizes, divisors, TILE)
    start, stop, length = _segments(start, stop, SEGMENTS)
    x, y = (
        _line(x_pointer, x_strides, pixels, TILE.int64_offsets, X),
        _line(y_pointer, y_strides, pixels, TILE.int64_offsets, Y),
    )
    first = (
        _load(x, tl.zeros((1, 1), tl.int32), channel_count)
        if WINDOW.keep_first
        else tiles.zeros(x_pointer, 1, TILE.pixels)
    )
    first_squared = first * first

    held = ()
    for i in tl.static_range(WINDOW.before + WINDOW.after):
        held += (_load(x, start - WINDOW.before + i, channel_count),)
    for step in range(0, length, TURN):
        channel = start + step
        xs = held
        for i in tl.static_range(TURN):
            xs += (_load(x, channel + WINDOW.after + i, channel_count),)
        for i in tl.static_range(TURN):
            squares = formulas.window_squares(xs, i, first_squared, channel + i > WINDOW.before, WINDOW)
            result = xs[WINDOW.before + i] * formulas.power(squares, numbers, WINDOW)[0]
            _store(y, channel + i, channel + i < stop, result)
        held = xs[TURN:]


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
    SEGMENTS: tl.constexpr,
) -> None:
    """Loading `x[c + after]` completes `ratio[c]`, which completes `grad_input[c - before]`.

    With `keep_first` a program owns all channels, and writes channel 0 last.
    """
    REACH: tl.constexpr = WINDOW.before + WINDOW.after
    TURN: tl.constexpr = TILE.channels
    numbers = formulas.constants(x_pointer, coefficient, beta, k)
    pixels, start, stop, channel_count, _ = program_region(sizes, divisors, TILE)
    start, stop, length = _segments(start, stop, SEGMENTS)
    grad = _line(grad_pointer, grad_strides, pixels, TILE.int64_offsets, GRAD)
    x = _line(x_pointer, x_strides, pixels, TILE.int64_offsets, X)
    grad_input = _line(grad_input_pointer, grad_input_strides, pixels, TILE.int64_offsets, GRAD_INPUT)
    zero = tiles.zeros(x_pointer, SEGMENTS, TILE.pixels)
    first = _load(x, tl.zeros((1, 1), tl.int32), channel_count) if WINDOW.keep_first else zero
    first_squared = first * first
    first_result = zero

    held_xs, held_ratios, held_directs = (), (), ()
    for i in tl.static_range(REACH):
        held_xs += (_load(x, start - REACH + i, channel_count),)
        held_ratios += (zero,)
        if i < WINDOW.before:
            held_directs += (zero,)
    for step in range(-WINDOW.after, length + WINDOW.before, TURN):
        channel = start + step
        xs, ratios, directs, grads = held_xs, held_ratios, held_directs, ()
        for i in tl.static_range(TURN):
            xs += (_load(x, channel + WINDOW.after + i, channel_count),)
            grads += (_load(grad, channel + i, channel_count),)
        for i in tl.static_range(TURN):
            c = channel + i
            squares = formulas.window_squares(xs, i, first_squared, c > WINDOW.before, WINDOW)
            factor, inverse = formulas.power(squares, numbers, WINDOW)
            directs += (grads[i] * factor,)
            ratio = directs[WINDOW.before + i] * xs[WINDOW.before + i] * inverse
            ratios += (tl.where((c >= 0) & (c < channel_count), ratio, 0.0),)
            result = formulas.pull(directs[i], xs[i], formulas.window_sum(ratios, i, WINDOW), numbers)
            done = c - WINDOW.before
            wanted = (done >= start) & (done < stop)
            if WINDOW.keep_first:
                # Channel 0 gets its own window's ratios like any other channel, and all later ones too.
                later = tl.where((c > WINDOW.before) & (c >= start) & (c < stop), ratios[REACH + i], 0.0)
                first_result = formulas.pull(first_result, first, later, numbers)
                first_result = tl.where(wanted & (done == 0), first_result + result, first_result)
                wanted &= done > 0
            _store(grad_input, done, wanted, result)
        held_xs, held_ratios, held_directs = (
            xs[TURN:],
            ratios[TURN:],
            directs[TURN:],
        )
    if WINDOW.keep_first:
        _store(grad_input, 0, True, tl.sum(first_result, 0)[None, :])
