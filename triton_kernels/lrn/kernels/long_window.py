"""LRN in any layout, for windows too long for registers. Their length is a run-time value, `sides`.

A program sums the windows of a whole tile at once, by loading the tile again at every shift. For a tile of
channels 8..11, and `before = after = 1`:

    shift -1           7   8   9  10
    shift  0           8   9  10  11
    shift +1           9  10  11  12
    their sum is the
    window of channel  8   9  10  11

So each element is read once for every window that holds it, but from cache.
"""

import triton
import triton.language as tl

from ... import tiles, unspecialized
from ...annotations import Int, Pointer, Tile
from ...channel_loop import GridDivisors, GridSizes, program_region
from ...matrix import Strides
from ..window import WindowSides
from . import formulas
from .columns import PixelColumns, columns_of, load_first_channel
from .formulas import LrnConstants, ScalePowers


@triton.jit
def _sum_windows(
    columns: PixelColumns,
    tile_start: Int,
    sides: WindowSides,
    TILE: tl.constexpr,
    ACCESS: tl.constexpr,
    SQUARE: tl.constexpr,
) -> Tile:
    """Sum the values, or their squares, over the window of each channel of a tile."""
    total = tiles.zeros(columns.pointer, TILE.channels, TILE.pixels)
    # Leave out the shifts at which the whole tile is outside the tensor.
    start = tl.maximum(tile_start - sides.before, 1 - TILE.channels)
    stop = tl.minimum(tile_start + sides.after + 1, columns.channel_count)
    for shifted_start in range(start, stop):
        channels = tiles.channels_at(shifted_start, columns.channel_count, TILE)
        tile = tiles.load(columns.pointer, columns.strides, channels, columns.pixels, ACCESS)
        total += tile * tile if SQUARE else tile
    return total


@triton.jit
def _tile_scale_powers(
    x: PixelColumns,
    tile_start: Int,
    sides: WindowSides,
    constants: LrnConstants,
    TILE: tl.constexpr,
    WINDOW: tl.constexpr,
    X: tl.constexpr,
) -> ScalePowers:
    squares = _sum_windows(x, tile_start, sides, TILE, X, SQUARE=True)
    if WINDOW.keep_first:
        first_x = load_first_channel(x, X)
        past_first = tile_start + tl.arange(0, TILE.channels) > sides.before
        squares += tl.where(past_first[:, None], first_x * first_x, 0.0)
    return formulas.scale_powers(squares, constants, WINDOW)


@triton.jit
def forward_kernel(
    x_pointer: Pointer,
    y_pointer: Pointer,
    coefficient: tl.float64,
    beta: tl.float64,
    k: tl.float64,
    sides: WindowSides,
    sizes: GridSizes,
    divisors: GridDivisors,
    x_strides: Strides,
    y_strides: Strides,
    TILE: tl.constexpr,
    WINDOW: tl.constexpr,
    X: tl.constexpr,
    Y: tl.constexpr,
) -> None:
    """A program owns a range of channels of some pixels. It reads them once from DRAM, and writes once."""
    constants = formulas.constants_for(x_pointer, coefficient, beta, k)
    sides = WindowSides(*unspecialized.decode_ints(sides, TILE.int64_offsets))
    region = program_region(sizes, divisors, TILE)
    x = columns_of(x_pointer, x_strides, region, TILE)
    y = columns_of(y_pointer, y_strides, region, TILE)
    for tile_start in range(region.channel_start, region.channel_stop, TILE.channels):
        channels = tiles.channels_at(tile_start, region.channel_count, TILE)
        factor = _tile_scale_powers(x, tile_start, sides, constants, TILE, WINDOW, X).factor
        result = tiles.load(x.pointer, x.strides, channels, x.pixels, X) * factor
        tiles.store(y.pointer, y.strides, channels, y.pixels, result, Y)


@triton.jit
def backward_kernel(
    grad_pointer: Pointer,
    x_pointer: Pointer,
    grad_input_pointer: Pointer,
    ratios_pointer: Pointer,
    coefficient: tl.float64,
    beta: tl.float64,
    k: tl.float64,
    sides: WindowSides,
    sizes: GridSizes,
    divisors: GridDivisors,
    grad_strides: Strides,
    x_strides: Strides,
    grad_input_strides: Strides,
    TILE: tl.constexpr,
    WINDOW: tl.constexpr,
    GRAD: tl.constexpr,
    X: tl.constexpr,
    GRAD_INPUT: tl.constexpr,
) -> None:
    """A program owns all channels of some pixels, and loops over them twice. Both loops read x and grad.

    The first loop writes the ratios to scratch memory, which is laid out like `grad_input`. The second sums
    windows of them. Computing each ratio again for every window that holds it would need no scratch, but its
    time would be quadratic in the window's length.
    """
    constants = formulas.constants_for(x_pointer, coefficient, beta, k)
    sides = WindowSides(*unspecialized.decode_ints(sides, TILE.int64_offsets))
    region = program_region(sizes, divisors, TILE)
    pixels = region.pixels
    grad = columns_of(grad_pointer, grad_strides, region, TILE)
    x = columns_of(x_pointer, x_strides, region, TILE)
    grad_input = columns_of(grad_input_pointer, grad_input_strides, region, TILE)
    ratios = PixelColumns(ratios_pointer, grad_input.strides, region.channel_count, pixels)

    extra_ratios = tiles.zeros(x_pointer, TILE.channels, TILE.pixels)  # used only with `keep_first`
    for tile_start in range(region.channel_start, region.channel_stop, TILE.channels):
        channels = tiles.channels_at(tile_start, region.channel_count, TILE)
        factor, inverse = _tile_scale_powers(x, tile_start, sides, constants, TILE, WINDOW, X)
        direct = tiles.load(grad.pointer, grad.strides, channels, pixels, GRAD) * factor
        ratio = direct * tiles.load(x.pointer, x.strides, channels, pixels, X) * inverse
        tiles.store(ratios.pointer, ratios.strides, channels, pixels, ratio, GRAD_INPUT)
        is_extra = channels.mask & (channels.number > sides.before)
        extra_ratios += tl.where(is_extra[:, None], ratio, 0.0)
    extra_ratio_sum = tl.sum(extra_ratios, 0)[None, :]
    tl.debug_barrier()  # `__syncthreads()`: threads are about to read ratios that other threads wrote.

    mirrored = WindowSides(before=sides.after, after=sides.before)
    for tile_start in range(region.channel_start, region.channel_stop, TILE.channels):
        channels = tiles.channels_at(tile_start, region.channel_count, TILE)
        ratio_sum = _sum_windows(ratios, tile_start, mirrored, TILE, GRAD_INPUT, SQUARE=False)
        if WINDOW.keep_first:
            ratio_sum = tl.where((channels.number == 0)[:, None], ratio_sum + extra_ratio_sum, ratio_sum)
        factor = _tile_scale_powers(x, tile_start, sides, constants, TILE, WINDOW, X).factor
        direct = tiles.load(grad.pointer, grad.strides, channels, pixels, GRAD) * factor
        x_tile = tiles.load(x.pointer, x.strides, channels, pixels, X)
        result = formulas.input_gradient(direct, x_tile, ratio_sum, constants)
        tiles.store(grad_input.pointer, grad_input.strides, channels, pixels, result, GRAD_INPUT)
