"""Division by run-time integers, as a multiplication and a shift that the plan has worked out.

At full bandwidth an H100 has about 39 instructions for each 16-bit element, and a true division takes 25.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .._plan_tools import magic_number
from .annotations import Indices, Int


class Divisor(NamedTuple):
    """A size that a kernel divides by. `n // size == (n * multiplier) >> (31 + shift)` for `n < 2**31`."""

    size: Int
    multiplier: Int
    shift: Int

    @classmethod
    def of(cls, size: int) -> "Divisor":
        return cls(size, *magic_number(size, bits=31))


class Division(NamedTuple):
    quotient: Indices
    remainder: Indices


@triton.jit
def divide(n: Indices, divisor: Divisor) -> Division:
    """Divide one index, or an array of them. None may be negative. 64-bit indices take a true division."""
    n = tl.cast(n, divisor.size.dtype)
    if n.dtype == tl.int64:
        quotient = n // divisor.size
    else:
        quotient = (tl.umulhi(n.to(tl.uint32) << 1, divisor.multiplier) >> divisor.shift).to(tl.int32)
    return Division(quotient, n - quotient * divisor.size)


@triton.jit
def divide_vectors(index: Indices, divisor: Divisor, V: tl.constexpr) -> Division:
    """Divide consecutive indices by a multiple of V, so that accesses made from them still vectorize.

    With a size of 16 and V = 8, indices 8..15 share a quotient and have consecutive remainders. Triton can
    see that through `//`, and then divides only once per vector. It cannot see it through `divide`.
    """
    if V > 1:
        quotient = index // (divisor.size // V * V)
        result = Division(quotient, index - quotient * (divisor.size // V * V))
    else:
        result = divide(index, divisor)
    return result
