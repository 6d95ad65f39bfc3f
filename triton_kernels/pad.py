"""Replication padding."""

import math

import triton
import triton.language as tl

from .._plan_tools import cdiv, power_of_two
from .._schedule import Buffer, Schedule
from . import device, tiles
from .device import MAX_PROGRAMS, Device, Launch
from .planning import (
    CHANNELS,
    PIXELS,
    VECTOR,
    Image,
    Shape,
    best_block,
    channel_block,
    divisors,
    is_wide,
    make_tile,
    opaque,
    registers,
    tile_elements,
)
from .resampling import plan_resampling
from .tiles import Value

# Columns of the side strips that backward sums at once. Most paddings need a single step.
_STRIP = tl.constexpr(8)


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
    height, width, padded_height, top, left = tiles.reveal(geometry, TILE.wide)
    (padded_width,) = tiles.reveal_divisors(row_divisor, TILE.wide)
    x_strides, y_strides = tiles.reveal(x_strides, TILE.wide), tiles.reveal(y_strides, TILE.wide)
    pixels, start, stop, channel_count, within = tiles.share_of(sizes, divisors, TILE)
    _, image, exists = pixels

    V: tl.constexpr = X.vector if X.unit == tiles.PIXELS else 1  # above 1 only where rows are copied whole
    if V > 1:
        # From the pixel's own index, since Triton sees runs only in quotients of a whole range.
        all_rows, column = tiles.divide_runs(pixels[0], padded_width, V)
        row = all_rows - image * padded_height
    else:
        within, lane, per_pixel = tiles.split_pixels(within, inner, TILE.wide)
        row, column = tiles.divide(within, padded_width)
    row = image * height + tl.minimum(tl.maximum(row - top, 0), height - 1)
    if V > 1:
        source = row * (width // V * V) + column
    else:
        source = (row * width + tl.minimum(tl.maximum(column - left, 0), width - 1)) * per_pixel + lane

    for first in range(start, stop, TILE.channels):
        channels = tiles.channels_at(first, channel_count, TILE)
        tile = tiles.load_raw(x, x_strides, channels, (source, image, exists), X)
        tiles.store(y, y_strides, channels, pixels, tile, Y)


@triton.jit
def backward_kernel(
    grad_output: Value,
    grad_input: Value,
    sizes: Value,
    divisors: Value,
    grad_strides: Value,
    grad_input_strides: Value,
    TILE: tl.constexpr,
    GRAD: tl.constexpr,
    GRAD_INPUT: tl.constexpr,
    SIDES: tl.constexpr,
) -> None:
    """A program writes part of one input row in some channels, and reads each copy of those pixels once.

    Only the first and last rows loop over several output rows, and only tiles that hold the first or last
    column sum the strips beside the image.
    """
    first_program, channel_count, height, width, padded_height, padded_width, top, left = tiles.reveal(
        sizes, TILE.wide
    )
    column_blocks, rows, channel_blocks = tiles.reveal_divisors(divisors, TILE.wide)
    grad_strides = tiles.reveal(grad_strides, TILE.wide)
    width = width // TILE.pixel_vector * TILE.pixel_vector
    if not SIDES:
        padded_width = width
    rest, column_block = tiles.divide(first_program + tl.program_id(0), column_blocks)
    rest, row = tiles.divide(rest, rows)
    image, block = tiles.divide(rest, channel_blocks)
    channels = tiles.channels_at(block * TILE.channels, channel_count, TILE)
    first_column = column_block * TILE.pixels
    column = first_column + tl.arange(0, TILE.pixels)
    images = image + tl.zeros_like(column)

    first_copy = tl.where(row == 0, 0, tl.maximum(row + top, 0))
    last_copy = tl.where(row == height - 1, padded_height, tl.minimum(row + top + 1, padded_height))
    source, copied = column, column < width
    if SIDES:
        source = column + left
        copied &= (source >= 0) & (source < padded_width)
    total = tiles.zeros(grad_output, TILE.channels, TILE.pixels)
    for copy in range(first_copy, last_copy):
        origin = (image * padded_height + copy) * padded_width
        total += tiles.load(grad_output, grad_strides, channels, (origin + source, images, copied), GRAD)

    if SIDES:
        on_left = tl.where(first_column == 0, tl.minimum(tl.maximum(left, 0), padded_width), 0)
        right_start = tl.minimum(tl.maximum(width + left, 0), padded_width)
        on_both = on_left + tl.where(width - first_column <= TILE.pixels, padded_width - right_start, 0)
        if on_both > 0:
            left_total = tiles.zeros(grad_output, TILE.channels, _STRIP)
            right_total = left_total
            for copy in range(first_copy, last_copy):
                origin = (image * padded_height + copy) * padded_width
                for first in range(0, on_both, _STRIP):
                    index = first + tl.arange(0, _STRIP)
                    is_left = index < on_left
                    beside = origin + tl.where(is_left, index, index - on_left + right_start)
                    pixels = beside, image + tl.zeros_like(beside), index < on_both
                    strip = tiles.load(grad_output, grad_strides, channels, pixels, GRAD)
                    left_total += tl.where(is_left[None, :], strip, 0.0)
                    right_total += tl.where(is_left[None, :], 0.0, strip)
            total = tl.where((column == 0)[None, :], total + tl.sum(left_total, 1)[:, None], total)
            total = tl.where((column == width - 1)[None, :], total + tl.sum(right_total, 1)[:, None], total)

    targets = (image * height + row) * width + column, images, column < width
    tiles.store(grad_input, tiles.reveal(grad_input_strides, TILE.wide), channels, targets, total, GRAD_INPUT)


def _plan_forward(
    shape: Shape,
    strides: Shape,
    padded: Shape,
    padded_strides: Shape,
    top: int,
    left: int,
    itemsize: int,
    gpu: Device,
) -> Launch:
    x, y = Image.of(shape, strides), Image.of(padded, padded_strides)
    (height, width), (padded_height, padded_width) = shape[2:], padded[2:]
    if shape == padded and top == left == 0:  # a copy, of one long row per plane
        if x == y:  # or of all the memory, as up to four aligned rows
            numel = x.channels * x.pixels
            rows = math.gcd(numel // math.gcd(numel, VECTOR), 4)
            x = y = Image(1, rows, numel // rows, numel // rows, numel // rows, 1)
        height, width = padded_height, padded_width = 1, x.plane
    run = width if left == 0 and width == padded_width else 1
    geometry = opaque(height, width, padded_height, top, left), divisors(padded_width)
    reach = max(abs(top), abs(left)) + y.plane
    return plan_resampling(forward_kernel, geometry, x, y, run, reach, itemsize, gpu)


def _plan_backward(
    padded: Shape, padded_strides: Shape, shape: Shape, strides: Shape, top: int, left: int, itemsize: int
) -> list[Launch]:
    """There is one launch, unless the rows outnumber the programs that one can have."""
    grad, grad_input = Image.of(padded, padded_strides), Image.of(shape, strides)
    if grad.can_merge_planes() and grad_input.can_merge_planes():
        grad, grad_input = grad.merge_planes(), grad_input.merge_planes()
    height, width = shape[2:]
    sides = left != 0 or width != padded[3]

    read, write = grad.access, grad_input.access
    if read.unit == PIXELS:
        read = read._replace(vector=1 if sides else math.gcd(read.vector, width))
    if write.unit == PIXELS:
        write = write._replace(vector=math.gcd(write.vector, width))
    elements = tile_elements(itemsize)
    widest = elements // channel_block(grad.channels) if CHANNELS in (read.unit, write.unit) else 512
    columns = best_block(width, [block for block in (512, 256, 128, 64, 32) if block <= widest], enough=0.75)
    columns = min(columns, max(power_of_two(width), 8))
    # 128 channels bound the registers that the side strips take.
    block = min(elements // columns, power_of_two(grad.channels), 128)
    wide = is_wide(grad.reach, grad_input.reach, max(abs(top), abs(left)) + grad_input.plane)
    tile = make_tile(block, columns, (read, write), wide)

    counts = cdiv(width, columns), height, cdiv(grad.channels, block)
    warps = min(max(block * max(columns, 4 * _STRIP.value) // 1024, 1), 4) * (2 if itemsize == 8 else 1)
    plain = read.unit == write.unit == PIXELS and write.vector == VECTOR
    programs, limit = grad.images * math.prod(counts), registers(itemsize, wide, plain)
    sizes = grad.channels, height, width, *padded[2:], top, left
    rest = divisors(*counts), grad.strides, grad_input.strides, tile, read, write, sides
    return [
        Launch(
            backward_kernel, min(programs - first, MAX_PROGRAMS), warps, (opaque(first, *sizes), *rest), limit
        )
        for first in range(0, programs, MAX_PROGRAMS)
    ]


def pad_forward(schedule: Schedule, x: Buffer, y: Buffer, top: int, left: int) -> None:
    gpu = device.describe(schedule.device)
    schedule.launch(_plan_forward(x.shape, x.strides, y.shape, y.strides, top, left, x.itemsize, gpu), x, y)


def pad_backward(schedule: Schedule, grad_output: Buffer, grad_input: Buffer, top: int, left: int) -> None:
    padded, shape = grad_output.shape, grad_input.shape
    if padded == shape and top == left == 0:
        pad_forward(schedule, grad_output, grad_input, 0, 0)
        return
    layouts = padded, grad_output.strides, shape, grad_input.strides
    for plan in _plan_backward(*layouts, top, left, grad_input.itemsize):
        schedule.launch(plan, grad_output, grad_input)
