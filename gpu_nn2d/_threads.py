"""Runs compilers in parallel. They release the GIL for most of their work."""

import contextlib
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

_Job = TypeVar("_Job")


def warm_in_parallel(work: Callable[[_Job], object], jobs: Iterable[_Job]) -> None:
    """Try each job on a thread of its own, only so as to fill a cache, and wait for all.

    Errors are dropped. The caller repeats the jobs that it needs, and so sees their errors and no others.
    A `ThreadPoolExecutor` would refuse jobs once the main thread has ended, though others may still train.
    """

    def attempt(job: _Job) -> None:
        with contextlib.suppress(Exception):
            work(job)

    threads = []
    with contextlib.suppress(RuntimeError):  # Python starts no thread while it exits.
        for job in jobs:
            thread = threading.Thread(target=attempt, args=(job,), name="gpu_nn2d compiler")
            thread.start()
            threads.append(thread)
    for thread in threads:
        thread.join()
