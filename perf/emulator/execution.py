"""Runs gpu_nn2d's kernels on CPU tensors, as the PTX that a GPU would be given."""

import mmap
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpu_nn2d._cupy_kernels.runtime import _DEFAULT_SHARED_BYTES
from gpu_nn2d._gpu import H100

from ..common.errors import UsageError
from . import compilers, launches, ptx
from .launches import CaughtLaunch
from .ptx.native import COMPILER
from .ptx.regions import extent

# The CuPy backend pads ReLU's bit mask to whole 4-byte words, which its atomics need. So up to three bytes at
# the end of a mask may stay unwritten.
_MASK_PADDING = 3
_MAP_NORESERVE = 0x4000  # Python names it only from 3.13.


class Executed(NamedTuple):
    """A launch's plan, and what the executor counted while it ran the launch."""

    plan: Any  # the backend's own `Launch`
    counts: ptx.Counts


def require(backend: str) -> None:
    """Raise UsageError, with the cause, if this machine cannot execute the backend's kernels."""
    compilers.version(backend)
    if not shutil.which(COMPILER):
        raise UsageError(f"executing kernels on the CPU needs {COMPILER}, version 12 or newer")


def execute(
    launch: CaughtLaunch,
    capability: int = compilers.H100_CAPABILITY,
    blocks: Sequence[int] | None = None,
    both_orders: bool = True,
) -> ptx.Counts:
    """Compile a launch and run it, or only `blocks` of it. Raise `ptx.Fault` if it misbehaves."""
    compiled, tensors = compilers.compile_launch(launch, capability), launch.tensors
    counts = ptx.launch(
        compiled.ptx,
        (launch.blocks,),
        (launch.threads,),
        compiled.parameters(),
        tensors,
        shared_bytes=compiled.shared_bytes,
        blocks=blocks,
        both_orders=both_orders,
        redundant_loads=launch.backend == "triton",
        single_stores=launch.backend == "triton",  # CuPy's LRN backward may store channel 0, then correct it.
    )
    # A whole launch that writes to a tensor at all must write all of it.
    if counts.blocks_run == launch.blocks:
        for index, (tensor, traffic) in enumerate(zip(tensors, counts.tensors, strict=True)):
            padding = _MASK_PADDING if launch.backend == "cupy" and tensor.dtype is torch.uint8 else 0
            if 0 < traffic.written < traffic.size - padding:
                raise ptx.Fault(
                    f"unwritten: {traffic.size - traffic.written} bytes of tensor {index} of {launch.kernel}"
                )
    return counts


@contextmanager
def executing(
    backend: str,
    gpu: Any = None,
    capability: int = compilers.H100_CAPABILITY,
    choose_blocks: Callable[[int], Sequence[int]] | None = None,
    both_orders: bool = True,
) -> Iterator[list[Executed]]:
    """Select `backend` for CPU tensors, and execute its launches. Yield a list that grows by one for each.

    Plans are made for `gpu`, by default an H100. `choose_blocks` takes the size of a grid and returns the
    blocks to run; what the others would write then stays as it was.
    """
    require(backend)
    executed: list[Executed] = []
    gpu = gpu or H100

    def run(launch: CaughtLaunch) -> None:
        # The driver refuses a launch with more shared memory than the launcher has asked it to allow.
        if backend == "cupy" and launch.plan.shared_bytes > max(
            gpu.block_shared_bytes, _DEFAULT_SHARED_BYTES
        ):
            raise ptx.Fault(f"refused: {launch.kernel} takes more shared memory than its launcher asks for")
        blocks = choose_blocks(launch.blocks) if choose_blocks else None
        executed.append(Executed(launch.plan, execute(launch, capability, blocks, both_orders)))

    with launches.diverted(backend, run, gpu):
        yield executed


def untouched(like: Tensor) -> Tensor:
    """Return a CPU tensor of zeros with the shape, strides and offset of `like`, which may be a meta tensor.

    Its pages take no memory until they are written, so a few blocks of a launch of any size can run on it.
    """
    size = like.storage_offset() * like.itemsize + extent(like)
    memory = mmap.mmap(-1, int(size), mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return torch.frombuffer(memory, dtype=like.dtype).as_strided(
        like.shape, like.stride(), like.storage_offset()
    )
