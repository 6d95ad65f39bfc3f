"""The kernels that write batch norm's output."""

import triton
import triton.language as tl

from .. import tiles
from ..tiles import Value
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
def _statistics(sources: Value, channel: Value, channels: Value, eps: Value) -> Value:
    stats, running_mean, running_var = sources
    if running_mean is None:
        mean, invstd = tl.load(stats + channel), tl.load(stats + channels + channel)
    else:
        mean = tiles.widen(tl.load(running_mean + channel))
        invstd = statistics.inverse_std(tiles.widen(tl.load(running_var + channel)), eps)
    return mean, invstd


@triton.jit(do_not_specialize_on_alignment=_VECTORS)
def normalize_kernel(
    x: Value,
    residual: Value,
    y: Value,
    mask: Value,
    stats: Value,
    weight: Value,
    bias: Value,
    running_mean: Value,
    running_var: Value,
    eps: tl.float64,
    slope: tl.float64,
    ACTIVATION: tl.constexpr,
    sizes: Value,
    residual_strides: Value,
    VIEW: tl.constexpr,
    RESIDUAL: tl.constexpr,
) -> None:
    """A program reads and writes its strip once.

    Given running statistics it uses those, and copies them to `stats` for backward. Otherwise it reads
    `stats`.
    """
    strip = strips.strip_of(sizes, VIEW, True)
    sources = stats, running_mean, running_var
    mean, invstd = _statistics(sources, strip.channel, strip.channels, eps)
    factors = strips.affine(weight, bias, strip.channel, mean, invstd)
    next_factors = factors
    if VIEW.kind == strips.ROUNDED:
        following = strips.next_channel(strip)
        next_mean, next_invstd = _statistics(sources, following, strip.channels, eps)
        next_factors = strips.affine(weight, bias, following, next_mean, next_invstd)
    tensors = x, residual, residual_strides, y, mask
    _normalize_strip(tensors, strip, factors, next_factors, slope, ACTIVATION, VIEW, RESIDUAL)

    if running_mean is not None and stats is not None:
        once = strip.exists & (strip.slot == 0)
        tl.store(stats + strip.channel, mean, once)
        tl.store(stats + strip.channels + strip.channel, invstd, once)
        tl.store(stats + 2 * strip.channels + strip.channel, tl.zeros_like(mean), once)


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
    invstd = statistics.publish(
        stats, running_mean, running_var, strip.channel, strip.exists, strip.channels, moments, momentum, eps
    )
    factors = strips.affine(weight, bias, strip.channel, moments[1], invstd)
    tensors = x, residual, residual_strides, y, mask
    _normalize_strip(tensors, strip, factors, factors, slope, ACTIVATION, VIEW, RESIDUAL)
    statistics.raise_counter(counter)
