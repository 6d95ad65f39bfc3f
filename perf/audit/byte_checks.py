"""Tests the model of bytes against the emulator's count, on shapes small enough to execute in full."""

from collections.abc import Hashable, Sequence

import torch

from ..emulator import execution, launches
from ..workloads import Workload, layers
from .records import ByteCheck
from .traffic import launch_bytes

# The model counts every per-channel tensor once and in full. The norms' kernels differ from that a little:
# they skip some rows of `stats`, and they both read and write the running statistics. Over a forward and a
# backward pass, the difference is at most this many float32 values per channel, plus the 8-byte counter.
_MAX_CHANNEL_VALUES_OFF = 6


def count(
    workloads: Sequence[Workload], layouts: Sequence[str], dtype: str, backend: str
) -> dict[str, ByteCheck]:
    """Check the first workload of each kind, in each layout."""

    def kind(workload: Workload) -> Hashable:
        """Batch norms of all ranks have the same kernels."""
        layer = None if workload.is_batch_norm else workload.layer
        return layer, workload.group, workload.training, workload.residual

    kinds = {
        kind(workload): workload for workload in reversed(workloads) if backend in workload.kernel_backends
    }
    return {
        f"{workload.id} {layout} {backend}": _count(workload.shrunk(), layout, dtype, backend)
        for workload in reversed(kinds.values())
        for layout in layouts
    }


def _count(workload: Workload, layout: str, dtype: str, backend: str) -> ByteCheck:
    function, parameters = layers.ours(workload, "cpu")
    inputs = layers.empty_inputs(workload, layout, dtype, "cpu")
    for tensor in inputs:
        tensor.detach().normal_()
    modelled: list[int] = []
    counted: list[int] = []

    def execute(launch: launches.CaughtLaunch) -> None:
        modelled.append(launch_bytes(launch.tensors))
        counted.extend(tensor.read + tensor.written for tensor in execution.execute(launch).tensors)

    with launches.diverted(backend, execute, launches.small_device(backend)):
        output = function(*inputs)
        torch.autograd.grad(output, (*inputs, *parameters), torch.ones_like(output))
    allowed = 4 * _MAX_CHANNEL_VALUES_OFF * workload.shape[1] + 8 if workload.is_norm else 0
    return ByteCheck(sum(modelled), sum(counted), allowed)
