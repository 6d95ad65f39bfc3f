"""Launches PTX on CPU tensors."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from . import native
from .builder import LoweredKernel
from .counts import Counts, summarize
from .errors import Fault
from .lower import load
from .regions import Regions

# An H100's limits.
_MAX_THREADS, _MAX_SHARED_BYTES = 1024, 227 * 1024
_MAX_GRID = (2**31 - 1, 65535, 65535)


def parameter_sizes(ptx: str) -> list[int]:
    """Return the bytes that each of the kernel's parameters takes."""
    return [parameter.size for parameter in load(ptx).parameters]


def launch(
    ptx: str,
    grid: Sequence[int],
    block: Sequence[int],
    parameters: Sequence[bytes],
    tensors: Sequence[Tensor],
    *,
    shared_bytes: int = 0,
    blocks: Sequence[int] | None = None,
    both_orders: bool = True,
    redundant_loads: bool = False,
    single_stores: bool = False,
) -> Counts:
    """Run the kernel in `ptx`, which may touch `tensors` and nothing else. Raise Fault if it misbehaves.

    `shared_bytes` is the dynamic shared memory. `blocks` are the indices of the blocks to run, by default
    all.

    With `both_orders`, the launch runs twice, because some races show in only one order. First its blocks and
    warps run from last to first. Then memory is put back, they run from first to last, and they must store
    the same bits.

    A load that races with another thread's store is a fault. `redundant_loads` relaxes that for Triton, where
    every thread of a block loads a scalar that only one of them goes on to use and overwrite. Within a block,
    a racing load then gives undefined bits, which are a fault only if they are used.

    Two stores to one byte are a fault if they race. With `single_stores`, they are a fault in any case.
    """
    kernel = load(ptx)
    grid, block = (*grid, 1, 1)[:3], (*block, 1, 1)[:3]
    shared_bytes += kernel.static_shared_bytes
    fits = all(0 < size <= limit for size, limit in zip(grid, _MAX_GRID, strict=True))
    if not (fits and 0 < math.prod(block) <= _MAX_THREADS and shared_bytes <= _MAX_SHARED_BYTES):
        raise Fault(f"refused: {kernel.name} with grid {grid}, block {block}, {shared_bytes} shared bytes")

    regions = Regions(tensors)
    arrays: dict[str, NDArray[Any]] = {
        "constants": np.array([(register, value) for value, register in kernel.constants.items()], np.uint64),
        "blocks": np.array(range(math.prod(grid)) if blocks is None else blocks, np.uint64),
        "parameters": np.frombuffer(_laid_out(kernel, parameters), np.uint8),
        "counters": np.zeros((len(kernel.ops), len(native.Counter)), np.uint64),
    }
    job = native.Job(
        ops=ctypes.addressof(kernel.code),
        spans=ctypes.addressof(regions.spans),
        **{name: array.ctypes.data for name, array in arrays.items()},
        op_count=len(kernel.ops),
        constant_count=len(kernel.constants),
        span_count=len(regions.spans),
        block_count=len(arrays["blocks"]),
        parameter_bytes=len(arrays["parameters"]),
        registers=kernel.registers,
        shared_bytes=shared_bytes,
        both_orders=both_orders,
        redundant_loads=redundant_loads,
        single_stores=single_stores,
        grid=grid,
        block=block,
    )
    if not native.library().run(ctypes.byref(job)):
        where = kernel.name
        if job.fault_op >= 0:
            origin = kernel.origins[job.fault_op]
            where += f", block {job.fault_block}, thread {job.fault_thread}: `{origin}` {origin.source}"
        raise Fault(f"{job.fault.decode()}\n  in {where}")
    return summarize(kernel, job, arrays["counters"], regions.spans, regions.traffic())


def _laid_out(kernel: LoweredKernel, parameters: Sequence[bytes]) -> bytes:
    """Return the parameters as one block of bytes, each at the offset that the kernel expects."""
    given, wanted = (
        [len(parameter) for parameter in parameters],
        [parameter.size for parameter in kernel.parameters],
    )
    if given != wanted:
        raise Fault(f"refused: {kernel.name} takes parameters of {wanted} bytes, not {given}")
    packed = b""
    for offset, parameter in zip(kernel.parameter_offsets, parameters, strict=True):
        packed = packed.ljust(offset, b"\0") + parameter
    return packed
