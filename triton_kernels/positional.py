"""Unnamed kernel arguments, for the ops that have no named tuples yet."""

from typing import TYPE_CHECKING, Any

import triton.language as tl

from . import unspecialized
from .division import Divisor

if TYPE_CHECKING:
    Value = Any
else:
    Value = tl.tensor


def opaque(*values: int) -> tuple[int, ...]:
    return tuple(map(unspecialized.encode, values))


def divisors(*values: int) -> tuple[Divisor, ...]:
    return tuple(unspecialized.encode(Divisor.of(value)) for value in values)
