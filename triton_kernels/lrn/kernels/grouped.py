"""LRN in any layout: a thread loads a group of 8 channels of a pixel, and the group's halo.

It is the usual kernel if any tensor is channels_last. NCHW takes it where the sliding window does not serve:
for windows of 8 to 17 channels, and for a `keep_first` backward with too few pixels to occupy the SMs.

A *group* is 8 consecutive channels of one pixel, starting at a multiple of 8. In a half type and
channels_last, that is one 16-byte vector. The windows of a group extend into the groups on either side, which
belong to other threads. So the program loads the same tile again, shifted by 8 channels each way. DRAM
delivers each element once, and the shifted loads come from cache. With `before = after = 2`, the thread that
owns channels 16..23 has:

                 tile shifted by -8          tile                        tile shifted by +8
    loaded        8  9 10 11 12 13 14 15  |  16 17 18 19 20 21 22 23  |  24 25 26 27 28 29 30 31
    kept as xs                     14 15     16 17 18 19 20 21 22 23     24 25

Its group is 16..23, and its halo is 14, 15, 24 and 25.

Each loaded tile is split into 8 slices (see `__init__.py`) of shape `[groups, pixels]`. The first holds every
group's first channel, and so on.
"""

import triton
import triton.language as tl

from ... import tiles
from ...annotations import Indices, Int, Mask, Pointer, Slices, Tile
from ...channel_loop import GridDivisors, GridSizes, program_region
from ...matrix import Strides
from . import formulas
from .columns import PixelColumns, columns_of, load_first_channel

GROUP = tl.constexpr(8)


@triton.jit
def _split_groups(tile: Tile, TILE: tl.constexpr) -> Slices:
    """Split `[channels, pixels]` into 8 slices of `[groups, pixels]`. Slice `i` is `tile[i::8]`.

    `split` only halves a last axis of length 2. So the position within a group becomes three such axes, one
    for each of its bits, and the lowest bit is split off first.
    """
    GROUPS: tl.constexpr = TILE.channels // GROUP
    position_last = tile.reshape(GROUPS, GROUP, TILE.pixels).permute(0, 2, 1)
    even, odd = position_last.reshape(GROUPS, TILE.pixels, 2, 2, 2).split()
    at_0_4, at_2_6 = even.split()
    at_1_5, at_3_7 = odd.split()
    at_0, at_4 = at_0_4.split()
    at_1, at_5 = at_1_5.split()
    at_2, at_6 = at_2_6.split()
    at_3, at_7 = at_3_7.split()
    return at_0, at_1, at_2, at_3, at_4, at_5, at_6, at_7


@triton.jit
def _join_groups(at: Slices, TILE: tl.constexpr) -> Tile:
    """The inverse of `_split_groups`."""
    even = tl.join(tl.join(at[0], at[4]), tl.join(at[2], at[6]))
    odd = tl.join(tl.join(at[1], at[5]), tl.join(at[3], at[7]))
    position_last = tl.join(even, odd).reshape(TILE.channels // GROUP, TILE.pixels, GROUP)
    return position_last.permute(0, 2, 1).reshape(TILE.channels, TILE.pixels)


@triton.jit
def _load_with_halo(
    columns: PixelColumns,
    tile_start: Int,
    TILE: tl.constexpr,
    ACCESS: tl.constexpr,
    BEFORE: tl.constexpr,
    AFTER: tl.constexpr,
) -> Slices:
    """Return `BEFORE + 8 + AFTER` slices of `[groups, pixels]`: each group's channels, with their halo."""
    # Where channels are adjacent, shifts are whole groups, which keeps the vectors aligned. Elsewhere any
    # shift will do, and that saves a load: shifts of -2 and +6 give 2 extra channels on each side.
    ALIGNMENT: tl.constexpr = GROUP if ACCESS.contiguous_axis == tiles.CHANNELS else 1
    LOADED_BEFORE: tl.constexpr = (BEFORE + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
    loaded = ()
    for shift in tl.static_range(-LOADED_BEFORE, GROUP + AFTER, GROUP):
        channels = tiles.channels_at(tile_start + shift, columns.channel_count, TILE)
        tile = tiles.load_raw(columns.pointer, columns.strides, channels, columns.pixels, ACCESS)
        loaded += _split_groups(tile, TILE)
    kept = loaded[LOADED_BEFORE - BEFORE : LOADED_BEFORE + GROUP + AFTER]
    return [tiles.to_accumulator(value) for value in kept]


@triton.jit
def _is_at_least(group_start: Indices, OFFSET: tl.constexpr, MIN_CHANNEL: tl.constexpr) -> Mask:
    """Return `group_start + OFFSET >= MIN_CHANNEL`, in a form that takes few comparisons when unrolled.

    `group_start` is 0, 8, 16 and so on, so its bound can be rounded up to a multiple of 8. Take a
    `MIN_CHANNEL` of 3. Offsets 0, 1 and 2 need a `group_start` of at least 3, 2 and 1. All three tests become
    `group_start >= 8`, which the compiler evaluates once. Offsets 3 to 7 need no test at all.
    """
    MIN_START: tl.constexpr = MIN_CHANNEL - OFFSET
    return group_start >= (MIN_START + GROUP - 1) // GROUP * GROUP if MIN_START > 0 else True


@triton.jit
def forward_kernel(
    x_pointer: Pointer,
    y_pointer: Pointer,
    coefficient: tl.float64,
    beta: tl.float64,
    k: tl.float64,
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
    region = program_region(sizes, divisors, TILE)
    x = columns_of(x_pointer, x_strides, region, TILE)
    y = columns_of(y_pointer, y_strides, region, TILE)
    first_x = load_first_channel(x, X) if WINDOW.keep_first else tiles.zeros(x_pointer, 1, TILE.pixels)
    first_squared = first_x * first_x

    for tile_start in range(region.channel_start, region.channel_stop, TILE.channels):
        group_start = (tile_start + tl.arange(0, TILE.channels // GROUP) * GROUP)[:, None]
        xs = _load_with_halo(x, tile_start, TILE, X, BEFORE=WINDOW.before, AFTER=WINDOW.after)
        results = ()
        for i in tl.static_range(GROUP):
            past_first = _is_at_least(group_start, OFFSET=i, MIN_CHANNEL=WINDOW.before + 1)
            squares = formulas.sum_of_squares(xs, i, first_squared, past_first, WINDOW)
            result = xs[WINDOW.before + i] * formulas.scale_powers(squares, constants, WINDOW).factor
            results += (result.to(y_pointer.dtype.element_ty),)
        channels = tiles.channels_at(tile_start, region.channel_count, TILE)
        tiles.store(y.pointer, y.strides, channels, y.pixels, _join_groups(results, TILE), Y)


@triton.jit
def backward_kernel(
    grad_pointer: Pointer,
    x_pointer: Pointer,
    grad_input_pointer: Pointer,
    coefficient: tl.float64,
    beta: tl.float64,
    k: tl.float64,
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
    """A program owns a range of channels of some pixels. It reads x and grad once from DRAM, and writes once.

    A group's gradients also need the ratios of its halo, which its thread computes for itself. Each of those
    ratios needs its own window of x, so the halo of x is twice as long. With `before = after = 2`:

        xs                         12 13 14 15 | 16 .. 23 | 24 25 26 27
        grads, directs, ratios           14 15 | 16 .. 23 | 24 25
        grad_input                             | 16 .. 23 |

    The loop goes from the last tile of channels to the first. With `keep_first` a program owns all channels,
    so it has summed all of the extra ratios by the time it comes to channel 0.
    """
    NEIGHBOURS: tl.constexpr = WINDOW.before + WINDOW.after
    FIRST_OFFSET: tl.constexpr = -WINDOW.after
    V: tl.constexpr = TILE.channel_vector
    constants = formulas.constants_for(x_pointer, coefficient, beta, k)
    region = program_region(sizes, divisors, TILE)
    channel_count = region.channel_count
    grad = columns_of(grad_pointer, grad_strides, region, TILE)
    x = columns_of(x_pointer, x_strides, region, TILE)
    grad_input = columns_of(grad_input_pointer, grad_input_strides, region, TILE)
    first_x = load_first_channel(x, X) if WINDOW.keep_first else tiles.zeros(x_pointer, 1, TILE.pixels)
    first_squared = first_x * first_x
    extra_ratios = tiles.zeros(x_pointer, TILE.channels // GROUP, TILE.pixels)  # a partial sum for each group

    iterations = (region.channel_stop - region.channel_start + TILE.channels - 1) // TILE.channels
    for iteration in range(iterations):
        tile_start = region.channel_start + (iterations - 1 - iteration) * TILE.channels
        group_start = (tile_start + tl.arange(0, TILE.channels // GROUP) * GROUP)[:, None]
        xs = _load_with_halo(x, tile_start, TILE, X, BEFORE=NEIGHBOURS, AFTER=NEIGHBOURS)
        # The ratios are summed over the mirrored window, so `before` and `after` change sides.
        grads = _load_with_halo(grad, tile_start, TILE, GRAD, BEFORE=WINDOW.after, AFTER=WINDOW.before)

        # `offset` counts from `group_start`. These tuples and `grads` begin at `FIRST_OFFSET`.
        directs, ratios = (), ()
        updated_extra_ratios = extra_ratios
        for offset in tl.static_range(FIRST_OFFSET, GROUP + WINDOW.before):
            past_first = _is_at_least(group_start, OFFSET=offset, MIN_CHANNEL=WINDOW.before + 1)
            squares = formulas.sum_of_squares(xs, WINDOW.after + offset, first_squared, past_first, WINDOW)
            factor, inverse = formulas.scale_powers(squares, constants, WINDOW)
            direct = grads[WINDOW.after + offset] * factor
            ratio = direct * xs[NEIGHBOURS + offset] * inverse
            # Outside the tensor the ratio must be zero, but with `k` at 0 it comes out as NaN. V divides the
            # channel count, so one test serves V offsets. Offsets 0 to V - 1 need none: if they are outside,
            # so is the whole group, and its results are dropped.
            if offset < 0:
                ratio = tl.where(_is_at_least(group_start, OFFSET=offset, MIN_CHANNEL=0), ratio, 0.0)
            elif offset >= V:  # The offset is rounded down, so that the channels of a vector have one test.
                ratio = tl.where(group_start + offset // V * V < channel_count, ratio, 0.0)
            directs += (direct,)
            ratios += (ratio,)
            if WINDOW.keep_first and offset >= 0 and offset < GROUP:  # Other groups count the halo's ratios.
                updated_extra_ratios += tl.where(past_first, ratio, 0.0)
        extra_ratios = tl.where(group_start < channel_count, updated_extra_ratios, extra_ratios)

        results = ()
        for i in tl.static_range(GROUP):
            ratio_sum = formulas.window_sum(ratios, i, WINDOW)
            if WINDOW.keep_first and i == 0:
                if tile_start == 0:
                    is_first = group_start == 0
                    ratio_sum = tl.where(is_first, ratio_sum + tl.sum(extra_ratios, 0)[None, :], ratio_sum)
            result = formulas.input_gradient(
                direct=directs[WINDOW.after + i],
                x=xs[NEIGHBOURS + i],
                ratio_sum=ratio_sum,
                constants=constants,
            )
            results += (result.to(grad_input_pointer.dtype.element_ty),)
        channels = tiles.channels_at(tile_start, channel_count, TILE)
        tile = _join_groups(results, TILE)
        tiles.store(grad_input.pointer, grad_input.strides, channels, grad_input.pixels, tile, GRAD_INPUT)
