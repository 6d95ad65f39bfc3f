"""The kernels of batch norm's backward pass.

With `dz` the gradient before the activation and `xhat = (x - mean) * invstd`:

    grad_bias = sum(dz)    grad_weight = sum(dz * xhat)    grad_residual = dz
    grad_input = weight * invstd * (dz - mean(dz) - xhat * mean(dz * xhat))

where the two means are left out unless the statistics came from the batch.
"""

import triton
import triton.language as tl

from .. import tiles
from ..positional import Value
from . import partials as slotted
from . import strips
from .activation import chain

_VECTORS = ["weight", "bias"]


@triton.jit
def _factors(stats: Value, weight: Value, bias: Value, channel: Value, channels: Value) -> Value:
    invstd = tl.load(stats + channels + channel)
    return strips.affine(weight, bias, channel, tl.load(stats + channel), invstd)


@triton.jit
def _all_factors(sources: Value, strip: Value, VIEW: tl.constexpr) -> Value:
    """Return the factors of the strip's table, and with `partials`, `sum(dz)` and `sum(dz * xhat)`."""
    stats, weight, bias, means, partials, slots = sources
    channel = strip.table
    factors = _factors(stats, weight, bias, channel, strip.channels)
    invstd = tl.load(stats + strip.channels + channel)
    sums = tl.zeros_like(invstd), tl.zeros_like(invstd)
    if partials is not None:
        fields = slotted.load(partials, slots, strip, 2, VIEW)
        sums = tl.sum(fields[0], 1), tl.sum(fields[1], 1) * invstd
        share = 1 / (strip.numel // strip.channels).to(invstd.dtype)
        factors += (sums[0] * share, sums[1] * share * invstd)
    elif means is not None:
        factors += (tl.load(means + channel), tl.load(means + strip.channels + channel) * invstd)
    return factors, sums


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
    return strips.sum_tile(strip, sum_dz, VIEW), strips.sum_tile(strip, sum_dz_centred, VIEW)


@triton.jit
def _store_parameter_gradients(
    grad_weight: Value, grad_bias: Value, channel: Value, exists: Value, sum_dz: Value, sum_dz_xhat: Value
) -> None:
    if grad_weight is not None:
        tl.store(grad_weight + channel, sum_dz_xhat.to(grad_weight.dtype.element_ty), exists)
    if grad_bias is not None:
        tl.store(grad_bias + channel, sum_dz.to(grad_bias.dtype.element_ty), exists)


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
    earlier_partials: Value,
    grad_input: Value,
    grad_residual: Value,
    grad_weight: Value,
    grad_bias: Value,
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
    """A program reads its strip once, and writes whichever of the gradients and `partials` are given.

    In training, `grad_input` needs the two means. They are given, or else every program adds up the few
    `earlier_partials` of its own channels, and one strip of each writes the parameters' gradients.
    """
    strip = strips.strip_of(sizes, VIEW, partials is None)
    sources = stats, weight, bias, means, earlier_partials, slots
    table_factors, totals = _all_factors(sources, strip, VIEW)
    factors, next_factors = strips.per_column(strip, table_factors, VIEW)
    if earlier_partials is not None:
        if strips.is_last(strip):
            _store_parameter_gradients(grad_weight, grad_bias, strip.table, strip.leads, totals[0], totals[1])
    inputs = grad_output, grad_strides, x, residual, residual_strides, gate
    sums = _pass(
        inputs, grad_input, grad_residual, strip, factors, next_factors, slope,
        ACTIVATION, VIEW, GRAD, RESIDUAL, partials is not None,
    )  # fmt: skip
    if partials is not None:
        if VIEW.kind == strips.GROUPED:
            sums = [tl.sum(strips.by_channel(strip, field, VIEW), 1) for field in sums]
        slotted.store(partials, slots, strip, sums, VIEW)


@triton.jit
def sum_kernel(
    partials: Value,
    merged: Value,
    stats: Value,
    means: Value,
    grad_weight: Value,
    grad_bias: Value,
    sizes: Value,
    TILE: tl.constexpr,
) -> None:
    """A program adds a run of slots of a few channels: `partials[2, slots, C]` into `merged[2, parts, C]`.

    Without `merged` it adds all the slots, and writes whichever of the means and gradients are given.
    """
    share = slotted.share_of(sizes, TILE)
    channel, exists, channels = share.channel, share.exists, share.channels
    dz = tiles.zeros(partials, TILE.channels, TILE.pixels)
    dz_centred = dz
    for first in range(share.start, share.stop, TILE.pixels):
        slot = first + tl.arange(0, TILE.pixels)
        mask = exists[:, None] & (slot < share.stop)[None, :]
        partial = partials + channel[:, None] + (slot * channels)[None, :]
        fields = [tl.load(partial + field * share.slots * channels, mask, other=0.0) for field in (0, 1)]
        dz, dz_centred = dz + fields[0], dz_centred + fields[1]
    sum_dz, sum_dz_centred = tl.sum(dz, 1), tl.sum(dz_centred, 1)
    if merged is not None:
        tl.store(merged + share.part * channels + channel, sum_dz, exists)
        tl.store(merged + (share.parts + share.part) * channels + channel, sum_dz_centred, exists)
    else:
        sum_dz_xhat = sum_dz_centred * tl.load(stats + channels + channel, exists, other=0.0)
        count = tl.load(stats + channels + channels + channel, exists, other=1.0)
        _store_parameter_gradients(grad_weight, grad_bias, channel, exists, sum_dz, sum_dz_xhat)
        if means is not None:
            tl.store(means + channel, sum_dz / count, exists)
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
    factors = _factors(stats, weight, bias, strip.channel, strip.channels)
    inputs = grad_output, grad_strides, x, residual, residual_strides, gate
    sums = _pass(
        inputs, None if TWO_PASSES else grad_input, grad_residual, strip, factors, factors, slope,
        ACTIVATION, VIEW, GRAD, RESIDUAL, True,
    )  # fmt: skip
    invstd = tl.load(stats + strip.channels + strip.channel)
    sum_dz_xhat = sums[1] * invstd
    _store_parameter_gradients(grad_weight, grad_bias, strip.channel, strip.exists, sums[0], sum_dz_xhat)
    if TWO_PASSES:
        factors += (sums[0] / strip.rows, sum_dz_xhat / strip.rows * invstd)
        _pass(
            inputs, grad_input, None, strip, factors, factors, slope, ACTIVATION, VIEW, GRAD, RESIDUAL, False
        )
