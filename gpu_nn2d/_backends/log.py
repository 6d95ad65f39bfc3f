"""A record of which backend ran each call, for the self-check, `explain` and the tests."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Call(NamedTuple):
    op: str  # such as "batch_norm" or "batch_norm_backward"
    backend: str
    reason: str  # why torch ops ran; empty for kernels


_recordings: dict[int, list[Call]] = {}


@contextmanager
def recording() -> Iterator[list[Call]]:
    """Collect the eager calls of every thread, since autograd runs backward on its own."""
    calls: list[Call] = []
    _recordings[id(calls)] = calls
    try:
        yield calls
    finally:
        del _recordings[id(calls)]


def record(op: str, backend: str, reason: str = "") -> None:
    if _recordings:
        for calls in list(_recordings.values()):
            calls.append(Call(op, backend, reason))
