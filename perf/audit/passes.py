"""Catches the launches of a workload's two passes, and turns a sample of each launch into its figures."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from gpu_nn2d._plan_tools import LINE_BYTES

from ..emulator.cards import H100_CARD, Card
from ..emulator.launches import CaughtLaunch, collecting
from ..emulator.ptx.counts import SECTOR
from ..emulator.ptx.regions import distinct_bytes
from ..workloads import Workload, layers
from . import records
from .sampling import BlockSample
from .traffic import TorchOps, launch_bytes


class Trace(NamedTuple):
    """What one pass of a workload launches, and the names of the torch ops that it runs besides."""

    launches: list[CaughtLaunch]
    torch_ops: list[str]


class SampledLaunch(NamedTuple):
    """A launch's figures, with the further facts from which `findings` explains a miss."""

    figures: records.LaunchFigures
    threads: int  # of a block
    # The images that the launch reads and writes, without per-channel values, partials, masks and indices.
    read: list[Tensor]
    written: list[Tensor]


def trace(workload: Workload, layout: str, dtype: str, backend: str, card: Card = H100_CARD) -> list[Trace]:
    """Return the forward and the backward pass. The layer runs on meta tensors, so any size is cheap."""
    function, parameters = layers.ours(workload, "meta")
    inputs = layers.empty_inputs(workload, layout, dtype, "meta")
    gpu = card.gpu
    with collecting(backend, gpu) as forward, TorchOps() as forward_ops:
        output = function(*inputs)
    grad = torch.empty_like(output)
    with collecting(backend, gpu) as backward, TorchOps() as backward_ops:
        torch.autograd.grad(output, (*inputs, *parameters), grad)
    callers_ops = layers.GATE_OPS if workload.excite else ()
    return [
        Trace(launches, [op.name for op in mode.ops if op.name not in callers_ops])
        for launches, mode in ((forward, forward_ops), (backward, backward_ops))
    ]


def _access_width(bytes_by_width: Iterable[dict[int, int]]) -> int | None:
    """Return the access width of the tensor that is accessed worst, given each tensor's bytes by width.

    A tensor's width is the one that moved most of its bytes, so a few scalar accesses at an edge do not count
    against it. `[{16: 4096, 2: 6}, {8: 512}]` has the widths 16 and 8, and gives 8.
    """
    widths = (max(moved, key=moved.__getitem__) for moved in bytes_by_width if moved)
    return min(widths, default=None)


def summarize(workload: Workload, launch: CaughtLaunch, sample: BlockSample) -> SampledLaunch:
    """Return the figures of a whole launch, from the counts of the few blocks that were executed."""
    counts, moved = sample.counts, launch_bytes(launch.tensors)
    # An image is a floating-point tensor with at least a quarter of the elements of the layer's larger side.
    # Those of a broadcast count once, so the gradient of a mean loss is no image.
    min_image_elements = (
        max(torch.Size(shape).numel() for shape in (workload.shape, workload.output_shape)) / 4
    )
    images = [
        (tensor, traffic)
        for tensor, traffic in zip(launch.tensors, counts.tensors, strict=True)
        if tensor.dim() == 4
        and tensor.is_floating_point()
        and distinct_bytes(tensor) >= min_image_elements * tensor.itemsize
        and traffic.block_bytes
    ]
    figures = records.LaunchFigures(
        kernel=launch.kernel,
        programs=launch.blocks,
        bytes=moved,
        load_width=_access_width(traffic.loads for _, traffic in images),
        store_width=_access_width(traffic.stores for _, traffic in images),
        registers=sample.resources.registers,
        spill_bytes=sample.resources.spill_bytes,
        instructions=counts.code_instructions,
        per_element=None,
        resident=sample.resident,
        round_trips=round(counts.round_trips / counts.blocks_run, 1),
        waits=sample.waits,
    )
    if images:
        # The next figures are per byte, so they need the bytes that the sampled blocks stand for. Blocks that
        # touched 1% of the images stand for 1% of the launch's bytes. Counting what they loaded would flatter
        # them: if every block loads the same per-channel values again, that is a cost and not useful work.
        touched_bytes = sum(traffic.block_bytes for _, traffic in images)
        image_bytes = sum(distinct_bytes(tensor) for tensor, _ in images)
        sampled_bytes = moved * touched_bytes / image_bytes
        figures.per_element = round(counts.thread_instructions * records.ELEMENT_BYTES / sampled_bytes, 1)
        figures.lines = round(LINE_BYTES * (counts.loads.lines + counts.stores.lines) / sampled_bytes, 1)
        figures.bank_passes = round(LINE_BYTES * counts.bank_conflicts / sampled_bytes, 1)
        uses = (traffic.block_bytes / (SECTOR * traffic.block_sectors) for _, traffic in images)
        figures.sector_use = round(min(uses), 2)
    return SampledLaunch(
        figures,
        launch.threads,
        read=[tensor for tensor, traffic in images if traffic.read],
        written=[tensor for tensor, traffic in images if traffic.written],
    )
