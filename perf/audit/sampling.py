"""Compiles each kernel variant once, and executes a few blocks of each launch, on all cores.

A launch at full size has thousands of blocks, which would take the emulator far too long. But the blocks of a
launch do much the same, so a *sample* of 2 to 8 of them, drawn at random with a fixed seed, stands for all.
`passes.summarize` scales the sample's counts to the whole launch. The blocks run on tensors of zeros that
have the real shapes and strides, so they compute the real addresses.

A *variant* is one compiled form of a kernel. Many launches share a variant.
"""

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
from .records import MAX_SAMPLED_BLOCKS, MIN_SAMPLED_BLOCKS
from .traffic import launch_bytes

# A sample has about as many blocks as move this many bytes, which keeps the audit to minutes. So a launch
# whose blocks move 50 KB each has 4 of them executed.
_SAMPLED_BYTES = 200_000


class BlockSample(NamedTuple):
    """What compiling a launch, and executing a few of its blocks, showed."""

    resources: cubin.Resources
    waits: int  # see `cubin.longest_wait`
    resident: int  # how many blocks fit on an SM at once
    counts: Counts  # of the executed blocks only


def _execute_some_blocks(launch: CaughtLaunch, card: Card) -> Counts:
    # The launch was caught on meta tensors, which have no memory. These zeros take their place.
    zeros = {id(tensor): execution.untouched(tensor) for tensor in launch.tensors}
    arguments = tuple(
        zeros[id(argument)] if isinstance(argument, Tensor) else argument for argument in launch.arguments
    )
    affordable = _SAMPLED_BYTES * launch.blocks // launch_bytes(launch.tensors)
    count = min(max(affordable, MIN_SAMPLED_BLOCKS), MAX_SAMPLED_BLOCKS, launch.blocks)
    blocks = random.Random(0).sample(range(launch.blocks), count)
    return execution.execute(
        launch._replace(arguments=arguments), card.capability, blocks=sorted(blocks), both_orders=False
    )


# The work for the pool: a list of launches for each variant. Launches cannot be pickled, so the workers
# inherit this list when they are forked, and a task is only an index into it.
_pending: list[list[CaughtLaunch]] = []


def _sample_variant(index: int, card: Card) -> list[BlockSample]:
    """Sample each launch of one variant. This runs in a worker process."""
    launches = _pending[index]
    machine_code = compilers.compile_launch(launches[0], card.capability).cubin()
    resources, waits = cubin.resources(machine_code), cubin.longest_wait(machine_code, card.capability)

    def sample(launch: CaughtLaunch) -> BlockSample:
        # Launches of one variant can differ in their threads and their dynamic shared memory.
        shared_bytes = compilers.compile_launch(launch, card.capability).shared_bytes
        resident = card.resident_blocks(launch.threads, resources.registers, shared_bytes)
        return BlockSample(resources, waits, resident, _execute_some_blocks(launch, card))

    return [sample(launch) for launch in launches]


def sample_all(launches: Sequence[CaughtLaunch], card: Card = H100_CARD) -> dict[int, BlockSample]:
    """Return a sample of each launch, under the key `id(launch)`."""
    by_variant: dict[Hashable, list[CaughtLaunch]] = defaultdict(list)
    for launch in launches:
        by_variant[compilers.variant(launch)].append(launch)
    _pending[:] = sorted(by_variant.values(), key=len, reverse=True)  # The longest tasks go first.
    workers = min(len(os.sched_getaffinity(0)), len(_pending))
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"))
    try:
        groups = progress(_pending, lambda group: f"executing {group[0].kernel}")
        sampled = pool.map(_sample_variant, range(len(_pending)), [card] * len(_pending))
        return {
            id(launch): sample
            for group, samples in zip(groups, sampled, strict=True)
            for launch, sample in zip(group, samples, strict=True)
        }
    finally:
        pool.shutdown(cancel_futures=True)
