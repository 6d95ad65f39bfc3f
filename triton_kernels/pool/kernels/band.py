"""The kernel in which a whole program sums large windows.

A *band* is the source rows that make one row of the result. Its windows lie side by side, and all have the
same rows. So a program first adds those rows together, a tile at a time, and then the columns of each window.
For 10 columns to 3, in one channel of a tile:

    column          0  1  2  3  4  5  6  7  8  9
    iteration 0     x  x  x  x  x  x  x  x  x  x      the band's first row
    iteration 1     x  x  x  x  x  x  x  x  x  x      its second row, and so on
    column sums     s  s  s  s  s  s  s  s  s  s
    result 0        +--------+
    result 1                 +--------+
    result 2                          +--------+

In NCHW a program takes as many adjacent windows as fit in one tile, and in channels_last it takes one. If a
single window has more columns than the tile, each row takes several iterations, which add into the same sums.

Where it can, the plan views all the planes of an NCHW batch as the channels of one image. For
`[32, 256, 65, 65]`, `image` is then always 0, and "channel" runs over 8,192 planes.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import tiles, unspecialized
from ...annotations import Int, Pointer
from ...division import Divisor, divide
from ...matrix import Strides
from ...tiles import Channels, Pixels
from ..windows import AxisDivisors, window, window_length


class BandSizes(NamedTuple):
    channel_count: Int
    windows_per_program: Int
    split_iterations: Int  # the most that one program's loop takes


class BandDivisors(NamedTuple):
    channel_tiles: Divisor
    splits: Divisor
    programs_per_band: Divisor  # for one tile of channels and one split
    tiles_per_row: Divisor  # the iterations that a program spends on each source row


class _BandWork(NamedTuple):
    """What one program owns."""

    image: Int
    result_row: Int
    first_window: Int  # Windows are numbered by their column in the result.
    stop_window: Int
    channels: Channels
    split: Int


@triton.jit
def _program_work(
    sizes: BandSizes, axes: AxisDivisors, divisors: BandDivisors, TILE: tl.constexpr
) -> _BandWork:
    """The program's number is an index into `[images, bands, programs_per_band, splits, channel_tiles]`."""
    rest, channel_tile = divide(tl.program_id(0), divisors.channel_tiles)
    rest, split = divide(rest, divisors.splits)
    rest, program_in_band = divide(rest, divisors.programs_per_band)
    image, result_row = divide(rest, axes.result_height)
    channels = tiles.channels_at(channel_tile * TILE.channels, sizes.channel_count, TILE)
    first_window = program_in_band * sizes.windows_per_program
    return _BandWork(
        image=image,
        result_row=result_row,
        first_window=first_window,
        stop_window=tl.minimum(first_window + sizes.windows_per_program, axes.result_width.size),
        channels=channels,
        split=split,
    )


@triton.jit
def band_kernel(
    source: Pointer,
    result: Pointer,
    sizes: BandSizes,
    axes: AxisDivisors,
    divisors: BandDivisors,
    source_strides: Strides,
    result_strides: Strides,
    TILE: tl.constexpr,
    SOURCE: tl.constexpr,
    RESULT: tl.constexpr,
    FIXED_WIDTH: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """A program owns a few adjacent windows in one tile of channels, and reads them once.

    With several splits it owns only some of their rows, and `result` holds the partials: see `finish.py`.

    `FIXED_WIDTH` is 0, or else the columns of every window, which then divide the row exactly. It comes only
    in forward passes without splits. `BACKWARD` divides each term and not each sum, as `windows.py` explains.
    """
    sizes = BandSizes(*unspecialized.decode_ints(sizes, TILE.int64_offsets))
    axes = AxisDivisors(*unspecialized.decode_divisors(axes, TILE.int64_offsets))
    divisors = BandDivisors(*unspecialized.decode_divisors(divisors, TILE.int64_offsets))
    source_strides = tiles.decode_strides(source_strides, TILE.int64_offsets)
    result_strides = tiles.decode_strides(result_strides, TILE.int64_offsets)
    work = _program_work(sizes, axes, divisors, TILE)

    # The rectangle of the source under this program's windows. Loads round its columns outward to vectors.
    V: tl.constexpr = TILE.pixel_vector
    top, bottom = window(work.result_row, count=axes.result_height, length=axes.source_height)
    left = window(work.first_window, count=axes.result_width, length=axes.source_width).start
    right = window(work.stop_window - 1, count=axes.result_width, length=axes.source_width).stop
    tile_columns = left // V * V + tl.arange(0, TILE.pixels)  # This really rounds down.
    images = work.image + tl.zeros_like(tile_columns)

    # Add the rows together.
    column_sums = tiles.zeros(source, TILE.channels, TILE.pixels)
    start = work.split * sizes.split_iterations
    stop = tl.minimum((work.split + 1) * sizes.split_iterations, (bottom - top) * divisors.tiles_per_row.size)
    for iteration in range(start, stop):
        row_in_band, tile_in_row = divide(iteration, divisors.tiles_per_row)
        column = tile_columns + tile_in_row * TILE.pixels
        batch_row = work.image * axes.source_height.size + top + row_in_band
        row_start = batch_row * (axes.source_width.size // V * V)
        loaded = Pixels(row_start + column, images, column < (right + V - 1) // V * V)  # This rounds up.
        tile = tiles.load(source, source_strides, work.channels, loaded, SOURCE)
        if V > 1 and FIXED_WIDTH == 0:
            # Drop the columns that the rounding added. Masking them in the load would make it scalar.
            tile = tl.where(((column >= left) & (column < right))[None, :], tile, 0.0)
        if BACKWARD:
            height = window_length(top + row_in_band, count=axes.source_height, length=axes.result_height)
            width = window_length(column, count=axes.source_width, length=axes.result_width)
            tile *= (1 / (height * width).to(tile.dtype))[None, :]
        column_sums += tile

    # Add the columns of each window: all windows at once if they have a fixed width, or else one by one.
    result_row_start = (work.image * axes.result_height.size + work.result_row) * axes.result_width.size
    if FIXED_WIDTH > 0:
        result_columns = work.first_window + tl.arange(0, TILE.pixels // FIXED_WIDTH)
        sums = tl.sum(column_sums.reshape(TILE.channels, TILE.pixels // FIXED_WIDTH, FIXED_WIDTH), 2)
        pixels = Pixels(
            number=result_row_start + result_columns,
            image=work.image + tl.zeros_like(result_columns),
            mask=result_columns < axes.result_width.size,
        )
        means = sums * (1 / ((bottom - top) * FIXED_WIDTH).to(sums.dtype))
        tiles.store(result, result_strides, work.channels, pixels, means, RESULT)
    else:
        for result_column in range(work.first_window, work.stop_window):
            own = window(result_column, count=axes.result_width, length=axes.source_width)
            # If the program has only one window, as it always does in channels_last, it needs no mask here.
            # The loop above took every column outside that window as zero.
            if SOURCE.contiguous_axis == tiles.CHANNELS:
                sums = tl.sum(column_sums, 1)
            else:
                in_window = (tile_columns >= own.start) & (tile_columns < own.stop)
                in_window |= sizes.windows_per_program == 1
                sums = tl.sum(tl.where(in_window[None, :], column_sums, 0.0), 1)
            # Store a tile of one pixel. That pixel always exists, so `pixel >= 0` is just a mask of True.
            pixel = (result_row_start + result_column) * divisors.splits.size + work.split + tl.arange(0, 1)
            pixels = Pixels(pixel, work.image + tl.zeros_like(pixel), pixel >= 0)
            if not BACKWARD:
                sums *= 1 / ((bottom - top) * (own.stop - own.start)).to(sums.dtype)
            tiles.store(result, result_strides, work.channels, pixels, sums[:, None], RESULT)
