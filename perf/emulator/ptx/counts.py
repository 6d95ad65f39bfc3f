"""What a launch did. Every figure covers only the blocks that ran.

A *request* is one load or store instruction of one warp. It is served in *sectors* of 32 bytes, which L1
looks up by *lines* of 128 bytes. Say the 32 lanes each load one float from an aligned array:

    consecutive floats    128 bytes in  4 sectors and 1 line     efficiency 1
    every eighth float    128 bytes in 32 sectors and 8 lines    efficiency 1/8
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .builder import LoweredKernel
from .native import Counter, Job, Span

SECTOR = 32
# The assembler removes most of these, so they are not counted as instructions.
_UNCOUNTED = ("mov", "ld.param", "st.param", "cvta", "ret", "exit")


class Traffic(NamedTuple):
    """Loads from global memory, or stores to it."""

    requests: int  # one per warp and instruction
    bytes: int  # the distinct bytes of each request, added up
    sectors: int
    partial_sectors: int  # of which a request uses only some bytes
    lines: int  # of 128 bytes
    # The same, with each block counting a sector only once, as if its L1 cache kept everything.
    block_sectors: int
    block_bytes: int
    block_partial_sectors: int

    @property
    def efficiency(self) -> float:
        """The fraction of the sectors' bytes that the requests used."""
        return self.bytes / (SECTOR * self.sectors) if self.sectors else 1.0

    @property
    def block_efficiency(self) -> float:
        return self.block_bytes / (SECTOR * self.block_sectors) if self.block_sectors else 1.0


class TensorTraffic(NamedTuple):
    """What a launch did to one tensor, in bytes."""

    size: int
    read: int  # each byte once, however often it was loaded
    written: int
    # The bytes moved by accesses of each width: {16: 4096, 2: 6} is 256 vectors and three halves.
    loads: dict[int, int]
    stores: dict[int, int]
    # Loads and stores together, with each block counting a sector or a byte once.
    block_sectors: int
    block_bytes: int


class Site(NamedTuple):
    """The traffic of one instruction that accessed memory."""

    source: str
    opcode: str
    requests: int
    bytes: int
    sectors: int  # 0 for shared memory
    conflicts: int


@dataclass(frozen=True)
class Counts:
    kernel: str
    blocks: int
    blocks_run: int
    threads: int  # per block
    code_instructions: int  # in the kernel, run or not
    warp_instructions: int
    thread_instructions: int  # including those that a predicate turned off
    loads: Traffic
    stores: Traffic
    shared_requests: int
    bank_conflicts: int  # the extra passes through shared memory that conflicts caused
    barriers: int  # `bar.sync`, per warp
    shuffles: int  # `shfl` and `redux`, per warp
    # How often in a row a block's slowest warp waited for global memory, summed over the blocks.
    round_trips: int
    sites: tuple[Site, ...]
    tensors: tuple[TensorTraffic, ...]

    @property
    def bytes_moved(self) -> int:
        """The bytes loaded and stored. What a block loads several times counts once."""
        return self.loads.block_bytes + self.stores.block_bytes

    @property
    def instructions_per_byte(self) -> float:
        return self.thread_instructions / max(self.bytes_moved, 1)


def summarize(
    kernel: LoweredKernel,
    job: Job,
    counters: NDArray[np.uint64],
    spans: Iterable[Span],
    tensors: tuple[TensorTraffic, ...],
) -> Counts:
    """Sum up the core's `counters`, which have a row for each micro-op and a column for each `Counter`."""

    def executed(counter: Counter, *prefixes: str) -> int:
        return int(counters[kernel.rows(*prefixes), counter].sum())

    accesses = np.flatnonzero(counters[:, Counter.REQUESTS]).tolist()
    # Only an access to global memory has sectors.
    in_global = [row for row in accesses if counters[row, Counter.SECTORS]]
    in_shared = counters[[row for row in accesses if not counters[row, Counter.SECTORS]]].sum(0).tolist()

    # Each span has a `BlockTraffic` of three figures for its loads, and another for its stores.
    block_loads, block_stores = np.array([span.by_block for span in spans]).reshape(-1, 2, 3).sum(0).tolist()

    def traffic(merged: Sequence[int], *prefixes: str) -> Traffic:
        rows = [row for row in in_global if kernel.origins[row].opcode.startswith(prefixes)]
        columns = [Counter.REQUESTS, Counter.BYTES, Counter.SECTORS, Counter.PARTIAL, Counter.LINES]
        return Traffic(*counters[rows].sum(0)[columns].tolist(), *merged)

    def site(row: int) -> Site:
        columns = [Counter.REQUESTS, Counter.BYTES, Counter.SECTORS, Counter.CONFLICTS]
        origin = kernel.origins[row]
        return Site(origin.source, origin.opcode, *counters[row, columns].tolist())

    return Counts(
        kernel=kernel.name,
        blocks=math.prod(job.grid),
        blocks_run=job.block_count,
        threads=math.prod(job.block),
        code_instructions=len(kernel.starts) - len(kernel.rows(*_UNCOUNTED)),
        warp_instructions=executed(Counter.WARPS, "") - executed(Counter.WARPS, *_UNCOUNTED),
        thread_instructions=executed(Counter.THREADS, "") - executed(Counter.THREADS, *_UNCOUNTED),
        loads=traffic(block_loads, "ld", "cp"),
        stores=traffic(block_stores, "st", "atom"),
        shared_requests=in_shared[Counter.REQUESTS],
        bank_conflicts=in_shared[Counter.CONFLICTS],
        barriers=executed(Counter.WARPS, "bar.sync", "barrier"),
        shuffles=executed(Counter.WARPS, "shfl", "redux"),
        round_trips=job.round_trips,
        sites=tuple(map(site, accesses)),
        tensors=tensors,
    )
