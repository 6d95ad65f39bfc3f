"""The kernels of batch norm's backward pass.

With `dz` the gradient before the activation and `xhat = (x - mean) * invstd`:

    grad_bias = sum(dz)    grad_weight = sum(dz * xhat)    grad_residual = dz
    grad_input = weight * invstd * (dz - mean(dz) - xhat * mean(dz * xhat))

where the two means are left out unless the statistics came from the batch.
"""

import triton
import triton.language as tl

from .. import tiles
from ..tiles import Value
from . import strips
from .activation import chain

_VECTORS = ["weight", "bias"]


@triton.jit
def _factors(
    stats: Value, weight: Value, bias: Value, means: Value, channel: Value, channels: Value
) -> Value:
    invstd = tl.load(stats + channels + channel)
    factors = strips.affine(weight, bias, channel, tl.load(stats + channel), invstd)
    if means is not None:
        factors += (tl.load(means + channel), tl.load(means + channels + channel) * invstd)
    return factors


@triton.jit
def _pass(
    inputs: Value,
    grad_input: Value,
    grad_residual: Value,
    strip: Value,
    factors: Value,
    next_factors: Value,
    slope: Value,
    ACTIVATION: tl.constexpr,
    VIEW: tl.constexpr,
    GRAD: tl.constexpr,
    RESIDUAL: tl.constexpr,
    SUM: tl.constexpr,
) -> Value:
    """Walk a strip once, and write the gradients that are given. With SUM, return each column's sums.

    `factors` are mean, scale and shift, and then the two means if they apply. A pass that does not sum
    walks from the end, which the summing pass has left in L2.
    """
    grad_output, grad_strides, x, residual, residual_strides, gate = inputs
    sum_dz = tiles.zeros(grad_output, VIEW.columns, VIEW.rows)
    sum_dz_centred = sum_dz
    steps = (strip.stop - strip.start + VIEW.rows - 1) // VIEW.rows
    for step in range(steps):
        row = strip.start + (step if SUM else steps - 1 - step) * VIEW.rows
        at = strips.place(strip, row, VIEW, 1)
        if grad_input is None and grad_residual is None:
            spread = [factor[:, None] for factor in factors]
        else:
            spread = strips.per_element(factors, next_factors, at, VIEW)

        dz = strips.load_other(grad_output, grad_strides, at, VIEW, GRAD)
        if x is not None:
            centred = strips.load(x, at, VIEW) - spread[0]
        if gate is not None:
            if gate.dtype.element_ty == tl.uint8:
                dz = strips.apply_mask(gate, strip, row, at, dz, VIEW)
            else:
                dz = chain(dz, strips.load(gate, at, VIEW), slope, ACTIVATION)
        elif ACTIVATION is not None:
            z = centred * spread[1] + spread[2]
            if residual is not None:
                z += strips.load_other(residual, residual_strides, at, VIEW, RESIDUAL)
            dz = chain(dz, z, slope, ACTIVATION)

        if grad_residual is not None:
            strips.store(grad_residual, at, dz, VIEW)
        if grad_input is not None:
            if len(factors) == 3:
                strips.store(grad_input, at, dz * spread[1], VIEW)
            else:
                strips.store(grad_input, at, (dz - spread[3] - centred * spread[4]) * spread[1], VIEW)
        if SUM:
            if VIEW.kind == strips.ROUNDED:  # Elsewhere, dz is zero outside the channel.
                dz, centred = tl.where(at.own, dz, 0.0), tl.where(at.own, centred, 0.0)
            sum_dz += dz
            sum_dz_centred += dz * centred
    return tl.sum(sum_dz, 1), tl.sum(sum_dz_centred, 1)


@triton.jit
def _finish(
    sums: Value,
    stats: Value,
    grad_weight: Value,
    grad_bias: Value,
    channel: Value,
    exists: Value,
    channels: Value,
) -> Value:
    """Write these channels' parameter gradients. Return `sum(dz * xhat)` and their inverse deviations."""
    invstd = tl.load(stats + channels + channel, exists, other=0.0)
    sum_dz_xhat = sums[1] * invstd
    if grad_weight is not None:
        tl.store(grad_weight + channel, sum_dz_xhat.to(grad_weight.dtype.element_ty), exists)
    if grad_bias is not None:
        tl.store(grad_bias + channel, sums[0].to(grad_bias.dtype.element_ty), exists)
    return sum_dz_xhat, invstd


@triton.jit(do_not_specialize_on_alignment=_VECTORS)
def gradient_kernel(
    grad_output: Value,
    x: Value,
    residual: Value,
    gate: Value,
    stats: Value,
    weight: Value,
    bias: Value,
    means: Value,
    grad_input: Value,
    grad_residual: Value,
    partials: Value,
    slope: tl.float64,
    ACTIVATION: tl.constexpr,
    slots: Value,
    sizes: Value,
    grad_strides: Value,
    residual_strides: Value,
    VIEW: tl.constexpr,
    GRAD: tl.constexpr,
    RESIDUAL: tl.constexpr,
) -> None:
    """A program reads its strip once, and writes whichever of the gradients and `partials` are given."""
    strip = strips.strip_of(sizes, VIEW, partials is None)
    factors = _factors(stats, weight, bias, means, strip.channel, strip.channels)
    next_factors = factors
    if VIEW.kind == strips.ROUNDED:
        next_factors = _factors(stats, weight, bias, means, strips.next_channel(strip), strip.channels)
    inputs = grad_output, grad_strides, x, residual, residual_strides, gate
    sums = _pass(
        inputs, grad_input, grad_residual, strip, factors, next_factors, slope,
        ACTIVATION, VIEW, GRAD, RESIDUAL, partials is not None,
    )  # fmt: skip
    if partials is not None:
        strips.store_partials(partials, slots, strip, sums, VIEW)


@triton.jit
def sum_kernel(
    partials: Value,
    stats: Value,
    means: Value,
    grad_weight: Value,
    grad_bias: Value,
    sizes: Value,
    TILE: tl.constexpr,
) -> None:
    """A program adds up `partials[2, C, slots]` for a few channels, reading each once."""
    channels, slots = tiles.reveal(sizes, TILE.wide)
    channel, exists = tiles.channels_at(tl.program_id(0).to(channels.dtype) * TILE.channels, channels, TILE)
    sum_dz = tiles.zeros(partials, TILE.channels, TILE.pixels)
    sum_dz_centred = sum_dz
    for first in range(0, slots, TILE.pixels):
        slot = first + tl.arange(0, TILE.pixels)
        mask = exists[:, None] & (slot < slots)[None, :]
        partial = partials + (channel * slots)[:, None] + slot[None, :]
        sum_dz += tl.load(partial, mask, other=0.0)
        sum_dz_centred += tl.load(partial + channels * slots, mask, other=0.0)
    sums = tl.sum(sum_dz, 1), tl.sum(sum_dz_centred, 1)
    sum_dz_xhat, _ = _finish(sums, stats, grad_weight, grad_bias, channel, exists, channels)
    if means is not None:
        count = tl.load(stats + channels + channels + channel, exists, other=1.0)
        tl.store(means + channel, sums[0] / count, exists)
        tl.store(means + channels + channel, sum_dz_xhat / count, exists)


@triton.jit(do_not_specialize_on_alignment=_VECTORS)
def fused_backward_kernel(
    grad_output: Value,
    x: Value,
    residual: Value,
    gate: Value,
    stats: Value,
    weight: Value,
    bias: Value,
    grad_input: Value,
    grad_residual: Value,
    grad_weight: Value,
    grad_bias: Value,
    slope: tl.float64,
    ACTIVATION: tl.constexpr,
    TWO_PASSES: tl.constexpr,
    sizes: Value,
    grad_strides: Value,
    residual_strides: Value,
    VIEW: tl.constexpr,
    GRAD: tl.constexpr,
    RESIDUAL: tl.constexpr,
) -> None:
    """A program owns whole channels of a small layer. If `grad_input` needs the sums, it reads them twice."""
    strip = strips.strip_of(sizes, VIEW, False)
    factors = _factors(stats, weight, bias, None, strip.channel, strip.channels)
    inputs = grad_output, grad_strides, x, residual, residual_strides, gate
    sums = _pass(
        inputs, None if TWO_PASSES else grad_input, grad_residual, strip, factors, factors, slope,
        ACTIVATION, VIEW, GRAD, RESIDUAL, True,
    )  # fmt: skip
    sum_dz_xhat, invstd = _finish(
        sums, stats, grad_weight, grad_bias, strip.channel, strip.exists, strip.channels
    )
    if TWO_PASSES:
        factors += (sums[0] / strip.rows, sum_dz_xhat / strip.rows * invstd)
        _pass(
            inputs, grad_input, None, strip, factors, factors, slope, ACTIVATION, VIEW, GRAD, RESIDUAL, False
        )
