"""The kernel that writes y."""

import triton
import triton.language as tl

from ...annotations import Int, Pointer
from ...batch_norm.kernels.activation import activate
from ...planes.arguments import ImageStrides, PlaneDivisors, PlaneSizes
from ...planes.bit_mask import store_bits
from ...planes.memory import load_strided_tile, load_tile, per_element, store_tile
from ...planes.strip import locate_strip, locate_tile
from .factors import ANY_ALIGNMENT, GatedFactors, GateTensors, NormTensors, load_gated_factors


@triton.jit(do_not_specialize_on_alignment=ANY_ALIGNMENT)
def excite_kernel(
    x: Pointer,
    residual: Pointer,
    y: Pointer,
    relu_mask: Pointer,
    stats: Pointer,
    weight: Pointer,
    bias: Pointer,
    gate: Pointer,
    image_scale: Pointer,
    image_scale_stride: Int,
    residual_strides: ImageStrides,
    slope: tl.float64,
    ACTIVATION: tl.constexpr,
    ACTIVATION_FIRST: tl.constexpr,
    sizes: PlaneSizes,
    divisors: PlaneDivisors,
    TILE: tl.constexpr,
) -> None:
    """A program reads and writes its strip once.

    Squeeze took the strips from last to first, and the tiles of each from first to last. This sweep goes the
    other way in both, so that it starts with what is still in L2.
    """
    strip = locate_strip(sizes, divisors, TILE, REVERSE=False)
    norm, gating = NormTensors(stats, weight, bias), GateTensors(gate, image_scale, image_scale_stride)
    own = load_gated_factors(norm, gating, strip, strip.planes, TILE)
    following = load_gated_factors(norm, gating, strip, strip.next_planes, TILE)

    for index in range(strip.tile_count - 1, -1, -1):
        at = locate_tile(strip, index, TILE)
        factors = GatedFactors(*per_element(own, following, at, SELECT=TILE.padded))
        z = (load_tile(x, at, TILE) - factors.mean) * factors.scale + factors.shift
        v = (activate(z, slope, ACTIVATION) if ACTIVATION_FIRST else z) * factors.factor
        if residual is not None:
            v += load_strided_tile(residual, residual_strides, strip, at, TILE)
        store_tile(y, at, v if ACTIVATION_FIRST else activate(v, slope, ACTIVATION), TILE)
        if relu_mask is not None:
            store_bits(relu_mask, strip, at, ~(v <= 0), TILE)  # Unlike `v > 0`, this lets NaN through.
