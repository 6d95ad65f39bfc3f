"""Replication padding."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from .._gpu import Gpu
from .._plan_tools import cdiv, next_power_of_two
from .._schedule import Buffer, Schedule, Shape
from . import tiles, unspecialized
from .channel_loop import GridSizes, program_region
from .division import divide, divide_vectors
from .matrix import VECTOR, PixelMatrix
from .planning import Launch, TileSpec
from .positional import Value, divisors, opaque
from .resampling import plan_resampling, split_pixels
from .tiles import Pixels

_MOST_COPIES = 32  # of a border pixel along its row, that backward loads at once


class Sides(NamedTuple):
    """The shape of the table in which backward sums the copies of a tile's first and last columns."""

    rows: int  # at least as many as a tile touches; 0 if the sides are neither padded nor cropped
    copies: int  # of each pixel along its row, that are loaded at once


@triton.jit
def forward_kernel(
    x: Value,
    y: Value,
    geometry: Value,
    row_divisor: Value,
    inner: Value,
    sizes: Value,
    divisors: Value,
    x_strides: Value,
    y_strides: Value,
    TILE: tl.constexpr,
    X: tl.constexpr,
    Y: tl.constexpr,
) -> None:
    """A program writes some output pixels in a range of channels, and reads the source of each once."""
    height, width, padded_height, top, left = unspecialized.decode_ints(geometry, TILE.int64_offsets)
    (padded_width,) = unspecialized.decode_divisors(row_divisor, TILE.int64_offsets)
    x_strides, y_strides = (
        tiles.decode_strides(x_strides, TILE.int64_offsets),
        tiles.decode_strides(y_strides, TILE.int64_offsets),
    )
    pixels, start, stop, channel_count, within = program_region(sizes, divisors, TILE)
    _, image, exists = pixels

    V: tl.constexpr = (
        X.vector if X.contiguous_axis == tiles.PIXELS else 1
    )  # above 1 only where rows are copied whole
    if V > 1:
        # From the pixel's own index, since Triton sees runs only in quotients of a whole range.
        all_rows, column = divide_vectors(pixels[0], padded_width, V)
        row = all_rows - image * padded_height
    else:
        within, lane, per_pixel = split_pixels(within, inner, TILE.int64_offsets)
        row, column = divide(within, padded_width)
    row = image * height + tl.minimum(tl.maximum(row - top, 0), height - 1)
    if V > 1:
        source = row * (width // V * V) + column
    else:
        source = (row * width + tl.minimum(tl.maximum(column - left, 0), width - 1)) * per_pixel + lane

    for first in range(start, stop, TILE.channels):
        channels = tiles.channels_at(first, channel_count, TILE)
        tile = tiles.load_raw(x, x_strides, channels, Pixels(source, image, exists), X)
        tiles.store(y, y_strides, channels, pixels, tile, Y)


@triton.jit
def _copies(index: Value, size: Value, before: Value, padded_size: Value) -> Value:
    """Return the first of the padded positions that are copies of this one, and how many there are."""
    first = tl.where(index == 0, 0, tl.minimum(tl.maximum(index + before, 0), padded_size))
    stop = tl.where(index == size - 1, padded_size, tl.minimum(index + before + 1, padded_size))
    return first, stop - first


@triton.jit
def backward_kernel(
    grad_output: Value,
    grad_input: Value,
    SIDES: tl.constexpr,
    geometry: Value,
    size_divisors: Value,
    inner: Value,
    sizes: Value,
    divisors: Value,
    grad_strides: Value,
    grad_input_strides: Value,
    TILE: tl.constexpr,
    GRAD: tl.constexpr,
    GRAD_INPUT: tl.constexpr,
) -> None:
    """A program writes some input pixels in a range of channels, and reads each copy of them once.

    A pixel inside a row has one copy in each padded row, and only a tile that holds a first or last row has
    more than one of those. The pixels at the ends of rows are summed apart, in a small table, so that the
    others do not pay for their loops.
    """
    padded_height, padded_width, top, left, tallest, turns_per_row = unspecialized.decode_ints(
        geometry, TILE.int64_offsets
    )
    height, width = unspecialized.decode_divisors(size_divisors, TILE.int64_offsets)
    grad_strides = tiles.decode_strides(grad_strides, TILE.int64_offsets)
    grad_input_strides = tiles.decode_strides(grad_input_strides, TILE.int64_offsets)
    pixels, start, stop, channel_count, _ = program_region(sizes, divisors, TILE)
    pixel, image, exists = pixels

    V: tl.constexpr = GRAD.vector if GRAD.contiguous_axis == tiles.PIXELS else 1  # above 1 only without sides
    all_rows, column = divide_vectors(pixel, width, V)  # Rows are counted through all images.
    first_copy, copies = _copies(all_rows - image * height.size, height.size, top, padded_height)
    if SIDES.rows > 0:
        at_end = (column == 0) | (column == width.size - 1)
        column += left
        exists &= ~at_end & (column >= 0) & (column < padded_width)
    padded_width = padded_width // V * V
    source = (image * padded_height + first_copy) * padded_width + column

    grid = GridSizes(*unspecialized.decode_ints(sizes, TILE.int64_offsets))
    pixel_count = grid.pixel_count
    first_pixel = (
        divide(tl.program_id(0), unspecialized.decode_divisors(divisors, TILE.int64_offsets)[0])[1]
        * TILE.pixels
    )
    first_row = divide(first_pixel, width)[0]
    last_pixel = first_pixel + tl.minimum(TILE.pixels, pixel_count - first_pixel) - 1
    last_row = divide(last_pixel, width)[0]
    row_in_plane = divide(first_row, height)[1]
    has_border = (row_in_plane == 0) | (row_in_plane + last_row - first_row >= height.size - 1)

    if SIDES.rows > 0:
        # The table is [rows, left or right, copies along the row].
        ENTRIES: tl.constexpr = 2 * SIDES.rows
        index = tl.arange(0, SIDES.copies * ENTRIES)
        end_rows, along = first_row + index // SIDES.copies // 2, index % SIDES.copies
        end_image, end_row = divide(end_rows, height)
        end_first_copy, end_copies = _copies(end_row, height.size, top, padded_height)
        end_column = tl.where(index // SIDES.copies % 2 == 0, 0, width.size - 1)
        first_along, length = _copies(end_column, width.size, left, padded_width)
        end_source = (end_image * padded_height + end_first_copy) * padded_width + first_along + along
        end_pixel = end_rows * width.size + end_column
        left_over = tl.where((end_pixel >= first_pixel) & (end_pixel <= last_pixel), length - along, 0)
        entry = tl.where(at_end & pixels[2], 2 * (all_rows - first_row) + (column != left), 0).to(tl.int32)
        entry = (tl.arange(0, TILE.channels)[:, None] * ENTRIES + entry[None, :]).reshape(
            TILE.channels * TILE.pixels
        )

    for first in range(start, stop, TILE.channels):
        channels = tiles.channels_at(first, channel_count, TILE)
        read = tiles.clamp_channels(channels, channel_count, GRAD)
        total = tiles.zeros(grad_output, TILE.channels, TILE.pixels)
        if SIDES.rows > 0:
            ends = tiles.zeros(grad_output, TILE.channels, SIDES.copies * ENTRIES)
        for copy in range(tl.where(has_border, tallest, 1)):
            down = copy * padded_width
            inside = tiles.load(
                grad_output, grad_strides, read, Pixels(source + down, image, exists & (copy < copies)), GRAD
            )
            if SIDES.rows > 0:
                for done in range(0, turns_per_row * SIDES.copies, SIDES.copies):
                    places = Pixels(
                        end_source + down + done, end_image, (copy < end_copies) & (done < left_over)
                    )
                    ends += tiles.load(grad_output, grad_strides, read, places, GRAD)
            total += inside
        if SIDES.rows > 0:
            table = tl.sum(ends.reshape(TILE.channels * ENTRIES, SIDES.copies), 1)
            total = tl.where(at_end[None, :], tl.gather(table, entry, 0).reshape(total.shape), total)
        tiles.store(grad_input, grad_input_strides, channels, pixels, total, GRAD_INPUT)


def _plan_forward(
    shape: Shape,
    strides: Shape,
    padded: Shape,
    padded_strides: Shape,
    top: int,
    left: int,
    itemsize: int,
    gpu: Gpu,
) -> Launch:
    x, y = PixelMatrix.of(shape, strides), PixelMatrix.of(padded, padded_strides)
    (height, width), (padded_height, padded_width) = shape[2:], padded[2:]
    if shape == padded and top == left == 0:  # a copy, of one long row per plane
        if x == y:  # or of all the memory, as up to four aligned rows
            numel = x.channels * x.pixel_count
            rows = math.gcd(numel // math.gcd(numel, VECTOR), 4)
            x = y = PixelMatrix(1, rows, numel // rows, numel // rows, numel // rows, 1)
        height, width = padded_height, padded_width = 1, x.plane_size
    run = width if left == 0 and width == padded_width else 1
    geometry = opaque(height, width, padded_height, top, left), divisors(padded_width)
    reach = max(abs(top), abs(left)) + y.plane_size
    return plan_resampling(forward_kernel, lambda tile: geometry, x, y, run, reach, itemsize, gpu)


def _most_copies(size: int, before: int, padded_size: int) -> int:
    """Return how many copies the first or the last position along an axis has at most."""
    return padded_size if size == 1 else min(max(before, padded_size - size - before, 0) + 1, padded_size)


def _plan_backward(grad_output: Buffer, grad_input: Buffer, top: int, left: int, gpu: Gpu) -> Launch:
    (height, width), (padded_height, padded_width) = grad_input.shape[2:], grad_output.shape[2:]
    has_sides = left != 0 or width != padded_width
    longest = _most_copies(width, left, padded_width)

    def geometry(tile: TileSpec) -> tuple[object, ...]:
        sides = Sides(rows=0, copies=0)
        if has_sides:
            rows = next_power_of_two(cdiv(tile.pixels - 1, width) + 1)
            sides = Sides(
                rows, min(next_power_of_two(longest), _MOST_COPIES, max(tile.pixels // (2 * rows), 1))
            )
        tallest, turns_per_row = _most_copies(height, top, padded_height), cdiv(longest, sides.copies or 1)
        return (
            sides,
            opaque(padded_height, padded_width, top, left, tallest, turns_per_row),
            divisors(height, width),
        )

    source, result = (
        PixelMatrix.of(grad_output.shape, grad_output.strides),
        PixelMatrix.of(grad_input.shape, grad_input.strides),
    )
    reach = max(abs(top), abs(left)) + source.plane_size
    run = 1 if has_sides else width
    return plan_resampling(
        backward_kernel,
        geometry,
        source,
        result,
        run,
        reach,
        grad_input.itemsize,
        gpu,
        tile_divisor=2,
        takes_inner=False,
    )


def pad_forward(schedule: Schedule, x: Buffer, y: Buffer, top: int, left: int) -> None:
    gpu = schedule.gpu
    schedule.launch(_plan_forward(x.shape, x.strides, y.shape, y.strides, top, left, x.itemsize, gpu), x, y)


def pad_backward(schedule: Schedule, grad_output: Buffer, grad_input: Buffer, top: int, left: int) -> None:
    padded, shape = grad_output.shape, grad_input.shape
    if padded == shape and top == left == 0:
        pad_forward(schedule, grad_output, grad_input, 0, 0)
        return
    plan = _plan_backward(grad_output, grad_input, top, left, schedule.gpu)
    schedule.launch(plan, grad_output, grad_input)
