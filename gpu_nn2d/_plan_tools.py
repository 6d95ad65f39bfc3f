"""The cache and the integer arithmetic that both backends' launch plans use."""

import functools
from collections.abc import Callable
from typing import TypeVar

# A ResNet has about 30 shapes per op, so this holds a hundred image sizes. A plan is under 1 KB.
_CACHE_SIZE = 4096

_Function = TypeVar("_Function", bound=Callable[..., object])


def cached(plan: _Function) -> _Function:
    return functools.lru_cache(maxsize=_CACHE_SIZE)(plan)  # type: ignore[return-value]


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def round_up(size: int, block: int) -> int:
    return cdiv(size, block) * block


def power_of_two(size: int) -> int:
    """The smallest one that is at least `size`."""
    return 1 << (size - 1).bit_length()


def floor_power_of_two(size: int) -> int:
    """The largest one that is at most `size`, or 1."""
    return 1 << max(size, 1).bit_length() - 1
