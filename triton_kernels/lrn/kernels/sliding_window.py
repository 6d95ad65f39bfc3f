"""LRN for NCHW: a thread moves along the channels of its pixels, and carries the window in registers.

In NCHW a channel's pixels are adjacent, so each load of one channel coalesces, and all of a pixel's channels
arrive in the same thread. The window is a tuple of slices (see `__init__.py`). It slides by appending new
channels to the tuple and dropping the oldest, in loops that are unrolled at compile time.

An iteration loads `TILE.channels` new channels before it uses any, to keep enough bytes in flight. The
diagrams in the kernels show one that starts at channel 8, with `before = after = 1` and `TILE.channels = 4`.

In a `keep_first` backward one program must own all channels of its pixels, and there may be too few pixels to
fill the GPU. A program then takes fewer pixels, and cuts its channels into `SEGMENTS` equal *segments*, along
which different threads slide at the same time. With 60 channels in 2 segments, some threads take channels
0..29 while the others take 30..59. So a slice is `[SEGMENTS, pixels]`, and a channel number is
`[SEGMENTS, 1]`. Every other launch has one segment.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import tiles
from ...annotations import Indices, Int, Mask, Pointer, Pointers, Slice
from ...channel_loop import GridDivisors, GridSizes, Region, program_region
from ...matrix import Strides
from ...tiles import Pixels
from . import formulas


class _PixelPointers(NamedTuple):
    """The addresses of a program's pixels in one tensor, worked out once for all channels."""

    in_first_channel: Pointers  # [1, pixels]
    mask: Mask
    channel_stride: Int


class _Segments(NamedTuple):
    start: Indices  # each segment's first channel
    stop: Indices
    length: Int  # the same for all, though `stop` may cut the last ones short


@triton.jit
def _pixel_pointers(
    pointer: Pointer, strides: Strides, pixels: Pixels, TILE: tl.constexpr, ACCESS: tl.constexpr
) -> _PixelPointers:
    strides = tiles.decode_strides(strides, TILE.int64_offsets)
    offsets = tiles.offsets(strides, tl.arange(0, 1), pixels.number, pixels.image, ACCESS)
    return _PixelPointers(
        in_first_channel=pointer + offsets,
        mask=pixels.mask[None, :],
        channel_stride=strides.channel // ACCESS.vector * ACCESS.vector,
    )


@triton.jit
def _cut_into_segments(region: Region, SEGMENTS: tl.constexpr) -> _Segments:
    length = (region.channel_stop - region.channel_start + SEGMENTS - 1) // SEGMENTS
    start = (region.channel_start + tl.arange(0, SEGMENTS) * length)[:, None]
    return _Segments(start=start, stop=tl.minimum(start + length, region.channel_stop), length=length)


@triton.jit
def _load_channel(tensor: _PixelPointers, channel: Indices, channel_count: Int) -> Slice:
    """A channel outside the tensor, on either side, is zero."""
    pointers = tensor.in_first_channel + channel * tensor.channel_stride
    mask = tensor.mask & (channel >= 0) & (channel < channel_count)
    return tiles.to_accumulator(tl.load(pointers, mask, other=0.0))


@triton.jit
def _store_channel(tensor: _PixelPointers, channel: Indices, values: Slice, mask: Mask) -> None:
    pointers = tensor.in_first_channel + channel * tensor.channel_stride
    tl.store(pointers, values.to(pointers.dtype.element_ty), tensor.mask & mask)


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
    SEGMENTS: tl.constexpr,
) -> None:
    """A program owns a range of channels of some pixels. It reads them and their halo once, and writes once.

        channel      7   8   9  10  11  12
        xs           =   =   L   L   L   L      =: carried from the last iteration    L: loaded
        y                S   S   S   S          S: stored
        next xs                      =   =

    The loads run `after` channels ahead of the stores, and `before + after` channels are carried.
    """
    NEW_CHANNELS: tl.constexpr = TILE.channels  # in each iteration
    constants = formulas.constants_for(x_pointer, coefficient, beta, k)
    region = program_region(sizes, divisors, TILE)
    channel_count = region.channel_count
    segments = _cut_into_segments(region, SEGMENTS)
    x = _pixel_pointers(x_pointer, x_strides, region.pixels, TILE, X)
    y = _pixel_pointers(y_pointer, y_strides, region.pixels, TILE, Y)
    if WINDOW.keep_first:
        first_x = _load_channel(x, tl.zeros((1, 1), tl.int32), channel_count)
    else:
        first_x = tiles.zeros(x_pointer, 1, TILE.pixels)  # never used
    first_squared = first_x * first_x

    carried_xs = ()
    for i in tl.static_range(WINDOW.before + WINDOW.after):
        carried_xs += (_load_channel(x, segments.start - WINDOW.before + i, channel_count),)

    for position in range(0, segments.length, NEW_CHANNELS):
        base = segments.start + position
        xs = carried_xs  # `xs[0]` is channel `base - before`.
        for i in tl.static_range(NEW_CHANNELS):
            xs += (_load_channel(x, base + WINDOW.after + i, channel_count),)
        for i in tl.static_range(NEW_CHANNELS):
            channel = base + i
            past_first = channel > WINDOW.before
            squares = formulas.sum_of_squares(xs, i, first_squared, past_first, WINDOW)
            result = xs[WINDOW.before + i] * formulas.scale_powers(squares, constants, WINDOW).factor
            _store_channel(y, channel, result, mask=channel < segments.stop)
        carried_xs = xs[NEW_CHANNELS:]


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
    SEGMENTS: tl.constexpr,
) -> None:
    """A program owns a range of channels of some pixels. It reads x and grad once, and writes once.

    Two windows slide, one behind the other. `ratio[c]` needs x up to channel `c + after`, and `grad_input[j]`
    needs the ratios up to `j + before`. So the stores lag `before + after` channels behind the loads of x:

        channel      6   7   8   9  10  11  12
        xs               =   =   L   L   L   L      =: carried from the last iteration
        grads                L   L   L   L          L: loaded
        directs          =   *   *   *   *          *: computed
        ratios       =   =   *   *   *   *          S: stored
        grad_input       S   S   S   S

    For the same reason a segment needs the ratios of its halo, so the loop starts `after` channels early and
    ends `before` channels late. The zeros that it carries at first go only into results that are not stored.

    With `keep_first` a program owns all channels. It adds up channel 0's gradient on the way, and stores it
    after the loop.
    """
    NEIGHBOURS: tl.constexpr = WINDOW.before + WINDOW.after
    NEW_CHANNELS: tl.constexpr = TILE.channels  # in each iteration
    constants = formulas.constants_for(x_pointer, coefficient, beta, k)
    region = program_region(sizes, divisors, TILE)
    channel_count = region.channel_count
    segments = _cut_into_segments(region, SEGMENTS)
    grad = _pixel_pointers(grad_pointer, grad_strides, region.pixels, TILE, GRAD)
    x = _pixel_pointers(x_pointer, x_strides, region.pixels, TILE, X)
    grad_input = _pixel_pointers(grad_input_pointer, grad_input_strides, region.pixels, TILE, GRAD_INPUT)
    zero = tiles.zeros(x_pointer, SEGMENTS, TILE.pixels)
    first_x = _load_channel(x, tl.zeros((1, 1), tl.int32), channel_count) if WINDOW.keep_first else zero
    first_squared = first_x * first_x
    first_gradient = zero  # each segment's partial of `grad_input[0]`

    carried_xs, carried_ratios, carried_directs = (), (), ()
    for i in tl.static_range(NEIGHBOURS):
        carried_xs += (_load_channel(x, segments.start - NEIGHBOURS + i, channel_count),)
        carried_ratios += (zero,)
        if i < WINDOW.before:
            carried_directs += (zero,)

    for position in range(-WINDOW.after, segments.length + WINDOW.before, NEW_CHANNELS):
        base = segments.start + position
        # `xs[0]` and `directs[0]` are channel `base - before`, and `ratios[0]` is `base - before - after`.
        xs, ratios, directs, grads = carried_xs, carried_ratios, carried_directs, ()
        for i in tl.static_range(NEW_CHANNELS):
            xs += (_load_channel(x, base + WINDOW.after + i, channel_count),)
            grads += (_load_channel(grad, base + i, channel_count),)
        for i in tl.static_range(NEW_CHANNELS):
            # The window of x is complete for `channel`, which gives its ratio.
            channel = base + i
            past_first = channel > WINDOW.before
            squares = formulas.sum_of_squares(xs, i, first_squared, past_first, WINDOW)
            factor, inverse = formulas.scale_powers(squares, constants, WINDOW)
            direct = grads[i] * factor
            ratio = direct * xs[WINDOW.before + i] * inverse
            # Outside the tensor the ratio must be zero, but with `k` at 0 it comes out as NaN.
            ratio = tl.where((channel >= 0) & (channel < channel_count), ratio, 0.0)
            directs += (direct,)
            ratios += (ratio,)

            # That ratio is the last one that `finished_channel` was waiting for.
            ratio_sum = formulas.window_sum(ratios, i, WINDOW)
            result = formulas.input_gradient(directs[i], xs[i], ratio_sum, constants)
            finished_channel = channel - WINDOW.before
            store_mask = (finished_channel >= segments.start) & (finished_channel < segments.stop)

            if WINDOW.keep_first:
                # The gradient is linear in the ratios, so channel 0 can take its extra ratios one at a time.
                # Neighbouring segments compute some of the same ratios, so each counts only its own.
                is_extra = past_first & (channel >= segments.start) & (channel < segments.stop)
                extra_ratio = tl.where(is_extra, ratio, 0.0)
                first_gradient = formulas.input_gradient(first_gradient, first_x, extra_ratio, constants)
                # Channel 0's ordinary result joins that sum, instead of being stored.
                finished_first = store_mask & (finished_channel == 0)
                first_gradient = tl.where(finished_first, first_gradient + result, first_gradient)
                store_mask &= finished_channel > 0
            _store_channel(grad_input, finished_channel, result, mask=store_mask)
        carried_xs = xs[NEW_CHANNELS:]
        carried_ratios = ratios[NEW_CHANNELS:]
        carried_directs = directs[NEW_CHANNELS:]

    if WINDOW.keep_first:
        _store_channel(grad_input, channel=0, values=tl.sum(first_gradient, 0)[None, :], mask=True)
