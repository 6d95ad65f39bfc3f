"""The pooling kernels in which a whole program reduces large windows.

Where there are too few windows to fill the GPU, each is split. `y` is then a tensor of partial results,
with the splits of each pixel side by side, and `finish_kernel` adds them.
"""

import triton
import triton.language as tl

from .. import tiles, unspecialized
from ..division import divide
from ..positional import Value
from ..tiles import Pixels
from .windows import window, window_size


@triton.jit
def planes_kernel(x: Value, y: Value, sizes: Value, divisors: Value, TILE: tl.constexpr) -> None:
    """Global pooling of dense NCHW. A program reads several planes, or a part of each, once.

    Each plane's range is widened to 16-byte bounds, and its neighbours' elements are dropped afterwards.
    """
    plane_count, plane, length, steps = unspecialized.decode_ints(sizes, TILE.int64_offsets)
    (splits,) = unspecialized.decode_divisors(divisors, TILE.int64_offsets)
    block, split = divide(tl.program_id(0), splits)
    first_plane = block * TILE.channels
    index, exists = tiles.channels_at(first_plane, plane_count, TILE)
    begin = (index * plane)[:, None]
    end = tl.where(exists, (index + 1) * plane, 0)[:, None]
    # The tensor's last few elements may not fill a vector, and are read apart.
    whole = plane_count * plane // 8 * 8
    readable = tl.minimum((end + 7 >> 3) * 8, whole)

    total = tiles.zeros(x, TILE.channels, TILE.pixels // 8)
    start = split * steps * TILE.pixels
    for first in range(start, tl.minimum(start + steps * TILE.pixels, length), TILE.pixels):
        where = (begin >> 3) * 8 + (first + tl.arange(0, TILE.pixels))[None, :]
        tile = tiles.to_accumulator(tl.load(x + where, where < readable, other=0.0))
        if TILE.pixel_vector == 1:  # One unsigned comparison tests both ends.
            tile = tl.where(
                (where - begin).to(tl.uint64 if TILE.int64_offsets else tl.uint32) < plane, tile, 0.0
            )
        total += tl.sum(tile.reshape(TILE.channels, TILE.pixels // 8, 8), 2)
    result = tl.sum(total, 1)
    if (split == 0) & (tl.minimum(first_plane + TILE.channels, plane_count) * plane > whole):
        rest = whole + tl.arange(0, 8)[None, :]
        in_plane = (rest >= begin) & (rest < end)
        result += tl.sum(tiles.to_accumulator(tl.load(x + rest + 0 * begin, in_plane, other=0.0)), 1)
    tl.store(y + index * splits.size + split, (result / plane).to(y.dtype.element_ty), exists)


@triton.jit
def band_kernel(
    x: Value,
    y: Value,
    sizes: Value,
    divisors: Value,
    x_strides: Value,
    y_strides: Value,
    TILE: tl.constexpr,
    X: tl.constexpr,
    Y: tl.constexpr,
    EVEN: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """A program owns a few adjacent windows in some channels, and reads them once.

    It adds the rows together, and then the columns of each window. Several windows share a program only
    if one tile is wide enough for them all. EVEN is their width, if they tile it exactly, and else 0.
    BACKWARD, for an output larger than the input, weighs the terms as `gather_kernel` does.
    """
    channel_count, group, share = unspecialized.decode_ints(sizes, TILE.int64_offsets)
    counts = unspecialized.decode_divisors(divisors, TILE.int64_offsets)
    height, width, pooled_height, pooled_width, channel_blocks, splits, groups, chunks = counts
    x_strides, y_strides = (
        tiles.decode_strides(x_strides, TILE.int64_offsets),
        tiles.decode_strides(y_strides, TILE.int64_offsets),
    )
    rest, block = divide(tl.program_id(0), channel_blocks)
    rest, split = divide(rest, splits)
    rest, group_index = divide(rest, groups)
    image, output_row = divide(rest, pooled_height)
    channels = tiles.channels_at(block * TILE.channels, channel_count, TILE)
    first_output = group_index * group
    last_output = tl.minimum(first_output + group, pooled_width.size)

    V: tl.constexpr = TILE.pixel_vector
    top, bottom = window(output_row, pooled_height, height)
    left = window(first_output, pooled_width, width)[0]
    right = window(last_output - 1, pooled_width, width)[1]
    columns = left // V * V + tl.arange(0, TILE.pixels)
    images = image + tl.zeros_like(columns)

    total = tiles.zeros(x, TILE.channels, TILE.pixels)
    for step in range(split * share, tl.minimum((split + 1) * share, (bottom - top) * chunks.size)):
        row, chunk = divide(step, chunks)
        column = columns + chunk * TILE.pixels
        origin = (image * height.size + top + row) * (width.size // V * V)
        tile = tiles.load(
            x, x_strides, channels, Pixels(origin + column, images, column < (right + V - 1) // V * V), X
        )
        if V > 1 and EVEN == 0:
            tile = tl.where(((column >= left) & (column < right))[None, :], tile, 0.0)
        if BACKWARD:
            area = window_size(top + row, height, pooled_height) * window_size(column, width, pooled_width)
            tile *= (1 / area.to(tile.dtype))[None, :]
        total += tile

    origin = (image * pooled_height.size + output_row) * pooled_width.size
    if EVEN > 0:
        output = first_output + tl.arange(0, TILE.pixels // EVEN)
        sums = tl.sum(total.reshape(TILE.channels, TILE.pixels // EVEN, EVEN), 2)
        pixels = Pixels(origin + output, image + tl.zeros_like(output), output < pooled_width.size)
        tiles.store(y, y_strides, channels, pixels, sums * (1 / ((bottom - top) * EVEN).to(sums.dtype)), Y)
    else:
        for output in range(first_output, last_output):
            start, stop = window(output, pooled_width, width)
            if X.contiguous_axis == tiles.CHANNELS:  # one window to a program
                sums = tl.sum(total, 1)
            else:
                inside = ((columns >= start) & (columns < stop)) | (group == 1)
                sums = tl.sum(tl.where(inside[None, :], total, 0.0), 1)
            pixel = (origin + output) * splits.size + split + tl.arange(0, 1)
            pixels = Pixels(pixel, image + tl.zeros_like(pixel), pixel >= 0)
            if not BACKWARD:
                sums *= 1 / ((bottom - top) * (stop - start)).to(sums.dtype)
            tiles.store(y, y_strides, channels, pixels, sums[:, None], Y)


@triton.jit
def finish_kernel(partials: Value, y: Value, sizes: Value, TILE: tl.constexpr) -> None:
    """A program adds the partial results of some outputs, in `partials[outputs / inner, splits, inner]`."""
    count, splits, inner = unspecialized.decode_ints(sizes, TILE.int64_offsets)
    output, exists = tiles.channels_at(tl.program_id(0).to(count.dtype) * TILE.channels, count, TILE)
    origin = output // inner * splits * inner + output % inner
    total = tiles.zeros(partials, TILE.pixels, TILE.channels)
    for first in range(0, splits, TILE.pixels):
        split = first + tl.arange(0, TILE.pixels)
        mask = (split < splits)[:, None] & exists[None, :]
        total += tl.load(partials + (split * inner)[:, None] + origin[None, :], mask, other=0.0)
    tl.store(y + output, tl.sum(total, 0).to(y.dtype.element_ty), exists)
