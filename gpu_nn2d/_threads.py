"""Runs compilers side by side. They do most of their work without Python's lock."""

import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

_Job = TypeVar("_Job")


def side_by_side(work: Callable[[_Job], object], jobs: Iterable[_Job]) -> None:
    """Do each job on a thread of its own, wait for all, and then raise the first error.

    A `ThreadPoolExecutor` would refuse jobs once the main thread has ended, though others may still train.
    """
    errors: list[BaseException] = []

    def attempt(job: _Job) -> None:
        try:
            work(job)
        except BaseException as error:
            errors.append(error)

    threads = []
    for job in jobs:
        thread = threading.Thread(target=attempt, args=(job,), name="gpu_nn2d compiler")
        try:
            thread.start()
            threads.append(thread)
        except RuntimeError:  # Python starts no thread while it exits, as in an `atexit` function.
            attempt(job)
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
