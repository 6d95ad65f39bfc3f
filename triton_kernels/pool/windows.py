"""The pooling kernels in which a thread owns a result: small windows forward, and every backward pass."""

import triton
import triton.language as tl

from .. import tiles
from ..tiles import Value

# How an axis's windows lie, where it has no more outputs than inputs.
SINGLE = tl.constexpr(0)  # one window
DISJOINT = tl.constexpr(1)  # equal windows, side by side
OVERLAPPING = tl.constexpr(2)  # an input may be in two


@triton.jit
def window(index: Value, count: Value, length: Value) -> Value:
    """Return where window `index` of `count` starts and stops among `length` positions.

    With the roles of input and output swapped, it gives the outputs that an input feeds.
    """
    return index * length // count, ((index + 1) * length + count - 1) // count


@triton.jit
def _window_size(index: Value, count: Value, length: Value) -> Value:
    start, stop = window(index, count, length)
    return stop - start


@triton.jit
def gather_kernel(
    source: Value,
    result: Value,
    geometry: Value,
    sizes: Value,
    source_strides: Value,
    result_strides: Value,
    TILE: tl.constexpr,
    SOURCE: tl.constexpr,
    RESULT: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """A program writes some pixels in a range of channels, and reads their windows once.

    Forward, it divides each sum by its window's area. BACKWARD, it divides each term by the area that the
    term averaged.
    """
    height, width, source_height, source_width, tallest, widest = tiles.reveal(geometry, TILE.wide)
    source_strides = tiles.reveal(source_strides, TILE.wide)
    result_strides = tiles.reveal(result_strides, TILE.wide)
    pixels, start, stop, channel_count, plane = tiles.share_of(sizes, TILE)
    pixel, image, exists = pixels
    row = (pixel - image * plane) // width
    top, bottom = window(row, height, source_height)
    left, right = window(pixel - image * plane - row * width, width, source_width)
    corner = (image * source_height + top) * source_width + left

    for first in range(start, stop, TILE.channels):
        channels = tiles.channels_at(first, channel_count, TILE)
        total = tiles.zeros(source, TILE.channels, TILE.pixels)
        for i in range(tallest):
            for j in range(widest):
                terms = (
                    corner + (i * source_width + j),
                    image,
                    exists & (top + i < bottom) & (left + j < right),
                )
                term = tiles.load(source, source_strides, channels, terms, SOURCE)
                if BACKWARD:
                    area = _window_size(top + i, source_height, height) * _window_size(
                        left + j, source_width, width
                    )
                    term *= (1 / area.to(term.dtype))[None, :]
                total += term
        if not BACKWARD:
            total *= (1 / ((bottom - top) * (right - left)).to(total.dtype))[None, :]
        tiles.store(result, result_strides, channels, pixels, total, RESULT)


@triton.jit
def _feeds(index: Value, inputs: Value, outputs: Value, KIND: tl.constexpr) -> Value:
    """Return, for each output that an input may feed: its index, its window's size, and whether it does."""
    if KIND == SINGLE:
        taps = ((tl.zeros_like(index), inputs, True),)
    elif KIND == DISJOINT:
        taps = ((index // (inputs // outputs), inputs // outputs, True),)
    else:
        first = index * outputs // inputs
        second_start, second_stop = window(first + 1, outputs, inputs)
        taps = (
            (first, _window_size(first, outputs, inputs), True),
            (first + 1, second_stop - second_start, second_start <= index),
        )
    return taps


@triton.jit
def spread_kernel(
    grad_output: Value,
    grad_input: Value,
    geometry: Value,
    sizes: Value,
    grad_strides: Value,
    grad_input_strides: Value,
    TILE: tl.constexpr,
    GRAD: tl.constexpr,
    GRAD_INPUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The backward pass of shrinking. A program writes some pixels in a range of channels, once.

    An input feeds at most four outputs, so their places and weights stay in registers across channels.
    """
    height, width, pooled_height, pooled_width = tiles.reveal(geometry, TILE.wide)
    grad_strides = tiles.reveal(grad_strides, TILE.wide)
    grad_input_strides = tiles.reveal(grad_input_strides, TILE.wide)
    pixels, start, stop, channel_count, plane = tiles.share_of(sizes, TILE)
    pixel, image, exists = pixels
    row = (pixel - image * plane) // width
    rows = _feeds(row, height, pooled_height, ROWS)
    columns = _feeds(pixel - image * plane - row * width, width, pooled_width, COLUMNS)

    one = tiles.zeros(grad_output, 1, TILE.pixels) + 1
    taps = ()
    for i in tl.static_range(len(rows)):
        for j in tl.static_range(len(columns)):
            output = (image * pooled_height + rows[i][0]) * pooled_width + columns[j][0]
            weight = one / (rows[i][1] * columns[j][1])
            taps += (((output, image, exists & rows[i][2] & columns[j][2]), weight),)

    for first in range(start, stop, TILE.channels):
        channels = tiles.channels_at(first, channel_count, TILE)
        total = tiles.load(grad_output, grad_strides, channels, taps[0][0], GRAD) * taps[0][1]
        for tap in tl.static_range(1, len(taps)):
            total += tiles.load(grad_output, grad_strides, channels, taps[tap][0], GRAD) * taps[tap][1]
        tiles.store(grad_input, grad_input_strides, channels, pixels, total, GRAD_INPUT)
