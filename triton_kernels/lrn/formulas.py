"""The arithmetic that the LRN kernels share.

    scale[c] = k + coefficient * sum(x[j]^2 for j in window(c))        y[c] = x[c] * scale[c]^-beta
    direct[c] = grad[c] * scale[c]^-beta                           ratio[c] = direct[c] * x[c] / scale[c]
    grad_input[j] = direct[j] - 2 * coefficient * beta * x[j] * sum(ratio[c] for c whose window holds j)

Every window is summed afresh: a running sum cancels, and carries one NaN through all later channels.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..positional import Value


class Window(NamedTuple):
    """The compile-time part of the arguments."""

    before: int
    after: int
    keep_first: bool
    three_quarters: bool  # beta is 0.75, which needs only square roots


@triton.jit
def constants(pointer: Value, coefficient: Value, beta: Value, k: Value) -> Value:
    """Return the three numbers in the accumulator type."""
    DTYPE: tl.constexpr = tl.float64 if pointer.dtype.element_ty == tl.float64 else tl.float32
    return tl.full((), coefficient, DTYPE), tl.full((), beta, DTYPE), tl.full((), k, DTYPE)


@triton.jit
def power(squares: Value, numbers: Value, WINDOW: tl.constexpr) -> Value:
    """Return `scale^-beta` and `1 / scale` for a window's sum of squares."""
    coefficient, beta, k = numbers
    scale = k + coefficient * squares
    if WINDOW.three_quarters:
        root = tl.rsqrt(scale)
        result, inverse = root * tl.sqrt(root), root * root
    else:
        # As in `pow`: a negative base has only whole powers, and anything to the power 0 is 1.
        sign = tl.where(beta == tl.floor(beta), 1 - 2 * (beta - 2 * tl.floor(beta * 0.5)), float("nan"))
        result = tl.exp2(-beta * tl.log2(tl.abs(scale)))
        result, inverse = tl.where(beta == 0, 1.0, tl.where(scale < 0, sign * result, result)), 1 / scale
    return result, inverse


@triton.jit
def window_squares(
    xs: Value, START: tl.constexpr, first_squared: Value, past_first: Value, WINDOW: tl.constexpr
) -> Value:
    """Return the sum of squares of the window at `xs[START]`, which lacks channel 0 where `past_first`."""
    STOP: tl.constexpr = START + WINDOW.before + WINDOW.after + 1
    total = window_sum([x * x for x in xs[START // 2 * 2 : STOP]], START % 2, WINDOW)
    if WINDOW.keep_first:
        total += tl.where(past_first, first_squared, 0.0)
    return total


@triton.jit
def pull(direct: Value, x: Value, ratios: Value, numbers: Value) -> Value:
    """Return the input's gradient, given the sum of the ratios of the windows that hold it."""
    return direct - 2 * numbers[0] * numbers[1] * x * ratios


@triton.jit
def window_sum(values: Value, START: tl.constexpr, WINDOW: tl.constexpr) -> Value:
    """An even window and the next differ in one term. It comes last, so the compiler adds the rest once."""
    REACH: tl.constexpr = WINDOW.before + WINDOW.after
    total = values[START + START % 2 * REACH]
    if REACH > 0:
        common = values[START | 1]
        for i in tl.static_range(1, REACH):
            common += values[(START | 1) + i]
        total += common
    return total
