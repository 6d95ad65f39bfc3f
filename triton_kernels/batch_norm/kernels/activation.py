"""The fused activations and their derivatives.

They clamp with `tl.where`, which passes NaN on as torch does. A plain `tl.maximum` would replace it.

`slope` is one number for "leaky_relu". For "prelu" it is each element's, in a shape that broadcasts over `z`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...annotations import Float, Mask, Tile, Tiles
from ...tiles import INTERPRETED, LOG2_E

_SQRT_HALF = tl.constexpr(0.7071067811865476)
_NORMAL_PEAK = tl.constexpr(0.3989422804014327)  # 1 / sqrt(2 pi)
# GELU's tanh form is z * sigmoid(_TANH_RATE * (z + _TANH_CUBIC * z^3)).
_TANH_RATE = tl.constexpr(1.5957691216057308)
_TANH_CUBIC = tl.constexpr(0.044715)
# From here on, Mish is z and its derivative is 1, even in float64. And exp(z) squared still fits in float32.
_MISH_LINEAR = tl.constexpr(22.0)


class _Normal(NamedTuple):
    """The standard normal distribution at some points."""

    cdf: Tile
    density: Tile


class _MishTerms(NamedTuple):
    """Mish is `z * tanh(log(1 + exp(z)))`. That tanh is `n / (n + 2)`, with `n = exp(z) * (exp(z) + 2)`.

    So it takes one exponential and one reciprocal, and nothing cancels for very negative z.
    """

    z: Tile  # at most `_MISH_LINEAR`
    exp: Tile
    n: Tile
    inverse: Tile  # 1 / (n + 2)


@triton.jit
def _mish_terms(z: Tile) -> _MishTerms:
    z = tl.minimum(z, _MISH_LINEAR, propagate_nan=tl.PropagateNan.ALL)
    exp = tl.exp2(z * LOG2_E)
    n = exp * (exp + 2)
    if z.dtype == tl.float64:
        inverse = 1 / (n + 2)
    else:  # A division would also test and rescale the divisor, which takes instructions and predicates.
        root = tl.rsqrt(n + 2)
        inverse = root * root
    return _MishTerms(z, exp, n, inverse)


@triton.jit
def _sigmoid(z: Tile) -> Tile:
    return 1 / (1 + tl.exp2(z * -LOG2_E))


@triton.jit
def _quick_sigmoid(z: Tile) -> Tile:
    """Results below 1e-38 become 0. To keep those, a division takes four more machine instructions."""
    if z.dtype == tl.float64 or INTERPRETED:
        result = _sigmoid(z)
    else:
        divisor = 1 + tl.exp2(z * -LOG2_E)
        ptx: tl.constexpr = "rcp.approx.ftz.f32 $0, $1;"
        result = tl.inline_asm_elementwise(ptx, "=f,f", [divisor], tl.float32, is_pure=True, pack=1)
    return result


@triton.jit
def _normal(z: Tile) -> _Normal:
    bell = tl.exp2(z * z * (-0.5 * LOG2_E))
    if z.dtype == tl.float64:
        cdf = 0.5 + 0.5 * tl.erf(z * _SQRT_HALF)
    else:
        # Abramowitz and Stegun's formula 26.2.17. Its error, 7.5e-8, is float32's rounding, and it reuses
        # `bell`. `erf` alone would take most of the instructions that an element may cost.
        t = 1 / (1 + 0.2316419 * tl.abs(z))
        series = 0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429)))
        tail = bell * _NORMAL_PEAK * t * series
        cdf = tl.where(z < 0, tail, 1 - tail)
    return _Normal(cdf, bell * _NORMAL_PEAK)


@triton.jit
def _clamp(z: Tile, HIGH: tl.constexpr) -> Tile:
    if z.dtype == tl.float64:
        z = tl.where(z <= 0, 0.0, tl.where(z >= HIGH, HIGH, z))
    else:  # float32 has a minimum and a maximum that pass NaN on, in half as many instructions.
        z = tl.minimum(tl.maximum(z, 0.0, tl.PropagateNan.ALL), HIGH, tl.PropagateNan.ALL)
    return z


@triton.jit
def _hardsigmoid(z: Tile) -> Tile:
    """`z / 6 + 0.5`, clamped to 0..1. NaN may become 0, which suits a caller that multiplies by z."""
    if z.dtype == tl.float64 or INTERPRETED:
        result = _clamp(z * (1 / 6) + 0.5, 1.0)
    else:  # A float32 multiply-add can clamp for free, but Triton has no word for that.
        ptx: tl.constexpr = "fma.rn.sat.f32 $0, $1, 0f3E2AAAAB, 0f3F000000;"  # 1 / 6 and 0.5, as bits
        result = tl.inline_asm_elementwise(ptx, "=f,f", [z], tl.float32, is_pure=True, pack=1)
    return result


@triton.jit
def activate(z: Tile, slope: Float, NAME: tl.constexpr) -> Tile:
    if NAME == "relu":
        z = tl.where(z <= 0, 0.0, z)
    elif NAME == "relu6":
        z = _clamp(z, 6.0)
    elif NAME == "leaky_relu":
        z = tl.where(z > 0, z, z * tl.full((), slope, z.dtype))
    elif NAME == "silu":
        z = z * _quick_sigmoid(z)
    elif NAME == "hardswish":
        z = z * _hardsigmoid(z)
    elif NAME == "gelu":
        z = z * _normal(z).cdf
    elif NAME == "gelu_tanh":
        z = z * _sigmoid((z + z * z * z * _TANH_CUBIC) * _TANH_RATE)
    elif NAME == "mish":
        terms = _mish_terms(z)
        z = z * (terms.n * terms.inverse)
    elif NAME == "prelu":
        z = tl.where(z > 0, z, z * slope)
    else:
        tl.static_assert(NAME is None, "unknown activation")
    return z


@triton.jit
def as_product(z: Tile, slope: Float, NAME: tl.constexpr) -> Tiles:
    """Return two factors of `activate`'s result, so that a sum can take it in with a multiply-add."""
    if NAME == "silu":
        factors = z, _quick_sigmoid(z)
    elif NAME == "hardswish":
        factors = z, _hardsigmoid(z)
    else:
        factors = activate(z, slope, NAME), 1.0
    return factors


@triton.jit
def activation_backward(grad: Tile, z: Tile, slope: Float, NAME: tl.constexpr) -> Tile:
    """Return `grad` times the derivative at `z`. At a kink, it takes the same side as torch."""
    if NAME == "silu":  # With the quick form, batch norm's backward takes more registers, and so fewer warps.
        sigmoid = _sigmoid(z)
        grad *= sigmoid * (1 + z * (1 - sigmoid))
    else:
        grad = tl.where(is_flat(z, NAME), 0.0, backward_unless_flat(grad, z, slope, NAME))
    return grad


@triton.jit
def is_flat(z: Tile, NAME: tl.constexpr) -> Mask:
    """Where the activation is constant. There it stops any gradient, even an infinite one."""
    if NAME == "relu":
        flat = z <= 0
    elif NAME == "relu6":
        flat = (z <= 0) | (z >= 6)
    elif NAME == "hardswish":
        flat = z <= -3
    else:
        flat = tl.full(z.shape, False, tl.int1)
    return flat


@triton.jit
def backward_unless_flat(grad: Tile, z: Tile, slope: Float, NAME: tl.constexpr) -> Tile:
    """`activation_backward` for a caller that itself drops the elements where `is_flat`."""
    if NAME == "leaky_relu":
        grad = tl.where(z > 0, grad, grad * tl.full((), slope, z.dtype))
    elif NAME == "silu":
        sigmoid = _quick_sigmoid(z)
        grad *= sigmoid + z * sigmoid * (1 - sigmoid)  # A caller may have `z * sigmoid` already.
    elif NAME == "hardswish":
        grad = tl.where(z >= 3, grad, grad * (z * (1 / 3) + 0.5))
    elif NAME == "gelu":
        cdf, density = _normal(z)
        grad *= cdf + z * density
    elif NAME == "gelu_tanh":
        sigmoid = _sigmoid((z + z * z * z * _TANH_CUBIC) * _TANH_RATE)
        grad *= sigmoid * (1 + z * (1 - sigmoid) * _TANH_RATE * (1 + z * z * (3 * _TANH_CUBIC)))
    elif NAME == "mish":
        # With t for the tanh, the derivative is t + z * sigmoid(z) * (1 - t^2).
        clamped, exp, n, inverse = _mish_terms(z)
        grad *= inverse * (n + clamped * exp * (4 * exp + 4) * inverse)
    elif NAME == "prelu":
        grad = tl.where(z > 0, grad, grad * slope)
    else:
        tl.static_assert(NAME is None or NAME == "relu" or NAME == "relu6", "unknown activation")
    return grad


@triton.jit
def slope_gradient(grad: Tile, z: Tile) -> Tile:
    """Return each element's term in the gradient of PReLU's slope. `grad` is that of PReLU's output."""
    return tl.where(z > 0, 0.0, z * grad)
