"""The kernel in which a thread sums a small window. It follows the outline in `resampling.py`.

A *tap* is one position within a window, such as "row 0, column 1". Loading a tap fetches that position of
every window in the tile, masked for the windows that are too small to have it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import tiles, unspecialized
from ...annotations import Fields, Int, Pointer
from ...channel_loop import GridDivisors, GridSizes, program_region
from ...division import divide
from ...matrix import Strides
from ...resampling import deinterleave
from ...tiles import Pixels
from ..windows import AxisDivisors, window, window_length


class Taps(NamedTuple):
    """The rectangle of taps that the kernel loads at once."""

    rows: int
    columns: int
    whole_window: bool  # whether it holds the largest window. If not, the kernel loops over such rectangles.


class MaxWindow(NamedTuple):
    height: Int
    width: Int


@triton.jit
def gather_kernel(
    source: Pointer,
    result: Pointer,
    BACKWARD: tl.constexpr,
    TAPS: tl.constexpr,
    max_window: MaxWindow,
    axes: AxisDivisors,
    interleaved_channels: Fields,
    grid_sizes: GridSizes,
    grid_divisors: GridDivisors,
    source_strides: Strides,
    result_strides: Strides,
    TILE: tl.constexpr,
    SOURCE: tl.constexpr,
    RESULT: tl.constexpr,
) -> None:
    """A program writes a tile of the result's pixels in a range of channels, and reads their windows once.

    `BACKWARD` divides each term and not each sum, as `windows.py` explains.
    """
    max_window = MaxWindow(*unspecialized.decode_ints(max_window, TILE.int64_offsets))
    axes = AxisDivisors(*unspecialized.decode_divisors(axes, TILE.int64_offsets))
    source_strides = tiles.decode_strides(source_strides, TILE.int64_offsets)
    result_strides = tiles.decode_strides(result_strides, TILE.int64_offsets)
    region = program_region(grid_sizes, grid_divisors, TILE)
    pixels = region.pixels

    position = deinterleave(region.in_plane, interleaved_channels, TILE.int64_offsets)
    row, column = divide(position.pixel, axes.result_width)
    top, bottom = window(row, count=axes.result_height, length=axes.source_height)
    left, right = window(column, count=axes.result_width, length=axes.source_width)
    corner_pixel = (pixels.image * axes.source_height.size + top) * axes.source_width.size + left
    corner = corner_pixel * position.channel_count + position.channel

    for first_channel in range(region.channel_start, region.channel_stop, TILE.channels):
        channels = tiles.channels_at(first_channel, region.channel_count, TILE)
        clamped = tiles.clamp_channels(channels, region.channel_count, SOURCE)
        total = tiles.zeros(source, TILE.channels, TILE.pixels)
        # For a whole window these two loops have a constant single iteration, and compile away. The taps'
        # offsets and weights are then computed once, and stay in registers for all channels.
        for first_down in range(0, 1 if TAPS.whole_window else max_window.height, TAPS.rows):
            for first_across in range(0, 1 if TAPS.whole_window else max_window.width, TAPS.columns):
                # Issue all the loads before using any, so that their latencies overlap.
                terms = ()
                for tap in tl.static_range(TAPS.rows * TAPS.columns):
                    down, across = first_down + tap // TAPS.columns, first_across + tap % TAPS.columns
                    in_window = pixels.mask & (top + down < bottom) & (left + across < right)
                    from_corner = (down * axes.source_width.size + across) * position.channel_count
                    tapped = Pixels(corner + from_corner, pixels.image, in_window)
                    terms += (tiles.load(source, source_strides, clamped, tapped, SOURCE),)
                for tap in tl.static_range(TAPS.rows * TAPS.columns):
                    term = terms[tap]
                    if BACKWARD:
                        term_row = top + first_down + tap // TAPS.columns
                        height = window_length(term_row, count=axes.source_height, length=axes.result_height)
                        term_column = left + first_across + tap % TAPS.columns
                        width = window_length(term_column, count=axes.source_width, length=axes.result_width)
                        term *= (1 / (height * width).to(term.dtype))[None, :]
                    total += term
        if not BACKWARD:
            total *= (1 / ((bottom - top) * (right - left)).to(total.dtype))[None, :]
        tiles.store(result, result_strides, channels, pixels, total, RESULT)
