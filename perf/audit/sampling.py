"""Compiles each kernel variant once, and executes a sample of each launch's blocks, on all cores."""

import multiprocessing
import os
import random
from collections import defaultdict
from collections.abc import Hashable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from torch import Tensor

from ..emulator import compilers, cubin, execution
from ..emulator.launches import Launch
from ..emulator.ptx import Counts
from ..text import progress
from .records import SAMPLED_BLOCKS


class Sample(NamedTuple):
    resources: cubin.Resources
    counts: Counts


def sample(launch: Launch) -> Counts:
    """Execute some blocks of a launch on meta tensors, with zeros for their values."""
    memory = {id(tensor): execution.untouched(tensor) for tensor in launch.tensors}
    arguments = tuple(memory[id(each)] if isinstance(each, Tensor) else each for each in launch.arguments)
    blocks = random.Random(0).sample(range(launch.blocks), min(SAMPLED_BLOCKS, launch.blocks))
    return execution.execute(launch._replace(arguments=arguments), blocks=sorted(blocks), both_orders=False)


# The launches of each variant. They cannot be pickled, so the workers inherit them by forking.
_pending: list[list[Launch]] = []


def _sample_variant(index: int) -> list[Sample]:
    resources = cubin.resources(compilers.compile_launch(_pending[index][0]).cubin())
    return [Sample(resources, sample(launch)) for launch in _pending[index]]


def sample_all(launches: Sequence[Launch]) -> dict[int, Sample]:
    """Return each launch's sample, by its `id`."""
    by_variant: dict[Hashable, list[Launch]] = defaultdict(list)
    for launch in launches:
        by_variant[compilers.variant(launch)].append(launch)
    _pending[:] = by_variant.values()
    workers = min(len(os.sched_getaffinity(0)), len(_pending))
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"))
    try:
        shown = progress(_pending, lambda same: f"executing {same[0].kernel}")
        return {
            id(launch): found
            for same, samples in zip(shown, pool.map(_sample_variant, range(len(_pending))), strict=True)
            for launch, found in zip(same, samples, strict=True)
        }
    finally:
        pool.shutdown(cancel_futures=True)
