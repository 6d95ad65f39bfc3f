"""The arithmetic that all LRN kernels share, and the names of its terms. For one pixel, forward is

    scale[c]  = k + coefficient * sum(x[j]^2 for j in the window of c)
    factor[c] = scale[c]^-beta
    y[c]      = x[c] * factor[c]

`x[j]` affects `y[j]` directly, and also the scale of every channel whose window holds `j`. So backward is

    direct[c]     = grad[c] * factor[c]
    ratio[c]      = direct[c] * x[c] / scale[c]
    grad_input[j] = direct[j] - 2 * coefficient * beta * x[j] * sum(ratio[c] for c whose window holds j)

The last sum is over the mirrored window, `j - after .. j + before`. With `keep_first` (see `window.py`),
`grad_input[0]` also takes the *extra ratios*: those of all channels whose window is past channel 0.

Forward keeps only x, so backward computes the scales again. Every window is summed afresh. A running sum,
which adds one square and subtracts another, loses small terms beside large ones, and carries one NaN through
all later channels.

The functions that take a `Tile` work element by element, so they serve for a slice too.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...annotations import Float, Mask, Pointer, Slice, Slices, Tile


class LrnConstants(NamedTuple):
    """The layer's run-time settings."""

    coefficient: Float  # alpha / size
    beta: Float
    k: Float


class ScalePowers(NamedTuple):
    factor: Tile  # scale^-beta
    inverse: Tile  # 1 / scale, which only backward uses


@triton.jit
def constants_for(pointer: Pointer, coefficient: Float, beta: Float, k: Float) -> LrnConstants:
    """Convert the settings, which arrive as float64, to the accumulator type of the tensor at `pointer`."""
    DTYPE: tl.constexpr = tl.float64 if pointer.dtype.element_ty == tl.float64 else tl.float32
    return LrnConstants(tl.full((), coefficient, DTYPE), tl.full((), beta, DTYPE), tl.full((), k, DTYPE))


@triton.jit
def window_sum(values: Slices, START: tl.constexpr, WINDOW: tl.constexpr) -> Slice:
    """Sum one window's length of `values`, from `values[START]` on.

    Callers unroll this over consecutive windows, so the additions are ordered to let each pair of windows
    share most of them. With a length of 5:

        START = 0:    v0 + (v1 + v2 + v3 + v4)
        START = 1:    v5 + (v1 + v2 + v3 + v4)

    The compiler may not reorder floating-point additions, but it does compute the same bracket only once. The
    pair then takes 5 additions instead of 8.
    """
    NEIGHBOURS: tl.constexpr = WINDOW.before + WINDOW.after
    UNSHARED: tl.constexpr = START if START % 2 == 0 else START + NEIGHBOURS
    SHARED_START: tl.constexpr = START // 2 * 2 + 1
    total = values[UNSHARED]
    if NEIGHBOURS > 0:
        shared = values[SHARED_START]
        for i in tl.static_range(1, NEIGHBOURS):
            shared += values[SHARED_START + i]
        total += shared
    return total


@triton.jit
def sum_of_squares(
    xs: Slices, START: tl.constexpr, first_squared: Slice, past_first: Mask, WINDOW: tl.constexpr
) -> Slice:
    """Sum the squares of the window that begins at `xs[START]`.

    With `keep_first`, also add `first_squared`, the square of channel 0, where the window is `past_first`.
    """
    PAIR_START: tl.constexpr = START // 2 * 2  # Start at an even index, to keep `window_sum`'s pairs.
    STOP: tl.constexpr = START + WINDOW.before + WINDOW.after + 1
    total = window_sum([x * x for x in xs[PAIR_START:STOP]], START - PAIR_START, WINDOW)
    if WINDOW.keep_first:
        total += tl.where(past_first, first_squared, 0.0)
    return total


@triton.jit
def scale_powers(squares: Tile, constants: LrnConstants, WINDOW: tl.constexpr) -> ScalePowers:
    """Return the powers of the scale, given a window's sum of squares."""
    coefficient, beta, k = constants
    scale = k + coefficient * squares
    if WINDOW.beta_is_three_quarters:
        root = tl.rsqrt(scale)  # scale^-1/2, whose square root is scale^-1/4
        factor = root * tl.sqrt(root)
        inverse = root * root
    else:
        # The special cases are those of `pow`. A negative base has only whole powers, which are negative if
        # they are odd. Anything to the power 0 is 1.
        beta_is_whole = beta == tl.floor(beta)
        beta_parity = beta - 2 * tl.floor(beta * 0.5)
        negative_base_sign = tl.where(beta_is_whole, 1 - 2 * beta_parity, float("nan"))
        magnitude = tl.exp2(-beta * tl.log2(tl.abs(scale)))
        factor = tl.where(beta == 0, 1.0, tl.where(scale < 0, negative_base_sign * magnitude, magnitude))
        inverse = 1 / scale
    return ScalePowers(factor, inverse)


@triton.jit
def input_gradient(direct: Tile, x: Tile, ratio_sum: Tile, constants: LrnConstants) -> Tile:
    """Return `grad_input`, given the sum of the ratios of the channels whose windows hold this one."""
    return direct - 2 * constants.coefficient * constants.beta * x * ratio_sum
