"""LRN for windows too long for registers. Their length is a run-time value.

A program owns some pixels. It reads each element once for every window that holds it, from cache.
"""

import triton
import triton.language as tl

from .. import tiles, unspecialized
from ..channel_loop import program_region
from ..positional import Value
from . import formulas
from .runs import first_channel


@triton.jit
def _sum_around(
    tensor: Value,
    first: Value,
    before: Value,
    after: Value,
    SQUARE: tl.constexpr,
    TILE: tl.constexpr,
    ACCESS: tl.constexpr,
) -> Value:
    pointer, strides, channel_count, pixels = tensor
    total = tiles.zeros(pointer, TILE.channels, TILE.pixels)
    for shifted in range(
        tl.maximum(first - before, 1 - TILE.channels), tl.minimum(first + after + 1, channel_count)
    ):
        tile = tiles.load(pointer, strides, tiles.channels_at(shifted, channel_count, TILE), pixels, ACCESS)
        total += tile * tile if SQUARE else tile
    return total


@triton.jit
def _power(
    x: Value,
    first: Value,
    reach: Value,
    numbers: Value,
    TILE: tl.constexpr,
    WINDOW: tl.constexpr,
    X: tl.constexpr,
) -> Value:
    squares = _sum_around(x, first, reach[0], reach[1], True, TILE, X)
    if WINDOW.keep_first:
        first_x = first_channel(x, X)
        squares += tl.where((first + tl.arange(0, TILE.channels) > reach[0])[:, None], first_x * first_x, 0.0)
    return formulas.power(squares, numbers, WINDOW)


@triton.jit
def forward_kernel(
    x_pointer: Value,
    y_pointer: Value,
    coefficient: tl.float64,
    beta: tl.float64,
    k: tl.float64,
    reach: Value,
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
    reach = unspecialized.decode_ints(reach, TILE.int64_offsets)
    pixels, start, stop, channel_count, _ = program_region(sizes, divisors, TILE)
    x_strides, y_strides = (
        tiles.decode_strides(x_strides, TILE.int64_offsets),
        tiles.decode_strides(y_strides, TILE.int64_offsets),
    )
    for first in range(start, stop, TILE.channels):
        channels = tiles.channels_at(first, channel_count, TILE)
        factor, _inverse = _power(
            (x_pointer, x_strides, channel_count, pixels), first, reach, numbers, TILE, WINDOW, X
        )
        tiles.store(
            y_pointer,
            y_strides,
            channels,
            pixels,
            tiles.load(x_pointer, x_strides, channels, pixels, X) * factor,
            Y,
        )


@triton.jit
def backward_kernel(
    grad_pointer: Value,
    x_pointer: Value,
    grad_input_pointer: Value,
    ratios_pointer: Value,
    coefficient: tl.float64,
    beta: tl.float64,
    k: tl.float64,
    reach: Value,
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
    """A program owns all channels. It first writes their ratios to scratch laid out like `grad_input`.

    Recomputing them instead would take time quadratic in the window's length.
    """
    numbers = formulas.constants(x_pointer, coefficient, beta, k)
    reach = unspecialized.decode_ints(reach, TILE.int64_offsets)
    pixels, start, stop, channel_count, _ = program_region(sizes, divisors, TILE)
    grad_strides, x_strides = (
        tiles.decode_strides(grad_strides, TILE.int64_offsets),
        tiles.decode_strides(x_strides, TILE.int64_offsets),
    )
    strides = tiles.decode_strides(grad_input_strides, TILE.int64_offsets)
    x = x_pointer, x_strides, channel_count, pixels

    later = tiles.zeros(x_pointer, TILE.channels, TILE.pixels)
    for first in range(start, stop, TILE.channels):
        channels = tiles.channels_at(first, channel_count, TILE)
        factor, inverse = _power(x, first, reach, numbers, TILE, WINDOW, X)
        direct = tiles.load(grad_pointer, grad_strides, channels, pixels, GRAD) * factor
        ratio = direct * tiles.load(x_pointer, x_strides, channels, pixels, X) * inverse
        tiles.store(ratios_pointer, strides, channels, pixels, ratio, GRAD_INPUT)
        later += tl.where((channels[1] & (channels[0] > reach[0]))[:, None], ratio, 0.0)
    to_first = tl.sum(later, 0)[None, :]
    tl.debug_barrier()

    for first in range(start, stop, TILE.channels):
        channels = tiles.channels_at(first, channel_count, TILE)
        ratios = ratios_pointer, strides, channel_count, pixels
        total = _sum_around(ratios, first, reach[1], reach[0], False, TILE, GRAD_INPUT)
        if WINDOW.keep_first:
            total = tl.where((channels[0] == 0)[:, None], total + to_first, total)
        factor = _power(x, first, reach, numbers, TILE, WINDOW, X)[0]
        direct = tiles.load(grad_pointer, grad_strides, channels, pixels, GRAD) * factor
        result = formulas.pull(direct, tiles.load(x_pointer, x_strides, channels, pixels, X), total, numbers)
        tiles.store(grad_input_pointer, strides, channels, pixels, result, GRAD_INPUT)
