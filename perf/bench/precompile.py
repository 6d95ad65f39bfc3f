"""Fills Triton's and CuPy's disk caches from many processes, so that the timing does not wait for compilers.

Compiling takes a core about a second for each kernel, and a short run needs a hundred of them.
"""

import multiprocessing
import os
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, wait

import torch

from .cases import LayerCase
from .models import ModelCase

# Each process holds a CUDA context, so a host with hundreds of cores must not start one for each.
_MOST_PROCESSES = 16
_GPU_BYTES_PER_PROCESS = 6e9  # about what ResNet-50 takes at batch 128 in half precision


def cores() -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)


def _call_once(case: LayerCase | ModelCase, name: str) -> None:
    try:
        case.call_once(name, torch.device("cuda"))
    finally:
        torch.cuda.empty_cache()


def run(jobs: Sequence[tuple[LayerCase | ModelCase, str]]) -> None:
    """Call each of these contenders once. An error is left for the timing to meet again, and record."""
    if not jobs:
        return
    start, (free_bytes, _) = time.monotonic(), torch.cuda.mem_get_info()
    processes = max(min(cores(), len(jobs), int(free_bytes / _GPU_BYTES_PER_PROCESS)), 1)
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))
    try:
        done, _ = wait([pool.submit(_call_once, *job) for job in jobs])
    finally:
        pool.shutdown(cancel_futures=True)
    failed = sum(each.exception() is not None for each in done)
    print(
        f"Compiled for {len(jobs) - failed} of {len(jobs)} contenders in {processes} processes "
        f"and {time.monotonic() - start:.0f} s"
    )
