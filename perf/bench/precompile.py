"""Fills Triton's and CuPy's disk caches from many processes, so that the timing does not wait for compilers.

Compiling takes a core about a second for each kernel, and a short run needs a hundred of them.
"""

import multiprocessing
import os
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, wait

import torch

from .cases import LayerBenchCase
from .models import ModelBenchCase

# Each process holds a CUDA context, so a host with hundreds of cores must not start one for each.
_MAX_PROCESSES = 16
# GPU memory for a process and its context. ResNet-50 at batch 128 asks for 6 GB, and a large layer for 2.
_MODEL_BYTES, _LAYER_BYTES = 8e9, 3e9


def cores() -> int:
    return min(len(os.sched_getaffinity(0)), _MAX_PROCESSES)


def _call_once(case: LayerBenchCase | ModelBenchCase, name: str) -> None:
    try:
        case.call_once(name, torch.device("cuda"))
    finally:
        torch.cuda.empty_cache()


def run(jobs: Sequence[tuple[LayerBenchCase | ModelBenchCase, str]]) -> None:
    """Call each of these contenders once. An error is ignored: the timing meets it again, and records it."""
    if not jobs:
        return
    start = time.monotonic()
    free_bytes, _ = torch.cuda.mem_get_info()
    bytes_per_process = max(_MODEL_BYTES if case.kind == "model" else _LAYER_BYTES for case, _ in jobs)
    processes = max(min(cores(), len(jobs), int(free_bytes / bytes_per_process)), 1)
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))
    try:
        done, _ = wait([pool.submit(_call_once, *job) for job in jobs])
    finally:
        pool.shutdown(cancel_futures=True)
    failed = sum(future.exception() is not None for future in done)
    print(
        f"Compiled for {len(jobs) - failed} of {len(jobs)} contenders in {processes} processes "
        f"and {time.monotonic() - start:.0f} s"
    )
