"""Passes sizes and strides to a kernel so that a new size does not compile the kernel again.

Triton compiles a separate variant when an integer argument is 1, and another when it is a multiple of 16.
Its `do_not_specialize` option does not apply inside tuples. So a plan passes `4 * value + 3`, which is never
either, and the kernel shifts it back. Both sides share a named tuple, of integers or of divisors:

    class Padding(NamedTuple):
        top: Int
        left: Int

    padding = unspecialized.encode(Padding(top=1, left=2))                        # in the plan
    padding = Padding(*unspecialized.decode_ints(padding, TILE.int64_offsets))    # in the kernel

The kernel has to rebuild the tuple, because Triton drops the fields' names on the way. Integers and divisors
never share a tuple. An encoded divisor is itself a pair of integers, and Triton 3.6 tells a helper's variants
apart only by their flattened arguments. So a helper that decoded both kinds could be given the code for two
integers when its argument is one divisor.

Each encoded number is a kernel parameter, so a field that the kernel never uses costs no instruction.
"""

from typing import Any, NamedTuple, TypeVar

import triton
import triton.language as tl

from .annotations import Fields, Int
from .division import Divisor

_Value = TypeVar("_Value")


class _EncodedDivisor(NamedTuple):
    size: Int
    # `64 * multiplier + shift`. Packed, it always takes 64 bits, so its type never selects another variant.
    magic: Int


def encode(value: _Value) -> _Value:
    """Encode an integer, a `Divisor`, or a named tuple of those."""
    given: Any = value
    if isinstance(given, Divisor):
        encoded: Any = _EncodedDivisor(encode(given.size), encode(64 * given.multiplier + given.shift))
    elif isinstance(given, tuple):
        encoded = type(given)(*map(encode, given))
    else:
        encoded = 4 * given + 3
    return encoded


@triton.jit
def decode_int(value: Int, INT64: tl.constexpr) -> Int:
    """The result has the type of the kernel's offsets, and so does all arithmetic that uses it."""
    # The mask compiles to nothing. Without it, the interpreter takes values from 2^31 to 2^32 as negative.
    return ((value & -4) >> 2).to(tl.int64 if INT64 else tl.int32)


@triton.jit
def decode_divisor(value: Fields, INT64: tl.constexpr) -> Divisor:
    size, magic = value  # From its lowest bit: the encoding's 2 bits, the shift's 6 and the multiplier's 32.
    return Divisor(
        size=decode_int(size, INT64),
        multiplier=(magic >> 8).to(tl.uint32),
        shift=(magic >> 2 & 63).to(tl.uint32),
    )


@triton.jit
def decode_ints(fields: Fields, INT64: tl.constexpr) -> Fields:
    return [decode_int(field, INT64) for field in fields]


@triton.jit
def decode_divisors(fields: Fields, INT64: tl.constexpr) -> Fields:
    return [decode_divisor(field, INT64) for field in fields]
