"""The kernels that write batch norm's output."""

import triton
import triton.language as tl

from .. import tiles
from ..positional import Value
from . import statistics, strips
from .activation import activate

# Parameters may be views into one flat buffer. Their alignment gains nothing, so it must not recompile.
_VECTORS = ["weight", "bias", "running_mean", "running_var"]


@triton.jit
def _normalize_strip(
    tensors: Value,
    strip: Value,
    factors: Value,
    next_factors: Value,
    slope: Value,
    ACTIVATION: tl.constexpr,
    VIEW: tl.constexpr,
    RESIDUAL: tl.constexpr,
) -> None:
    """Walks from the end, which the statistics pass has left in L2."""
    x, residual, residual_strides, y, mask = tensors
    steps = (strip.stop - strip.start + VIEW.rows - 1) // VIEW.rows
    for step in range(steps):
        row = strip.start + (steps - 1 - step) * VIEW.rows
        at = strips.place(strip, row, VIEW, 1)
        mean, scale, shift = strips.per_element(factors, next_factors, at, VIEW)
        z = (strips.load(x, at, VIEW) - mean) * scale + shift
        if residual is not None:
            z += strips.load_other(residual, residual_strides, at, VIEW, RESIDUAL)
        strips.store(y, at, activate(z, slope, ACTIVATION), VIEW)
        if mask is not None:
            strips.store_mask(mask, strip, row, ~(z <= 0), VIEW)


@triton.jit
def _statistics(sources: Value, strip: Value, eps: Value, VIEW: tl.constexpr) -> Value:
    """Return the count, mean and sum of squared deviations of the strip's table, and its inverse deviations.

    Only partial moments give the first and third.
    """
    partials, slots, stats, running_mean, running_var = sources
    channel = strip.table
    if partials is not None:
        moments = statistics.merge_few(partials, slots, strip, VIEW)
        invstd = statistics.inverse_std(moments[2] / moments[0], eps)
    else:
        if running_mean is None:
            mean, invstd = tl.load(stats + channel), tl.load(stats + strip.channels + channel)
        else:
            mean = tiles.to_accumulator(tl.load(running_mean + channel))
            invstd = statistics.inverse_std(tiles.to_accumulator(tl.load(running_var + channel)), eps)
        moments = tl.zeros_like(mean), mean, tl.zeros_like(mean)
    return moments, invstd


@triton.jit(do_not_specialize_on_alignment=[*_VECTORS, "counter"])
def normalize_kernel(
    x: Value,
    residual: Value,
    y: Value,
    mask: Value,
    partials: Value,
    stats: Value,
    weight: Value,
    bias: Value,
    running_mean: Value,
    running_var: Value,
    counter: Value,
    momentum: tl.float64,
    eps: tl.float64,
    slope: tl.float64,
    ACTIVATION: tl.constexpr,
    slots: Value,
    sizes: Value,
    residual_strides: Value,
    VIEW: tl.constexpr,
    RESIDUAL: tl.constexpr,
) -> None:
    """A program reads and writes its strip once. Its statistics come from the first of these that is given:

    - `partials`, which every program merges for its own channels. One strip of each publishes the result.
    - The running statistics, which one strip copies to `stats` for backward.
    - `stats`.
    """
    strip = strips.strip_of(sizes, VIEW, True)
    sources = partials, slots, stats, running_mean, running_var
    moments, invstd = _statistics(sources, strip, eps, VIEW)
    table_factors = strips.affine(weight, bias, strip.table, moments[1], invstd)
    factors, next_factors = strips.per_column(strip, table_factors, VIEW)
    if stats is not None and (partials is not None or running_mean is not None):
        if strips.is_last(strip):
            running = (None if partials is None else running_mean), running_var, counter, momentum
            statistics.publish(stats, running, strip.table, strip.leads, strip.channels, moments, invstd)
    tensors = x, residual, residual_strides, y, mask
    _normalize_strip(tensors, strip, factors, next_factors, slope, ACTIVATION, VIEW, RESIDUAL)


@triton.jit(do_not_specialize_on_alignment=[*_VECTORS, "counter"])
def fused_forward_kernel(
    x: Value,
    residual: Value,
    y: Value,
    mask: Value,
    stats: Value,
    weight: Value,
    bias: Value,
    running_mean: Value,
    running_var: Value,
    counter: Value,
    momentum: tl.float64,
    eps: tl.float64,
    slope: tl.float64,
    ACTIVATION: tl.constexpr,
    sizes: Value,
    residual_strides: Value,
    VIEW: tl.constexpr,
    RESIDUAL: tl.constexpr,
) -> None:
    """A program owns whole channels of a small layer. It reads them twice, the second time from cache."""
    strip = strips.strip_of(sizes, VIEW, False)
    moments = statistics.strip_moments(x, strip, VIEW)
    invstd = statistics.inverse_std(moments[2] / moments[0], eps)
    running = running_mean, running_var, None, momentum
    statistics.publish(stats, running, strip.channel, strip.exists, strip.channels, moments, invstd)
    factors = strips.affine(weight, bias, strip.channel, moments[1], invstd)
    tensors = x, residual, residual_strides, y, mask
    _normalize_strip(tensors, strip, factors, factors, slope, ACTIVATION, VIEW, RESIDUAL)
    statistics.raise_counter(counter)
