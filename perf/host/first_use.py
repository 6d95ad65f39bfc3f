"""Times a fused model's first training step, in which its kernels are compiled."""

import os
import subprocess
import sys
import tempfile
import time
from statistics import median
from typing import NamedTuple

from ..common.paths import CHECKOUT
from . import timing

MODEL = "resnet50"


class Wait(NamedTuple):
    seconds: float
    cpu_seconds: float  # of all threads and compiler processes


def measure(backend: str, processes: int) -> Wait:
    """Return the medians over new processes, each with empty caches. This must run under the stub driver."""
    waits = [_in_new_process(backend) for _ in range(processes)]
    return Wait(*(round(median(column), 2) for column in zip(*waits, strict=True)))


def _in_new_process(backend: str) -> Wait:
    with tempfile.TemporaryDirectory() as folder:
        caches = {
            name: f"{folder}/{name}" for name in ("TRITON_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")
        }
        command = [sys.executable, "-m", __name__, backend]
        output = subprocess.check_output(command, env=os.environ | caches, cwd=CHECKOUT, text=True)
    return Wait(*map(float, output.split()))


def _cpu_seconds() -> float:
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


if __name__ == "__main__":  # This is the process that `_in_new_process` starts.
    routine = timing.model_routine(MODEL, sys.argv[1])
    start, cpu_start = time.perf_counter(), _cpu_seconds()
    timing.read(routine)
    print(time.perf_counter() - start, _cpu_seconds() - cpu_start, flush=True)
    # Autograd's thread may still be freeing the backward pass. If it asks for the GIL while Python shuts
    # down, the process aborts, with stock's layers too. So skip the shutdown.
    os._exit(0)
