"""The kernel that reads the output's gradient.

`dz` is the gradient of the norm's own result, as `../../batch_norm/kernels/backward.py` derives it, and
`xhat = (x - mean) * invstd`. The first sweep takes `sum(dz)` and `sum(dz * xhat)` of each plane. Added up
over the images, those are the gradients of the bias and of the weight. Multiplied by the weight and added up
over a group, they are its two *group sums*. With means taken over the group:

    grad_input = invstd * (weight * dz - mean(weight * dz) - xhat * mean(weight * dz * xhat))   in training
    grad_input = invstd * weight * dz                                                           in evaluation
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...annotations import Fields, Float, Int, Pointer, Tile, Tiles
from ...batch_norm.kernels.activation import backward_unless_flat, is_flat, slope_gradient
from ...planes import sums
from ...planes.arguments import ImageStrides, PlaneDivisors, PlaneSizes, TableSizes
from ...planes.bit_mask import where_bits
from ...planes.memory import finish_load, load_tile, per_element, start_load, store_tile
from ...planes.strip import PlaneStrip, locate_strip, locate_tile
from .factors import ANY_ALIGNMENT, Parameters, PlaneFactors, load_per_group, plane_factors
from .groups import GroupSizes, decode_grouping, sum_of_group
from .partials import ParameterPointers, groups_of_strip, merge_sums, per_plane, write_parameter_gradients


class _Inputs(NamedTuple):
    grad_output: Pointer
    grad_strides: ImageStrides
    x: Pointer
    residual: Pointer  # given only to recompute the activation
    residual_strides: ImageStrides
    passed: Pointer  # shows where ReLU let its input through: the ReLU mask, or else y. None to recompute.
    slope: Float
    own: PlaneFactors
    following: PlaneFactors  # of `PlaneStrip.next_planes`


class _Correction(NamedTuple):
    """What training subtracts from `dz * scale`: `constant + (x - mean) * of_centred`."""

    constant: Tile
    of_centred: Tile


@triton.jit
def _correction(totals: Tiles, share: Tile, invstd: Tile) -> _Correction:
    """`totals * share` are the group's two means, times `invstd`."""
    dz, dz_xhat = totals
    return _Correction(constant=dz * share, of_centred=dz_xhat * share * invstd)


@triton.jit
def _sweep(
    inputs: _Inputs,
    strip: PlaneStrip,
    correction: _Correction,
    next_correction: _Correction,
    grad_input: Pointer,
    grad_residual: Pointer,
    SUM: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
) -> Tiles:
    """Read a strip once, and write the gradients that are given. The corrections may be None.

    With SUM, return each plane's `sum(dz)`, `sum(dz * (x - mean))` and gradient of PReLU's slope. The
    compiler drops those that go unused. Without, start from the last tile, which is still in cache.
    """
    SELECT: tl.constexpr = TILE.padded and (grad_input is not None or grad_residual is not None)
    dz_total = sums.zero_sum(inputs.x, TILE)
    dz_centred_total, slope_total = dz_total, dz_total
    for iteration in range(strip.tile_count):
        at = locate_tile(strip, iteration if SUM else strip.tile_count - 1 - iteration, TILE)
        factors = PlaneFactors(*per_element(inputs.own, inputs.following, at, SELECT))
        dz = start_load(inputs.grad_output, inputs.grad_strides, strip, at, TILE)
        if inputs.residual is not None:
            addend = start_load(inputs.residual, inputs.residual_strides, strip, at, TILE)
        centred = load_tile(inputs.x, at, TILE) - factors.mean
        dz = finish_load(dz, TILE)

        if inputs.passed is not None:
            if inputs.passed.dtype.element_ty == tl.uint8:
                dz = where_bits(inputs.passed, strip, at, dz, TILE)
            else:  # ReLU's output is positive exactly where its input is.
                dz = tl.where(is_flat(load_tile(inputs.passed, at, TILE), ACTIVATION), 0.0, dz)
        elif ACTIVATION is not None:
            v = centred * factors.scale + factors.shift
            if inputs.residual is not None:
                v += finish_load(addend, TILE)
            if SUM and ACTIVATION == "prelu":
                slope_total = sums.add_products(slope_total, slope_gradient(dz, v), 1.0, at.summed)
            slope = factors.slope if ACTIVATION == "prelu" else inputs.slope
            dz = tl.where(is_flat(v, ACTIVATION), 0.0, backward_unless_flat(dz, v, slope, ACTIVATION))

        if grad_residual is not None:
            store_tile(grad_residual, at, dz, TILE)
        if grad_input is not None:
            grad = dz * factors.scale
            if correction is not None:
                constant, of_centred = per_element(correction, next_correction, at, SELECT)
                grad -= constant + centred * of_centred
            store_tile(grad_input, at, grad, TILE)
        if SUM:
            dz_total = sums.add_products(dz_total, dz, 1.0, at.summed)
            dz_centred_total = sums.add_products(dz_centred_total, dz, centred, at.summed)
    return [sums.sum_of_planes(total) for total in (dz_total, dz_centred_total, slope_total)]


@triton.jit(do_not_specialize_on_alignment=ANY_ALIGNMENT)
def group_gradient_kernel(
    grad_output: Pointer,
    x: Pointer,
    residual: Pointer,
    passed: Pointer,
    stats: Pointer,
    group_sums: Pointer,
    earlier_partials: Pointer,
    weight: Pointer,
    bias: Pointer,
    slopes: Pointer,
    grad_input: Pointer,
    grad_residual: Pointer,
    grad_weight: Pointer,
    grad_bias: Pointer,
    grad_slopes: Pointer,
    partials: Pointer,
    slope_stride: Int,
    grad_strides: ImageStrides,
    residual_strides: ImageStrides,
    slope: tl.float64,
    ACTIVATION: tl.constexpr,
    SUM_SLOPES: tl.constexpr,
    channel_sizes: TableSizes,
    CHANNEL_TILE: tl.constexpr,
    group_sizes: GroupSizes,
    group_size: Fields,
    GROUPS: tl.constexpr,
    MERGE_TILE: tl.constexpr,
    sizes: PlaneSizes,
    divisors: PlaneDivisors,
    TILE: tl.constexpr,
) -> None:
    """A program reads its strip once, and writes whichever of `grad_input` and `grad_residual` are given.

    - With `partials[field, split, plane]` it writes its planes' two sums, and with SUM_SLOPES a third.
    - With `group_sums[2, group]` it is training's second sweep.
    - So it is with `earlier_partials`, which every program merges for its own groups. Afterwards the first
      programs also add up those of a few channels each, for the parameters' gradients.
    - With GROUPS, the strip holds whole groups, and the program reads it twice to do both sweeps.
    """
    SECOND: tl.constexpr = group_sums is not None or earlier_partials is not None
    grouping = decode_grouping(group_sizes, group_size, TILE)
    strip = locate_strip(
        sizes, divisors, TILE, REVERSE=SECOND, width=grouping.strip_planes if GROUPS else None
    )
    parameters = Parameters(weight, bias, slopes, slope_stride)
    mean, invstd = load_per_group(stats, strip.planes, grouping)
    next_mean, next_invstd = load_per_group(stats, strip.next_planes, grouping)
    own = plane_factors(parameters, strip.planes, mean, invstd)
    following = plane_factors(parameters, strip.next_planes, next_mean, next_invstd)
    inputs = _Inputs(grad_output, grad_strides, x, residual, residual_strides, passed, slope, own, following)
    inverse_count = 1 / (grouping.size.size * strip.plane_size).to(invstd.dtype)

    if group_sums is not None:
        totals = load_per_group(group_sums, strip.planes, grouping)
        next_totals = load_per_group(group_sums, strip.next_planes, grouping)
    elif earlier_partials is not None:
        groups = groups_of_strip(strip, grouping, MERGE_TILE)
        merged = merge_sums(earlier_partials, weight, groups, grouping.size, strip.channel_count, MERGE_TILE)
        totals = per_plane(merged, strip, strip.planes, grouping)
        next_totals = per_plane(merged, strip, strip.next_planes, grouping)
    else:
        dz, dz_centred, slope_sum = _sweep(
            inputs,
            strip,
            correction=None,
            next_correction=None,
            grad_input=None if GROUPS else grad_input,
            grad_residual=None if GROUPS else grad_residual,
            SUM=GROUPS > 0 or partials is not None,
            ACTIVATION=ACTIVATION,
            TILE=TILE,
        )
        dz_xhat = dz_centred * invstd
        if GROUPS:  # `scale` is `weight * invstd`, so these totals already have the latter.
            totals = [sum_of_group(total * own.scale, grouping, TILE, GROUPS) for total in (dz, dz_xhat)]
            next_totals = totals  # Such a strip is never padded.

    if SECOND or GROUPS > 0:
        _sweep(
            inputs,
            strip,
            _correction(totals, inverse_count if GROUPS else inverse_count * invstd, invstd),
            _correction(next_totals, inverse_count * next_invstd, next_invstd),
            grad_input,
            grad_residual,
            SUM=False,
            ACTIVATION=ACTIVATION,
            TILE=TILE,
        )
    # With no store between the two sweeps, the compiler reuses the loads and the dz of a strip of one tile.
    if partials is not None:
        sums.store_sums(partials, strip, (dz, dz_xhat, slope_sum) if SUM_SLOPES else (dz, dz_xhat))
    if CHANNEL_TILE is not None:
        grads = ParameterPointers(grad_weight, grad_bias, grad_slopes)
        tile_count = (strip.channel_count + CHANNEL_TILE.columns - 1) // CHANNEL_TILE.columns
        for index in range(tl.program_id(0), tile_count, tl.num_programs(0)):
            channels = sums.locate_columns(channel_sizes, CHANNEL_TILE, index)
            write_parameter_gradients(earlier_partials, grads, channels, CHANNEL_TILE)
