"""The kernels that read the output's gradient, `dy`.

`z` is the norm's own result, and `v` the activation's input. `dz` and `dv` are their gradients:

    activation last    v = z * image_scale + residual    dv = dy * activation'(v)    dz = dv * image_scale
    ACTIVATION_FIRST   v = z                             dv = dz = dy * image_scale * activation'(v)

With `xhat = (x - mean) * invstd`, and sums and means taken over each channel:

    grad_residual = dv                                                             with the activation last
    grad_bias     = sum(dz)
    grad_weight   = sum(dz * xhat)
    grad_slopes   = sum(v * the gradient of PReLU's output), where v is not positive
    grad_input    = weight * invstd * (dz - mean(dz) - xhat * mean(dz * xhat))     in training
    grad_input    = weight * invstd * dz                                           in evaluation

So in training, `grad_input` has to wait for the sums, and takes a second sweep. With no activation after the
add, the residual's gradient is `dy` itself, and no kernel writes it.
"""

import triton
import triton.language as tl

from ...annotations import Fields, Int, Pointer
from ...matrix import Strides
from ..arguments import StripDivisors, StripSizes
from .backward_strip import BackwardInputs, TrainingFactors, backward_strip
from .column_sums import group_by_channel
from .factors import Factors, load_factors, load_slopes, per_column
from .image_scale import ImageScale
from .merge_sums import parameter_gradients, store_if_wanted, store_parameter_gradients, sums_of
from .partials import load_partials, store_partials
from .strip import PADDED_ROW_MAJOR, Strip, in_last_split, locate_strip

# These may be slices of one flat buffer. Their alignment gains nothing, so it must not select a variant.
_ANY_ALIGNMENT = ["weight", "bias", "slopes", "image_scale"]


@triton.jit
def _load_forward_factors(stats: Pointer, weight: Pointer, bias: Pointer, strip: Strip) -> Factors:
    channel = strip.factor_channel
    invstd = tl.load(stats + strip.channel_count + channel)
    return load_factors(weight, bias, channel, mean=tl.load(stats + channel), invstd=invstd)


@triton.jit(do_not_specialize_on_alignment=_ANY_ALIGNMENT)
def gradient_kernel(
    grad_output: Pointer,
    x: Pointer,
    residual: Pointer,
    passed: Pointer,
    stats: Pointer,
    weight: Pointer,
    bias: Pointer,
    means: Pointer,
    earlier_partials: Pointer,
    grad_input: Pointer,
    grad_residual: Pointer,
    grad_weight: Pointer,
    grad_bias: Pointer,
    grad_slopes: Pointer,
    partials: Pointer,
    image_scale: Pointer,
    slopes: Pointer,
    slope_stride: Int,
    slope: tl.float64,
    ACTIVATION: tl.constexpr,
    ACTIVATION_FIRST: tl.constexpr,
    SUM_SLOPES: tl.constexpr,
    partial_count: Int,
    sizes: StripSizes,
    divisors: StripDivisors,
    grad_strides: Strides,
    residual_strides: Strides,
    last_scale: Int,
    image_size: Fields,
    TILE: tl.constexpr,
    GRAD_ACCESS: tl.constexpr,
    RESIDUAL_ACCESS: tl.constexpr,
    IMAGES_PER_RUN: tl.constexpr,
) -> None:
    """A program reads its strip once, and writes whichever of `grad_input` and `grad_residual` are given.

    At most one of these three is given as well:

    - `partials`, in a first sweep. The program writes its columns' sums there, and with SUM_SLOPES
      those for PReLU's slopes too.
    - `earlier_partials`, in training's second sweep. Every program adds up those of its own channels. The
      programs of the last split also write the parameters' gradients.
    - `means`, in the second sweep across processes. They are `mean(dz)` and `mean(dz * xhat)`, as `[2, C]`.
    """
    strip = locate_strip(sizes, divisors, TILE, REVERSE=partials is None)
    column_slopes = None if slopes is None else load_slopes(slopes, slope_stride, strip, TILE)
    channel = strip.factor_channel
    factors = _load_forward_factors(stats, weight, bias, strip)
    invstd = tl.load(stats + strip.channel_count + channel)
    if earlier_partials is not None:
        FIELDS: tl.constexpr = 2 if grad_slopes is None else 3
        loaded = load_partials(earlier_partials, partial_count, strip, TILE, FIELDS)
        merged = sums_of([tl.sum(field, 1) for field in loaded])
        gradients = parameter_gradients(merged, invstd)
        inverse_count = 1 / (strip.numel // strip.channel_count).to(invstd.dtype)
        mean_dz = gradients.bias * inverse_count
        projection = gradients.weight * inverse_count * invstd
    elif means is not None:
        mean_dz = tl.load(means + channel)
        projection = tl.load(means + strip.channel_count + channel) * invstd
    SUBTRACT_MEANS: tl.constexpr = earlier_partials is not None or means is not None
    if SUBTRACT_MEANS:
        training_factors = TrainingFactors(factors.mean, factors.scale, factors.shift, mean_dz, projection)
        column_factors = per_column(strip, training_factors, TILE)
    else:
        column_factors = per_column(strip, factors, TILE)

    if earlier_partials is not None:
        if in_last_split(strip):
            store_parameter_gradients(
                grad_weight, grad_bias, gradients, channel=channel, mask=strip.writes_channel
            )
            store_if_wanted(grad_slopes, merged.slope, channel=channel, mask=strip.writes_channel)

    sums = backward_strip(
        BackwardInputs(
            grad_output,
            grad_strides,
            x,
            residual,
            residual_strides,
            passed,
            slope,
            column_slopes,
            ImageScale(image_scale, last_scale, image_size),
        ),
        strip,
        column_factors,
        grad_input=grad_input,
        grad_residual=grad_residual,
        SUM=partials is not None,
        SUM_SLOPES=SUM_SLOPES,
        SUBTRACT_MEANS=SUBTRACT_MEANS,
        ACTIVATION=ACTIVATION,
        ACTIVATION_FIRST=ACTIVATION_FIRST,
        TILE=TILE,
        GRAD_ACCESS=GRAD_ACCESS,
        RESIDUAL_ACCESS=RESIDUAL_ACCESS,
        IMAGES_PER_RUN=IMAGES_PER_RUN,
    )
    if partials is not None:
        fields = sums if SUM_SLOPES else (sums.dz, sums.dz_centred)
        if TILE.view == PADDED_ROW_MAJOR:  # These are the sums of each vector. Add up those of each plane.
            fields = [tl.sum(group_by_channel(strip, field, TILE), 1) for field in fields]
        store_partials(partials, partial_count, strip, fields, TILE)


@triton.jit(do_not_specialize_on_alignment=_ANY_ALIGNMENT)
def single_launch_backward_kernel(
    grad_output: Pointer,
    x: Pointer,
    residual: Pointer,
    passed: Pointer,
    stats: Pointer,
    weight: Pointer,
    bias: Pointer,
    grad_input: Pointer,
    grad_residual: Pointer,
    grad_weight: Pointer,
    grad_bias: Pointer,
    grad_slopes: Pointer,
    image_scale: Pointer,
    slopes: Pointer,
    slope_stride: Int,
    slope: tl.float64,
    ACTIVATION: tl.constexpr,
    ACTIVATION_FIRST: tl.constexpr,
    TWO_SWEEPS: tl.constexpr,
    sizes: StripSizes,
    divisors: StripDivisors,
    grad_strides: Strides,
    residual_strides: Strides,
    last_scale: Int,
    image_size: Fields,
    TILE: tl.constexpr,
    GRAD_ACCESS: tl.constexpr,
    RESIDUAL_ACCESS: tl.constexpr,
    IMAGES_PER_RUN: tl.constexpr,
) -> None:
    """A program owns whole channels. If `grad_input` needs the sums, it reads them twice."""
    strip = locate_strip(sizes, divisors, TILE, REVERSE=False)
    column_slopes = None if slopes is None else load_slopes(slopes, slope_stride, strip, TILE)
    factors = _load_forward_factors(stats, weight, bias, strip)
    inputs = BackwardInputs(
        grad_output,
        grad_strides,
        x,
        residual,
        residual_strides,
        passed,
        slope,
        column_slopes,
        ImageScale(image_scale, last_scale, image_size),
    )
    sums = backward_strip(
        inputs,
        strip,
        per_column(strip, factors, TILE),
        grad_input=None if TWO_SWEEPS else grad_input,
        grad_residual=grad_residual,
        SUM=True,
        SUM_SLOPES=grad_slopes is not None,
        SUBTRACT_MEANS=False,
        ACTIVATION=ACTIVATION,
        ACTIVATION_FIRST=ACTIVATION_FIRST,
        TILE=TILE,
        GRAD_ACCESS=GRAD_ACCESS,
        RESIDUAL_ACCESS=RESIDUAL_ACCESS,
        IMAGES_PER_RUN=IMAGES_PER_RUN,
    )
    invstd = tl.load(stats + strip.channel_count + strip.channel)
    gradients = parameter_gradients(sums, invstd)
    store_parameter_gradients(grad_weight, grad_bias, gradients, channel=strip.channel, mask=strip.in_matrix)
    store_if_wanted(grad_slopes, sums.slope, channel=strip.channel, mask=strip.in_matrix)

    if TWO_SWEEPS:
        # Each channel is one column, so its count is the number of rows.
        mean_dz = gradients.bias / strip.rows
        projection = gradients.weight / strip.rows * invstd
        training_factors = TrainingFactors(factors.mean, factors.scale, factors.shift, mean_dz, projection)
        backward_strip(
            inputs,
            strip,
            per_column(strip, training_factors, TILE),
            grad_input=grad_input,
            grad_residual=None,
            SUM=False,
            SUM_SLOPES=False,
            SUBTRACT_MEANS=True,
            ACTIVATION=ACTIVATION,
            ACTIVATION_FIRST=ACTIVATION_FIRST,
            TILE=TILE,
            GRAD_ACCESS=GRAD_ACCESS,
            RESIDUAL_ACCESS=RESIDUAL_ACCESS,
            IMAGES_PER_RUN=IMAGES_PER_RUN,
        )
