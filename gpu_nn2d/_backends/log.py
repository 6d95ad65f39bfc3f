"""A record of which backend ran each call, for the self-check, `explain` and the tests."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from .protocol import Backend


class LogEntry(NamedTuple):
    op: str  # such as "batch_norm" or "batch_norm_backward"
    backend: str
    reason: str  # why torch ops ran; empty for kernels


# Each list, and the thread that it is limited to.
_recordings: dict[int, tuple[list[LogEntry], int | None]] = {}


@contextmanager
def recording(all_threads: bool = True) -> Iterator[list[LogEntry]]:
    """Collect the eager calls: by default of every thread, since autograd runs backward on its own."""
    calls: list[LogEntry] = []
    _recordings[id(calls)] = calls, None if all_threads else threading.get_ident()
    try:
        yield calls
    finally:
        del _recordings[id(calls)]


def record(op: str, backend: Backend) -> None:
    if _recordings:
        for calls, thread in list(_recordings.values()):
            if thread in (None, threading.get_ident()):
                calls.append(LogEntry(op, backend.name, backend.reason))
