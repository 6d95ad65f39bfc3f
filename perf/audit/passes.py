"""Walks a workload at full size on meta tensors, and describes each launch."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ..emulator.cards import H100_CARD, Card
from ..emulator.launches import CaughtLaunch, collecting
from ..emulator.ptx.counts import SECTOR
from ..emulator.ptx.regions import distinct_bytes
from ..workloads import Workload, layers
from . import records
from .sampling import Sampling
from .traffic import TorchOps, launch_bytes

_LINE_BYTES = 128


class Trace(NamedTuple):
    """One direction of a workload."""

    launches: list[CaughtLaunch]
    torch_ops: list[str]


class SampledLaunch(NamedTuple):
    """A launch, and what executing a sample of its blocks showed."""

    figures: records.LaunchFigures
    threads: int  # of a block
    # The image-sized tensors. Per-channel data, partial sums and masks are left out.
    read: list[Tensor]
    written: list[Tensor]


def trace(workload: Workload, layout: str, dtype: str, backend: str, card: Card = H100_CARD) -> list[Trace]:
    """Return the forward and the backward pass."""
    function, parameters = layers.ours(workload, "meta")
    inputs = layers.empty_inputs(workload, layout, dtype, "meta")
    gpu = card.gpu
    with collecting(backend, gpu) as forward, TorchOps() as forward_ops:
        output = function(*inputs)
    grad = torch.empty_like(output)
    with collecting(backend, gpu) as backward, TorchOps() as backward_ops:
        torch.autograd.grad(output, (*inputs, *parameters), grad)
    return [
        Trace(launches, [name for name, _ in mode.ops])
        for launches, mode in ((forward, forward_ops), (backward, backward_ops))
    ]


def _narrowest(bytes_by_width: Iterable[dict[int, int]]) -> int | None:
    """Find the access width that moved most of each tensor's bytes, and return the least of those."""
    return min((max(moved, key=moved.__getitem__) for moved in bytes_by_width if moved), default=None)


def summarize(workload: Workload, launch: CaughtLaunch, sample: Sampling) -> SampledLaunch:
    counts, moved = sample.counts, launch_bytes(launch.tensors)
    least = max(torch.Size(shape).numel() for shape in (workload.shape, workload.output_shape)) / 4
    images = [
        (tensor, traffic)
        for tensor, traffic in zip(launch.tensors, counts.tensors, strict=True)
        if tensor.dim() == 4 and tensor.numel() >= least and traffic.block_bytes
    ]
    figures = records.LaunchFigures(
        kernel=launch.kernel,
        programs=launch.blocks,
        bytes=moved,
        load_width=_narrowest(traffic.loads for _, traffic in images),
        store_width=_narrowest(traffic.stores for _, traffic in images),
        registers=sample.resources.registers,
        spill_bytes=sample.resources.spill_bytes,
        instructions=counts.code_instructions,
        per_element=None,
        resident=sample.resident,
        round_trips=round(counts.round_trips / counts.blocks_run, 1),
        waits=sample.waits,
    )
    if images:
        # The sample's part of the launch is its part of the images. Whatever else its blocks load again
        # and again, such as per-channel values, then counts against them.
        touched = sum(traffic.block_bytes for _, traffic in images)
        sampled_bytes = moved * touched / sum(distinct_bytes(tensor) for tensor, _ in images)
        figures.per_element = round(counts.thread_instructions * records.ELEMENT_BYTES / sampled_bytes, 1)
        figures.lines = round(_LINE_BYTES * (counts.loads.lines + counts.stores.lines) / sampled_bytes, 1)
        figures.bank_passes = round(_LINE_BYTES * counts.bank_conflicts / sampled_bytes, 1)
        uses = (traffic.block_bytes / (SECTOR * traffic.block_sectors) for _, traffic in images)
        figures.sector_use = round(min(uses), 2)
    return SampledLaunch(
        figures,
        launch.threads,
        read=[tensor for tensor, traffic in images if traffic.read],
        written=[tensor for tensor, traffic in images if traffic.written],
    )
