"""Walks a workload at full size on meta tensors, and describes each launch."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import layers
from ..emulator.launches import Launch, collecting
from ..workloads import Workload
from . import records
from .sampling import Sample
from .traffic import TorchOps, launch_bytes

# The instruction budget is per half-precision element that is read once and written once.
_ELEMENT_BYTES = 4


class Trace(NamedTuple):
    """One direction of a workload."""

    launches: list[Launch]
    torch_ops: list[str]


class Step(NamedTuple):
    """A launch, and what executing a sample of its blocks showed."""

    figures: records.Launch
    threads: int  # of a block
    # The image-sized tensors. Per-channel data, partial sums and masks are left out.
    read: list[Tensor]
    written: list[Tensor]


def trace(workload: Workload, layout: str, dtype: str, backend: str) -> list[Trace]:
    """Return the forward and the backward pass."""
    function, parameters = layers.ours(workload, "meta")
    inputs = layers.empty_inputs(workload, layout, dtype, "meta")
    with collecting(backend) as forward, TorchOps() as forward_ops:
        output = function(*inputs)
    grad = torch.empty_like(output)
    with collecting(backend) as backward, TorchOps() as backward_ops:
        torch.autograd.grad(output, (*inputs, *parameters), grad)
    return [
        Trace(launches, [name for name, _ in mode.ops])
        for launches, mode in ((forward, forward_ops), (backward, backward_ops))
    ]


def _narrowest(bytes_by_width: Iterable[dict[int, int]]) -> int | None:
    """Find the access width that moved most of each tensor's bytes, and return the least of those."""
    return min((max(moved, key=moved.__getitem__) for moved in bytes_by_width if moved), default=None)


def describe(workload: Workload, launch: Launch, sample: Sample) -> Step:
    counts, moved = sample.counts, launch_bytes(launch.tensors)
    least = max(torch.Size(shape).numel() for shape in (workload.shape, workload.output_shape)) / 4
    images = [
        (tensor, traffic)
        for tensor, traffic in zip(launch.tensors, counts.tensors, strict=True)
        if tensor.dim() == 4 and tensor.numel() >= least
    ]
    executed = counts.thread_instructions * counts.blocks / counts.blocks_run
    figures = records.Launch(
        kernel=launch.kernel,
        programs=launch.blocks,
        bytes=moved,
        load_width=_narrowest(traffic.loads for _, traffic in images),
        store_width=_narrowest(traffic.stores for _, traffic in images),
        registers=sample.resources.registers,
        spill_bytes=sample.resources.spill_bytes,
        instructions=counts.code_instructions,
        per_element=round(executed * _ELEMENT_BYTES / moved, 1) if images else None,
    )
    return Step(
        figures,
        launch.threads,
        read=[tensor for tensor, traffic in images if traffic.read],
        written=[tensor for tensor, traffic in images if traffic.written],
    )
