"""Compiles each kernel variant once, and executes a sample of each launch's blocks, on all cores."""

import multiprocessing
import os
import random
from collections import defaultdict
from collections.abc import Hashable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from torch import Tensor

from ..common.text import progress
from ..emulator import compilers, cubin, execution
from ..emulator.cards import H100_CARD, Card
from ..emulator.launches import CaughtLaunch
from ..emulator.ptx import Counts
from .records import SAMPLED_BLOCKS
from .traffic import launch_bytes

_SAMPLED_BYTES = 200_000  # Fewer blocks are sampled where each moves much, to keep the audit to minutes.


class Sampling(NamedTuple):
    resources: cubin.Resources
    waits: int  # see `cubin.longest_wait`
    resident: int  # blocks on an SM
    counts: Counts


def sample(launch: CaughtLaunch, card: Card = H100_CARD) -> Counts:
    """Execute some blocks of a launch on meta tensors, with zeros for their values."""
    memory = {id(tensor): execution.untouched(tensor) for tensor in launch.tensors}
    arguments = tuple(memory[id(each)] if isinstance(each, Tensor) else each for each in launch.arguments)
    fewest, most = SAMPLED_BLOCKS
    wanted = min(max(_SAMPLED_BYTES * launch.blocks // launch_bytes(launch.tensors), fewest), most)
    blocks = random.Random(0).sample(range(launch.blocks), min(wanted, launch.blocks))
    return execution.execute(
        launch._replace(arguments=arguments), card.capability, blocks=sorted(blocks), both_orders=False
    )


# The launches of each variant. They cannot be pickled, so the workers inherit them by forking.
_pending: list[list[CaughtLaunch]] = []


def _sample_variant(index: int, card: Card) -> list[Sampling]:
    code = compilers.compile_launch(_pending[index][0], card.capability).cubin()
    resources, waits = cubin.resources(code), cubin.longest_wait(code, card.capability)

    def resident(launch: CaughtLaunch) -> int:
        shared_bytes = compilers.compile_launch(launch, card.capability).shared_bytes
        return card.resident_blocks(launch.threads, resources.registers, shared_bytes)

    return [Sampling(resources, waits, resident(launch), sample(launch, card)) for launch in _pending[index]]


def sample_all(launches: Sequence[CaughtLaunch], card: Card = H100_CARD) -> dict[int, Sampling]:
    """Return each launch's sample, by its `id`."""
    by_variant: dict[Hashable, list[CaughtLaunch]] = defaultdict(list)
    for launch in launches:
        by_variant[compilers.variant(launch)].append(launch)
    _pending[:] = sorted(by_variant.values(), key=len, reverse=True)  # The longest tasks go first.
    workers = min(len(os.sched_getaffinity(0)), len(_pending))
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"))
    try:
        shown = progress(_pending, lambda same: f"executing {same[0].kernel}")
        sampled = pool.map(_sample_variant, range(len(_pending)), [card] * len(_pending))
        return {
            id(launch): found
            for same, samples in zip(shown, sampled, strict=True)
            for launch, found in zip(same, samples, strict=True)
        }
    finally:
        pool.shutdown(cancel_futures=True)
