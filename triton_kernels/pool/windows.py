"""The windows of adaptive average pooling, and what both passes compute from them.

Along each axis, output `o` is the mean of its *window*: the inputs from `floor(o * inputs / outputs)` up to,
but not including, `ceil((o + 1) * inputs / outputs)`. So two neighbouring windows have one input in common,
unless their boundary is a whole number before rounding. With 10 inputs and 3 outputs:

    input       0  1  2  3  4  5  6  7  8  9
    output 0    x  x  x  x
    output 1             x  x  x  x
    output 2                      x  x  x  x

From 10 to 4 the boundaries are 2.5, 5 and 7.5, so windows 1 and 2 do not overlap, but the other pairs do.
In two dimensions, a window is a window of rows times a window of columns.

Backward needs no atomics
-------------------------
Each output owes `grad_output / area` to every input in its window. Scattering those terms, as stock torch
does, takes a pass that zeroes `grad_input` and then atomic additions, because inputs 3 and 6 of the drawing
receive two terms. In all the backward kernels here, each input instead sums the outputs whose windows hold
it:

    grad_input[2] = grad_output[0] / 4
    grad_input[3] = grad_output[0] / 4 + grad_output[1] / 4

So every element is written once, with no atomics, and its terms are always added in the same order.

Those outputs need no search. They are the input's own window, by the same formula with the two sizes swapped:
input 3 is held by the outputs from `floor(3 * 3 / 10) = 0` up to `ceil(4 * 3 / 10) = 2`. Both passes are thus
sums over windows of a *source* tensor, one for each pixel of a *result*, and a kernel can serve both:

    pass       source        result       divides
    forward    x             y            each sum by the area of its window
    backward   grad_output   grad_input   each term by the area that this output averaged in forward
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl  # noqa: F401  Triton's interpreter needs it in the module of every jit function.

from ..._plan_tools import cdiv
from ..annotations import Indices
from ..division import Divisor, divide


class AxisDivisors(NamedTuple):
    """The sizes that define the windows of a pass, as a kernel takes them."""

    source_height: Divisor
    source_width: Divisor
    result_height: Divisor
    result_width: Divisor


class WindowRange(NamedTuple):
    start: Indices
    stop: Indices  # exclusive


@triton.jit
def window(index: Indices, count: Divisor, length: Divisor) -> WindowRange:
    """Return window number `index`, where `count` windows divide an axis of `length` positions."""
    scaled = index * length.size
    start = divide(scaled, count).quotient
    stop = divide(scaled + length.size + count.size - 1, count).quotient
    return WindowRange(start, stop)


@triton.jit
def window_length(index: Indices, count: Divisor, length: Divisor) -> Indices:
    start, stop = window(index, count, length)
    return stop - start


def max_window_length(*, count: int, length: int) -> int:
    """Return the length of the longest of `count` windows on an axis. This one runs on the host."""
    if length % count == 0:
        return length // count
    # Before rounding, a window is `length / count` long. Rounding its start down adds at most this many
    # `count`ths of a position.
    max_lead = count - math.gcd(length, count)
    return min(cdiv(length + max_lead, count), length)
