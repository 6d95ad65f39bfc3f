"""Backward's first sweep, which takes five sums of each plane.

The gradient reaches `a` along two paths: as `dv * factor`, and as `dmeans / (H * W)`. The second comes out of
the gate's network, so it is known only after this sweep has given that network the gate's gradient,
`sum(dv * a) * image_scale`. With `u` the derivative of an activation that comes first, and 1 without one:

    dz = (dv * factor + dmeans / (H * W)) * u

Batch norm needs each channel's sums of `dz` and of `dz * centred`. Those would take one more sweep. But
`dmeans` is the same all over a plane, so they follow from four more sums that this sweep can already take.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...annotations import Int, Pointer, Tile
from ...batch_norm.kernels.activation import activate, activation_backward, backward_unless_flat, is_flat
from ...planes import sums
from ...planes.arguments import ImageStrides, PlaneDivisors, PlaneSizes, TableSizes
from ...planes.bit_mask import where_bits
from ...planes.memory import load_strided_tile, load_tile, per_element, store_tile
from ...planes.strip import count_before, locate_strip, locate_tile
from .factors import ANY_ALIGNMENT, GatedFactors, GateTensors, NormTensors, load_gated_factors


class PlaneSums(NamedTuple):
    """The fields of `plane_sums[4, N, C]`."""

    gated: Tile  # sum(dv * u) * factor
    gated_centred: Tile  # sum(dv * u * centred) * factor
    u: Tile  # sum(u)
    u_centred: Tile  # sum(u * centred)


@triton.jit(do_not_specialize_on_alignment=ANY_ALIGNMENT)
def plane_sums_kernel(
    grad_output: Pointer,
    x: Pointer,
    residual: Pointer,
    relu_mask: Pointer,
    stats: Pointer,
    weight: Pointer,
    bias: Pointer,
    gate: Pointer,
    image_scale: Pointer,
    grad_v: Pointer,
    grad_gate: Pointer,
    plane_sums: Pointer,
    plane_factors: Pointer,
    image_scale_stride: Int,
    grad_strides: ImageStrides,
    residual_strides: ImageStrides,
    slope: tl.float64,
    ACTIVATION: tl.constexpr,
    ACTIVATION_FIRST: tl.constexpr,
    sizes: PlaneSizes,
    divisors: PlaneDivisors,
    TILE: tl.constexpr,
) -> None:
    """A program reads its strip once, and writes whichever of these are given:

    - `grad_v`, if an activation comes last. Its derivative comes from `relu_mask`, or else is recomputed.
    - Its rows of `grad_gate[split, plane]` and of `plane_sums[4, split, plane]`.
    - In the first split, `plane_factors`: each plane's `factor`, for the second sweep.

    Without `grad_output`, dv is zero.
    """
    strip = locate_strip(sizes, divisors, TILE, REVERSE=False)
    norm, gating = NormTensors(stats, weight, bias), GateTensors(gate, image_scale, image_scale_stride)
    own = load_gated_factors(norm, gating, strip, strip.planes, TILE)
    following = load_gated_factors(norm, gating, strip, strip.next_planes, TILE)
    RECOMPUTES_V: tl.constexpr = ACTIVATION is not None and not ACTIVATION_FIRST and relu_mask is None

    dv_a = sums.zero_sum(x, TILE)
    dv_u, dv_u_centred, u_total, u_centred = dv_a, dv_a, dv_a, dv_a
    for index in range(strip.tile_count):
        at = locate_tile(strip, index, TILE)
        factors = GatedFactors(*per_element(own, following, at, SELECT=TILE.padded and RECOMPUTES_V))
        centred = load_tile(x, at, TILE) - factors.mean
        if grad_output is None:
            dv = tl.zeros_like(centred)
        else:
            dv = load_strided_tile(grad_output, grad_strides, strip, at, TILE)

        # Take the gradient back through an activation that comes last.
        if relu_mask is not None:
            dv = where_bits(relu_mask, strip, at, dv, TILE)
        elif RECOMPUTES_V:
            v = (centred * factors.scale + factors.shift) * factors.factor
            if residual is not None:
                v += load_strided_tile(residual, residual_strides, strip, at, TILE)
            dv = activation_backward(dv, v, slope, ACTIVATION)
        if grad_v is not None:
            store_tile(grad_v, at, dv, TILE)

        passes = at.summed
        if ACTIVATION_FIRST:
            z = centred * factors.scale + factors.shift
            dv_a = sums.add_products(dv_a, dv, activate(z, slope, ACTIVATION), at.summed)
            passes &= ~is_flat(z, ACTIVATION)  # The other sums leave out the elements where u is 0.
            u = backward_unless_flat(tl.full(z.shape, 1, z.dtype), z, slope, ACTIVATION)
            u_total = sums.add_products(u_total, u, 1.0, passes)
        else:
            u = 1.0
        weighted = u * centred
        u_centred = sums.add_products(u_centred, weighted, 1.0, passes)
        dv_u = sums.add_products(dv_u, dv, u, passes)
        dv_u_centred = sums.add_products(dv_u_centred, dv, weighted, passes)

    # What only the results need is loaded now, so as to take no registers during the loop.
    own = load_gated_factors(norm, gating, strip, strip.planes, TILE)
    dv_u_sum, dv_u_centred_sum = sums.sum_of_planes(dv_u), sums.sum_of_planes(dv_u_centred)
    if ACTIVATION_FIRST:
        dv_a_sum, u_sum = sums.sum_of_planes(dv_a), sums.sum_of_planes(u_total)
    else:  # u is 1, and `a` is linear in `centred`.
        dv_a_sum = dv_u_centred_sum * own.scale + dv_u_sum * own.shift
        u_sum = count_before(strip, strip.tile_count, TILE).to(dv_u_sum.dtype)
    if grad_gate is not None:
        sums.store_sums(grad_gate, strip, (dv_a_sum * own.image_scale,))
    if plane_sums is not None:
        fields = PlaneSums(
            gated=dv_u_sum * own.factor,
            gated_centred=dv_u_centred_sum * own.factor,
            u=u_sum,
            u_centred=sums.sum_of_planes(u_centred),
        )
        sums.store_sums(plane_sums, strip, fields)
    if plane_factors is not None:
        tl.store(plane_factors + strip.planes.number, own.factor, strip.planes.exists & (strip.split == 0))


@triton.jit
def finish_plane_sums_kernel(
    gate_partials: Pointer,
    sum_partials: Pointer,
    grad_gate: Pointer,
    plane_sums: Pointer,
    sizes: TableSizes,
    TILE: tl.constexpr,
) -> None:
    """A program reads the partials of a few planes once, and writes whichever results are given."""
    planes = sums.locate_columns(sizes, TILE)
    if grad_gate is not None:
        (total,) = sums.add_up_rows(gate_partials, planes, TILE, FIELDS=1)
    if plane_sums is not None:
        sums.store_columns(plane_sums, planes, sums.add_up_rows(sum_partials, planes, TILE, FIELDS=4))
    if grad_gate is not None:
        tl.store(grad_gate + planes.number, total.to(grad_gate.dtype.element_ty), planes.exists)
