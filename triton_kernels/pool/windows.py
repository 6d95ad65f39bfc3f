"""The pooling kernels in which a thread owns a result: small windows forward, and every backward pass."""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import tiles, unspecialized
from ..channel_loop import program_region
from ..division import divide
from ..positional import Value
from ..resampling import split_pixels
from ..tiles import Pixels

# How an axis's windows lie, where it has no more outputs than inputs.
SINGLE = tl.constexpr(0)  # one window
DISJOINT = tl.constexpr(1)  # equal windows, side by side
OVERLAPPING = tl.constexpr(2)  # an input may be in two


class Taps(NamedTuple):
    """The part of each window that `gather_kernel` loads at once."""

    rows: int
    columns: int
    whole: bool  # whether that is all of it


@triton.jit
def window(index: Value, count: Value, length: Value) -> Value:
    """Return where window `index` of `count` starts and stops among `length` positions.

    With the roles of input and output swapped, it gives the outputs that an input feeds.
    `count` and `length` are divisors.
    """
    start = index * length.size
    return divide(start, count)[0], divide(start + length.size + count.size - 1, count)[0]


@triton.jit
def window_size(index: Value, count: Value, length: Value) -> Value:
    start, stop = window(index, count, length)
    return stop - start


@triton.jit
def gather_kernel(
    source: Value,
    result: Value,
    BACKWARD: tl.constexpr,
    TAPS: tl.constexpr,
    longest: Value,
    geometry: Value,
    inner: Value,
    sizes: Value,
    divisors: Value,
    source_strides: Value,
    result_strides: Value,
    TILE: tl.constexpr,
    SOURCE: tl.constexpr,
    RESULT: tl.constexpr,
) -> None:
    """A program writes some pixels in a range of channels, and reads their windows once.

    Forward, it divides each sum by its window's area. BACKWARD, it divides each term by the area that the
    term averaged.
    """
    tallest, widest = unspecialized.decode_ints(longest, TILE.int64_offsets)
    height, width, source_height, source_width = unspecialized.decode_divisors(geometry, TILE.int64_offsets)
    source_strides = tiles.decode_strides(source_strides, TILE.int64_offsets)
    result_strides = tiles.decode_strides(result_strides, TILE.int64_offsets)
    pixels, start, stop, channel_count, within = program_region(sizes, divisors, TILE)
    _, image, exists = pixels
    within, lane, per_pixel = split_pixels(within, inner, TILE.int64_offsets)
    row, column = divide(within, width)
    top, bottom = window(row, height, source_height)
    left, right = window(column, width, source_width)
    corner = ((image * source_height.size + top) * source_width.size + left) * per_pixel + lane

    for first in range(start, stop, TILE.channels):
        channels = tiles.channels_at(first, channel_count, TILE)
        read = tiles.clamp_channels(channels, channel_count, SOURCE)
        total = tiles.zeros(source, TILE.channels, TILE.pixels)
        # A loop of one constant turn vanishes. Offsets and weights then stay in registers across channels.
        for first_i in range(0, 1 if TAPS.whole else tallest, TAPS.rows):
            for first_j in range(0, 1 if TAPS.whole else widest, TAPS.columns):
                terms = ()
                for tap in tl.static_range(TAPS.rows * TAPS.columns):
                    i, j = first_i + tap // TAPS.columns, first_j + tap % TAPS.columns
                    in_window = exists & (top + i < bottom) & (left + j < right)
                    places = Pixels(corner + (i * source_width.size + j) * per_pixel, image, in_window)
                    terms += (tiles.load(source, source_strides, read, places, SOURCE),)
                for tap in tl.static_range(TAPS.rows * TAPS.columns):
                    term = terms[tap]
                    if BACKWARD:
                        tall = window_size(top + first_i + tap // TAPS.columns, source_height, height)
                        wide = window_size(left + first_j + tap % TAPS.columns, source_width, width)
                        term *= (1 / (tall * wide).to(term.dtype))[None, :]
                    total += term
        if not BACKWARD:
            total *= (1 / ((bottom - top) * (right - left)).to(total.dtype))[None, :]
        tiles.store(result, result_strides, channels, pixels, total, RESULT)


@triton.jit
def _feeds(index: Value, inputs: Value, outputs: Value, KIND: tl.constexpr) -> Value:
    """Return the outputs that an input feeds, each with the number that its gradient is divided by."""
    if KIND == SINGLE:
        taps = ((tl.zeros_like(index), inputs.size),)
    else:
        first = divide(index * outputs.size, inputs)[0]
        if KIND == DISJOINT:
            taps = ((first, divide(inputs.size, outputs)[0]),)
        else:
            # An input in one window takes half of it twice, which spares the loop a mask for each tap.
            size = window_size(first, outputs, inputs)
            second_start, second_stop = window(first + 1, outputs, inputs)
            shared = second_start <= index
            taps = (
                (first, tl.where(shared, size, 2 * size)),
                (first + shared, tl.where(shared, second_stop - second_start, 2 * size)),
            )
    return taps


@triton.jit
def _zone(index: Value, inputs: Value, outputs: Value) -> Value:
    """Return `2 * o` for an input that feeds output `o` alone, and `2 * o + 1` if it feeds the next too."""
    first, stop = window(index, inputs, outputs)
    return first + stop - 1


@triton.jit
def _member(zone: Value, inputs: Value, outputs: Value) -> Value:
    """Return the first input of a zone, or any input if the zone is empty."""
    start = ((zone + 1) >> 1) * inputs.size + tl.where(zone & 1 == 0, outputs.size - 1, 0)
    return tl.minimum(divide(start, outputs)[0], inputs.size - 1)


@triton.jit
def _tabulate(places: Value, sizes: Value, ENTRIES: tl.constexpr) -> Value:
    """Return a place in each zone that these consecutive places touch, and which of those each one equals."""
    image, row, column, exists = places
    height, width, pooled_height, pooled_width = sizes
    band = image * (2 * pooled_height.size) + _zone(row, height, pooled_height)
    first_band = tl.min(band, 0)
    entry = (band - first_band) * (2 * pooled_width.size) + _zone(column, width, pooled_width)

    index = tl.arange(0, ENTRIES)
    bands = first_band + divide(index >> 1, pooled_width)[0]
    images = divide(bands >> 1, pooled_height)[0]
    rows = _member(bands - images * (2 * pooled_height.size), height, pooled_height)
    columns = _member(index - (bands - first_band) * (2 * pooled_width.size), width, pooled_width)
    return (images, rows, columns, index <= tl.max(tl.where(exists, entry, 0), 0)), entry.to(tl.int32)


@triton.jit
def spread_kernel(
    grad_output: Value,
    grad_input: Value,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ENTRIES: tl.constexpr,
    geometry: Value,
    inner: Value,
    sizes: Value,
    divisors: Value,
    grad_strides: Value,
    grad_input_strides: Value,
    TILE: tl.constexpr,
    GRAD: tl.constexpr,
    GRAD_INPUT: tl.constexpr,
) -> None:
    """The backward pass of shrinking. A program writes some pixels in a range of channels, once.

    An input feeds at most four outputs, so their places and weights stay in registers across channels.
    With ENTRIES, windows are so large that few pixels differ. It computes a table of those, and looks up all.
    """
    axes = unspecialized.decode_divisors(geometry, TILE.int64_offsets)
    height, width, pooled_height, pooled_width = axes
    grad_strides = tiles.decode_strides(grad_strides, TILE.int64_offsets)
    grad_input_strides = tiles.decode_strides(grad_input_strides, TILE.int64_offsets)
    pixels, start, stop, channel_count, within = program_region(sizes, divisors, TILE)
    _, image, exists = pixels
    within, lane, per_pixel = split_pixels(within, inner, TILE.int64_offsets)
    row, column = divide(within, width)
    if ENTRIES > 0:
        places, entry = _tabulate((image, row, column, exists), axes, ENTRIES)
        image, row, column, exists = places
        entry = (tl.arange(0, TILE.channels)[:, None] * ENTRIES + entry[None, :]).reshape(
            TILE.channels * TILE.pixels
        )
    rows = _feeds(row, height, pooled_height, ROWS)
    columns = _feeds(column, width, pooled_width, COLUMNS)

    one = tiles.zeros(grad_output, 1, row.shape[0]) + 1
    taps = ()
    for i in tl.static_range(len(rows)):
        for j in tl.static_range(len(columns)):
            output = (image * pooled_height.size + rows[i][0]) * pooled_width.size + columns[j][0]
            weight = one / (one * rows[i][1] * columns[j][1])
            taps += ((Pixels(output * per_pixel + lane, image, exists), weight),)

    for first in range(start, stop, TILE.channels):
        channels = tiles.channels_at(first, channel_count, TILE)
        read = tiles.clamp_channels(channels, channel_count, GRAD)
        total = tiles.load(grad_output, grad_strides, read, Pixels(*taps[0][0]), GRAD) * taps[0][1]
        for tap in tl.static_range(1, len(taps)):
            total += tiles.load(grad_output, grad_strides, read, Pixels(*taps[tap][0]), GRAD) * taps[tap][1]
        if ENTRIES > 0:
            table = total.to(grad_input.dtype.element_ty).reshape(TILE.channels * ENTRIES)
            total = tl.gather(table, entry, 0).reshape(TILE.channels, TILE.pixels)
        tiles.store(grad_input, grad_input_strides, channels, pixels, total, GRAD_INPUT)
