"""The caches of prepared calls: calls that have been checked and planned once, and need only be run.

A key holds every property of the arguments on which the checks, the backend, the layouts and the plans
depend. A call that differs in any of them has another key, and so is checked and planned anew. Neither
keys nor values hold a tensor, a module or a process group.
"""

import threading
from collections.abc import Hashable
from typing import TypeVar

# ResNet-50 makes 16 different batch norm calls, so this holds over 100 image sizes. Each takes about 10 KB.
MAX_ENTRIES = 2048

_Value = TypeVar("_Value")

caches: list["Cache[object]"] = []
_lock = threading.Lock()


class Cache(dict[Hashable, _Value]):
    """Use it as `cache.get(key) or cache.add(key, prepare())`. When it is full, the oldest entry goes."""

    def __init__(self) -> None:
        super().__init__()
        caches.append(self)  # type: ignore[arg-type]

    def add(self, key: Hashable, value: _Value) -> _Value:
        with _lock:
            if len(self) >= MAX_ENTRIES:
                del self[next(iter(self))]
            self[key] = value
        return value


def forget() -> None:
    """Empty every cache. Tests and benchmarks call this when they change how calls are planned."""
    with _lock:
        for cache in caches:
            cache.clear()
