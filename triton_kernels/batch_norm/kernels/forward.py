"""The kernels that write batch norm's output. With `z = (x - mean) * scale + shift`, that is one of:

    y = activation(z * image_scale + residual)
    y = activation(z) * image_scale + residual     with ACTIVATION_FIRST

The kernels compute in float32 for every half type, so y and the residual may be float32 while x is half.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import tiles
from ...annotations import Fields, Float, Int, Pointer
from ...matrix import Strides
from ..arguments import StripDivisors, StripSizes
from .activation import activate
from .addressing import locate_tile
from .bit_mask import store_relu_mask
from .factors import ColumnFactors, Factors, load_factors, load_slopes, per_column, per_element
from .image_scale import ImageScale, load_image_scale
from .memory import load_strided_tile, load_tile, store_tile
from .merge_moments import merge_for_strip
from .moments import strip_moments
from .statistics import (
    RunningAverages,
    Statistics,
    increment_counter,
    inverse_std,
    statistics_of,
    store_statistics,
)
from .strip import Strip, in_last_split, locate_strip

# These may be slices of one flat buffer. Their alignment gains nothing, so it must not select a variant.
_ANY_ALIGNMENT = ["weight", "bias", "running_mean", "running_var", "counter", "slopes", "image_scale"]


class _ForwardTensors(NamedTuple):
    x: Pointer
    residual: Pointer
    residual_strides: Strides
    y: Pointer
    relu_mask: Pointer
    slopes: ColumnFactors | None  # PReLU's
    image_scale: ImageScale


@triton.jit
def _normalize_strip(
    tensors: _ForwardTensors,
    strip: Strip,
    column_factors: ColumnFactors,
    slope: Float,
    ACTIVATION: tl.constexpr,
    ACTIVATION_FIRST: tl.constexpr,
    TILE: tl.constexpr,
    RESIDUAL_ACCESS: tl.constexpr,
    IMAGES_PER_RUN: tl.constexpr,
) -> None:
    """Write a strip of y. The loop starts from the last tile, which the first sweep has left in L2."""
    tile_count = (strip.stop_row - strip.start_row + TILE.rows - 1) // TILE.rows
    for iteration in range(tile_count):
        at = locate_tile(strip, strip.start_row + (tile_count - 1 - iteration) * TILE.rows, TILE)
        factors = Factors(*per_element(column_factors, at, TILE))
        element_slope = per_element(tensors.slopes, at, TILE)[0] if ACTIVATION == "prelu" else slope
        if tensors.image_scale.pointer is not None:
            image_scale = load_image_scale(tensors.image_scale, strip, at, TILE, IMAGES_PER_RUN)
        z = (load_tile(tensors.x, at, TILE) - factors.mean) * factors.scale + factors.shift
        if ACTIVATION_FIRST:
            z = activate(z, element_slope, ACTIVATION)
        if tensors.image_scale.pointer is not None:
            z *= image_scale
        if tensors.residual is not None:
            z += load_strided_tile(tensors.residual, tensors.residual_strides, at, TILE, RESIDUAL_ACCESS)
        store_tile(tensors.y, at, z if ACTIVATION_FIRST else activate(z, element_slope, ACTIVATION), TILE)
        if tensors.relu_mask is not None:  # Then ReLU comes last, so z is its input.
            passed = ~(z <= 0)  # Unlike `z > 0`, this holds for NaN, which ReLU lets through.
            store_relu_mask(tensors.relu_mask, strip, at, passed, TILE)


@triton.jit
def _load_statistics(stats: Pointer, running: RunningAverages, strip: Strip, eps: Float) -> Statistics:
    """Load the running averages if they are given, or else `stats`. The count and m2 are left as zeros."""
    channel = strip.factor_channel
    if running.mean is None:
        mean = tl.load(stats + channel)
        invstd = tl.load(stats + strip.channel_count + channel)
    else:
        mean = tiles.to_accumulator(tl.load(running.mean + channel))
        invstd = inverse_std(tiles.to_accumulator(tl.load(running.var + channel)), eps)
    return Statistics(count=tl.zeros_like(mean), mean=mean, m2=tl.zeros_like(mean), invstd=invstd)


@triton.jit(do_not_specialize_on_alignment=_ANY_ALIGNMENT)
def normalize_kernel(
    x: Pointer,
    residual: Pointer,
    y: Pointer,
    relu_mask: Pointer,
    partials: Pointer,
    stats: Pointer,
    weight: Pointer,
    bias: Pointer,
    running_mean: Pointer,
    running_var: Pointer,
    counter: Pointer,
    momentum: tl.float64,
    eps: tl.float64,
    image_scale: Pointer,
    slopes: Pointer,
    slope_stride: Int,
    slope: tl.float64,
    ACTIVATION: tl.constexpr,
    ACTIVATION_FIRST: tl.constexpr,
    partial_count: Int,
    sizes: StripSizes,
    divisors: StripDivisors,
    residual_strides: Strides,
    last_scale: Int,
    image_size: Fields,
    TILE: tl.constexpr,
    RESIDUAL_ACCESS: tl.constexpr,
    IMAGES_PER_RUN: tl.constexpr,
) -> None:
    """A program reads and writes its strip once. Its statistics come from the first of these that is given:

    - `partials`, in training. Every program merges those of its own channels. The programs of the last split
      also write `stats` and update the running averages.
    - The running averages, in evaluation. The last split copies them to `stats`, if backward will need them.
    - `stats`, across processes. `finish_moments_kernel` has written them, and updated the running averages.
    """
    strip = locate_strip(sizes, divisors, TILE, REVERSE=True)
    column_slopes = None if slopes is None else load_slopes(slopes, slope_stride, strip, TILE)
    running = RunningAverages(running_mean, running_var, counter, momentum)
    if partials is not None:
        statistics = statistics_of(merge_for_strip(partials, partial_count, strip, TILE), eps)
        to_update = running
    else:
        statistics = _load_statistics(stats, running, strip, eps)
        to_update = RunningAverages(mean=None, var=None, counter=None, momentum=momentum)
    factors = load_factors(weight, bias, strip.factor_channel, statistics.mean, statistics.invstd)
    column_factors = per_column(strip, factors, TILE)

    if stats is not None and (partials is not None or running_mean is not None):
        if in_last_split(strip):
            store_statistics(
                stats,
                to_update,
                statistics,
                channel=strip.factor_channel,
                mask=strip.writes_channel,
                channel_count=strip.channel_count,
            )
    tensors = _ForwardTensors(
        x=x,
        residual=residual,
        residual_strides=residual_strides,
        y=y,
        relu_mask=relu_mask,
        slopes=column_slopes,
        image_scale=ImageScale(image_scale, last_scale, image_size),
    )
    _normalize_strip(
        tensors,
        strip,
        column_factors,
        slope,
        ACTIVATION=ACTIVATION,
        ACTIVATION_FIRST=ACTIVATION_FIRST,
        TILE=TILE,
        RESIDUAL_ACCESS=RESIDUAL_ACCESS,
        IMAGES_PER_RUN=IMAGES_PER_RUN,
    )


@triton.jit(do_not_specialize_on_alignment=_ANY_ALIGNMENT)
def single_launch_forward_kernel(
    x: Pointer,
    residual: Pointer,
    y: Pointer,
    relu_mask: Pointer,
    stats: Pointer,
    weight: Pointer,
    bias: Pointer,
    running_mean: Pointer,
    running_var: Pointer,
    counter: Pointer,
    momentum: tl.float64,
    eps: tl.float64,
    image_scale: Pointer,
    slopes: Pointer,
    slope_stride: Int,
    slope: tl.float64,
    ACTIVATION: tl.constexpr,
    ACTIVATION_FIRST: tl.constexpr,
    sizes: StripSizes,
    divisors: StripDivisors,
    residual_strides: Strides,
    last_scale: Int,
    image_size: Fields,
    TILE: tl.constexpr,
    RESIDUAL_ACCESS: tl.constexpr,
    IMAGES_PER_RUN: tl.constexpr,
) -> None:
    """A program owns whole channels. It reads them twice, the second time from cache."""
    strip = locate_strip(sizes, divisors, TILE, REVERSE=False)
    column_slopes = None if slopes is None else load_slopes(slopes, slope_stride, strip, TILE)
    statistics = statistics_of(strip_moments(x, strip, TILE), eps)
    store_statistics(
        stats,
        RunningAverages(running_mean, running_var, counter=None, momentum=momentum),
        statistics,
        channel=strip.channel,
        mask=strip.in_matrix,
        channel_count=strip.channel_count,
    )
    factors = load_factors(weight, bias, strip.channel, statistics.mean, statistics.invstd)
    column_factors = per_column(strip, factors, TILE)
    tensors = _ForwardTensors(
        x=x,
        residual=residual,
        residual_strides=residual_strides,
        y=y,
        relu_mask=relu_mask,
        slopes=column_slopes,
        image_scale=ImageScale(image_scale, last_scale, image_size),
    )
    _normalize_strip(
        tensors,
        strip,
        column_factors,
        slope,
        ACTIVATION=ACTIVATION,
        ACTIVATION_FIRST=ACTIVATION_FIRST,
        TILE=TILE,
        RESIDUAL_ACCESS=RESIDUAL_ACCESS,
        IMAGES_PER_RUN=IMAGES_PER_RUN,
    )
    increment_counter(counter)
