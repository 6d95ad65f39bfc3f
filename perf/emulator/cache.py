"""Keeps what the emulator compiles between runs, outside the checkout."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpu_nn2d"


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def lock(subject: object) -> FileLock:
    """Return a lock that all processes share for an equal `subject`."""
    folder = FOLDER / "locks"
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder / _digest(subject))


def built(name: str, inputs: object, build: Callable[[Path], object]) -> Path:
    """Return a file called `name`, which `build(path)` writes unless it has done so for equal `inputs`.

    Processes that want the same file at once wait for the first, and never see a half-written one.
    """
    path = FOLDER / _digest((name, inputs)) / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name("lock")):
            if not path.exists():
                unfinished = path.with_name(f"unfinished-{name}")
                build(unfinished)
                unfinished.replace(path)
    return path
