"""The kernels that read the output's gradient.

`z` is the activation's input, and `dz` its gradient. With `xhat = (x - mean) * invstd`, and sums and means
taken over each channel:

    grad_residual = dz
    grad_bias     = sum(dz)
    grad_weight   = sum(dz * xhat)
    grad_input    = weight * invstd * (dz - mean(dz) - xhat * mean(dz * xhat))     in training
    grad_input    = weight * invstd * dz                                           in evaluation

So in training, `grad_input` has to wait for the sums, and takes a second sweep.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import tiles
from ...annotations import Float, Int, Pointer, Tile
from ...matrix import Strides
from ..arguments import StripDivisors, StripSizes
from .activation import activation_backward
from .addressing import locate_tile
from .bit_mask import apply_relu_mask
from .column_sums import group_by_channel, sum_columns
from .factors import ColumnFactors, Factors, load_factors, per_column, per_element
from .memory import load_strided_tile, load_tile, store_tile
from .merge_sums import ParameterGradients, Sums, store_parameter_gradients
from .partials import load_partials, store_partials
from .strip import PADDED_COLUMN_MAJOR, PADDED_ROW_MAJOR, Strip, in_last_split, locate_strip

# These may be slices of one flat buffer. Their alignment gains nothing, so it must not select a variant.
_ANY_ALIGNMENT = ["weight", "bias"]


class _BackwardInputs(NamedTuple):
    grad_output: Pointer
    grad_strides: Strides
    x: Pointer  # None if nothing depends on it
    residual: Pointer  # given only to recompute the activation
    residual_strides: Strides
    gate: Pointer  # shows where ReLU let its input through: the ReLU mask, or else y. None to recompute.
    slope: Float


class _TrainingFactors(NamedTuple):
    """`Factors`, and two more: `grad_input = (dz - mean_dz - (x - mean) * projection) * scale`."""

    mean: Tile
    scale: Tile
    shift: Tile
    mean_dz: Tile
    projection: Tile  # mean(dz * xhat) * invstd


@triton.jit
def _load_forward_factors(stats: Pointer, weight: Pointer, bias: Pointer, strip: Strip) -> Factors:
    channel = strip.factor_channel
    invstd = tl.load(stats + strip.channel_count + channel)
    return load_factors(weight, bias, channel, mean=tl.load(stats + channel), invstd=invstd)


@triton.jit
def _backward_strip(
    inputs: _BackwardInputs,
    strip: Strip,
    column_factors: ColumnFactors,
    grad_input: Pointer,
    grad_residual: Pointer,
    SUM: tl.constexpr,
    SUBTRACT_MEANS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
    GRAD_ACCESS: tl.constexpr,
    RESIDUAL_ACCESS: tl.constexpr,
) -> Sums:
    """Read a strip once, and write the gradients that are given. The result means something only with SUM.

    With SUBTRACT_MEANS the factors are `_TrainingFactors`, and otherwise `Factors`. A sweep that does not sum
    starts from the last tile, which the sweep that sums has left in L2.
    """
    dz_total = tiles.zeros(inputs.grad_output, TILE.columns, TILE.rows)
    dz_centred_total = dz_total
    tile_count = (strip.stop_row - strip.start_row + TILE.rows - 1) // TILE.rows
    for iteration in range(tile_count):
        tile_index = iteration if SUM else tile_count - 1 - iteration
        at = locate_tile(strip, strip.start_row + tile_index * TILE.rows, TILE)
        if grad_input is None and grad_residual is None:
            # Nothing is written and sums leave the padding out, so it does not need the right factors.
            spread = [factor[:, None] for factor in column_factors.this_channel]
        else:
            spread = per_element(column_factors, at, TILE)
        if SUBTRACT_MEANS:
            mean, scale, shift, mean_dz, projection = spread
        else:
            mean, scale, shift = spread

        dz = load_strided_tile(inputs.grad_output, inputs.grad_strides, at, TILE, GRAD_ACCESS)
        if inputs.x is not None:
            centred = load_tile(inputs.x, at, TILE) - mean

        # Take the gradient back through the activation.
        if inputs.gate is not None:
            if inputs.gate.dtype.element_ty == tl.uint8:
                dz = apply_relu_mask(inputs.gate, strip, at, dz, TILE)
            else:  # ReLU's output is positive exactly where its input is, so y serves for z.
                dz = activation_backward(dz, load_tile(inputs.gate, at, TILE), inputs.slope, ACTIVATION)
        elif ACTIVATION is not None:
            z = centred * scale + shift
            if inputs.residual is not None:
                z += load_strided_tile(inputs.residual, inputs.residual_strides, at, TILE, RESIDUAL_ACCESS)
            dz = activation_backward(dz, z, inputs.slope, ACTIVATION)

        if grad_residual is not None:
            store_tile(grad_residual, at, dz, TILE)
        if grad_input is not None:
            unscaled = dz - mean_dz - centred * projection if SUBTRACT_MEANS else dz
            store_tile(grad_input, at, unscaled * scale, TILE)
        if SUM:
            if TILE.view == PADDED_COLUMN_MAJOR:  # In other views, dz is already zero where it is not summed.
                dz, centred = tl.where(at.summed, dz, 0.0), tl.where(at.summed, centred, 0.0)
            dz_total += dz
            dz_centred_total += dz * centred
    return Sums(sum_columns(strip, dz_total, TILE), sum_columns(strip, dz_centred_total, TILE))


@triton.jit(do_not_specialize_on_alignment=_ANY_ALIGNMENT)
def gradient_kernel(
    grad_output: Pointer,
    x: Pointer,
    residual: Pointer,
    gate: Pointer,
    stats: Pointer,
    weight: Pointer,
    bias: Pointer,
    means: Pointer,
    earlier_partials: Pointer,
    grad_input: Pointer,
    grad_residual: Pointer,
    grad_weight: Pointer,
    grad_bias: Pointer,
    partials: Pointer,
    slope: tl.float64,
    ACTIVATION: tl.constexpr,
    partial_count: Int,
    sizes: StripSizes,
    divisors: StripDivisors,
    grad_strides: Strides,
    residual_strides: Strides,
    TILE: tl.constexpr,
    GRAD_ACCESS: tl.constexpr,
    RESIDUAL_ACCESS: tl.constexpr,
) -> None:
    """A program reads its strip once, and writes whichever of `grad_input` and `grad_residual` are given.

    At most one of these three is given as well:

    - `partials`, in a first sweep. The program writes its columns' sums there.
    - `earlier_partials`, in training's second sweep. Every program adds up those of its own channels. The
      programs of the last split also write the parameters' gradients.
    - `means`, in the second sweep across processes. They are `mean(dz)` and `mean(dz * xhat)`, as `[2, C]`.
    """
    strip = locate_strip(sizes, divisors, TILE, REVERSE=partials is None)
    channel = strip.factor_channel
    factors = _load_forward_factors(stats, weight, bias, strip)
    invstd = tl.load(stats + strip.channel_count + channel)
    if earlier_partials is not None:
        loaded = Sums(*load_partials(earlier_partials, partial_count, strip, TILE, FIELDS=2))
        gradients = ParameterGradients(
            bias=tl.sum(loaded.dz, 1), weight=tl.sum(loaded.dz_centred, 1) * invstd
        )
        inverse_count = 1 / (strip.numel // strip.channel_count).to(invstd.dtype)
        mean_dz = gradients.bias * inverse_count
        projection = gradients.weight * inverse_count * invstd
    elif means is not None:
        mean_dz = tl.load(means + channel)
        projection = tl.load(means + strip.channel_count + channel) * invstd
    SUBTRACT_MEANS: tl.constexpr = earlier_partials is not None or means is not None
    if SUBTRACT_MEANS:
        training_factors = _TrainingFactors(factors.mean, factors.scale, factors.shift, mean_dz, projection)
        column_factors = per_column(strip, training_factors, TILE)
    else:
        column_factors = per_column(strip, factors, TILE)

    if earlier_partials is not None:
        if in_last_split(strip):
            store_parameter_gradients(
                grad_weight, grad_bias, gradients, channel=channel, mask=strip.writes_channel
            )

    sums = _backward_strip(
        _BackwardInputs(grad_output, grad_strides, x, residual, residual_strides, gate, slope),
        strip,
        column_factors,
        grad_input=grad_input,
        grad_residual=grad_residual,
        SUM=partials is not None,
        SUBTRACT_MEANS=SUBTRACT_MEANS,
        ACTIVATION=ACTIVATION,
        TILE=TILE,
        GRAD_ACCESS=GRAD_ACCESS,
        RESIDUAL_ACCESS=RESIDUAL_ACCESS,
    )
    if partials is not None:
        if TILE.view == PADDED_ROW_MAJOR:  # These are the sums of each vector. Add up those of each plane.
            sums = Sums(*[tl.sum(group_by_channel(strip, field, TILE), 1) for field in sums])
        store_partials(partials, partial_count, strip, sums, TILE)


@triton.jit(do_not_specialize_on_alignment=_ANY_ALIGNMENT)
def single_launch_backward_kernel(
    grad_output: Pointer,
    x: Pointer,
    residual: Pointer,
    gate: Pointer,
    stats: Pointer,
    weight: Pointer,
    bias: Pointer,
    grad_input: Pointer,
    grad_residual: Pointer,
    grad_weight: Pointer,
    grad_bias: Pointer,
    slope: tl.float64,
    ACTIVATION: tl.constexpr,
    TWO_SWEEPS: tl.constexpr,
    sizes: StripSizes,
    divisors: StripDivisors,
    grad_strides: Strides,
    residual_strides: Strides,
    TILE: tl.constexpr,
    GRAD_ACCESS: tl.constexpr,
    RESIDUAL_ACCESS: tl.constexpr,
) -> None:
    """A program owns whole channels. If `grad_input` needs the sums, it reads them twice."""
    strip = locate_strip(sizes, divisors, TILE, REVERSE=False)
    factors = _load_forward_factors(stats, weight, bias, strip)
    inputs = _BackwardInputs(grad_output, grad_strides, x, residual, residual_strides, gate, slope)
    sums = _backward_strip(
        inputs,
        strip,
        per_column(strip, factors, TILE),
        grad_input=None if TWO_SWEEPS else grad_input,
        grad_residual=grad_residual,
        SUM=True,
        SUBTRACT_MEANS=False,
        ACTIVATION=ACTIVATION,
        TILE=TILE,
        GRAD_ACCESS=GRAD_ACCESS,
        RESIDUAL_ACCESS=RESIDUAL_ACCESS,
    )
    invstd = tl.load(stats + strip.channel_count + strip.channel)
    gradients = ParameterGradients(weight=sums.dz_centred * invstd, bias=sums.dz)
    store_parameter_gradients(grad_weight, grad_bias, gradients, channel=strip.channel, mask=strip.in_matrix)

    if TWO_SWEEPS:
        # Each channel is one column, so its count is the number of rows.
        mean_dz = gradients.bias / strip.rows
        projection = gradients.weight / strip.rows * invstd
        training_factors = _TrainingFactors(factors.mean, factors.scale, factors.shift, mean_dz, projection)
        _backward_strip(
            inputs,
            strip,
            per_column(strip, training_factors, TILE),
            grad_input=grad_input,
            grad_residual=None,
            SUM=False,
            SUBTRACT_MEANS=True,
            ACTIVATION=ACTIVATION,
            TILE=TILE,
            GRAD_ACCESS=GRAD_ACCESS,
            RESIDUAL_ACCESS=RESIDUAL_ACCESS,
        )
