"""Checks the model of bytes against what whole launches touch, on shapes small enough to execute in full."""

from collections.abc import Sequence

import torch

from ..emulator import execution, launches
from ..workloads import Workload, layers
from .traffic import launch_bytes

# The model takes all of a per-channel tensor, once. Kernels skip rows of `stats`, and both read and write
# the running statistics: in a forward and backward pass, up to this many float32 vectors and the counter.
_VECTORS_OFF = 6


def count(
    workloads: Sequence[Workload], layouts: Sequence[str], dtype: str, backend: str
) -> dict[str, list[int]]:
    """Return modelled bytes, counted bytes and the allowed difference, for one workload of each kind."""
    kinds = {(each.layer, each.group, each.training, each.residual): each for each in reversed(workloads)}
    return {
        f"{workload.id} {layout} {backend}": _count(workload.shrunk(), layout, dtype, backend)
        for workload in reversed(kinds.values())
        for layout in layouts
    }


def _count(workload: Workload, layout: str, dtype: str, backend: str) -> list[int]:
    function, parameters = layers.ours(workload, "cpu")
    inputs = layers.empty_inputs(workload, layout, dtype, "cpu")
    for each in inputs:
        each.detach().normal_()
    modelled: list[int] = []
    counted: list[int] = []

    def execute(launch: launches.CaughtLaunch) -> None:
        modelled.append(launch_bytes(launch.tensors))
        counted.extend(each.read + each.written for each in execution.execute(launch).tensors)

    with launches.diverted(backend, execute, launches.small_device(backend)):
        output = function(*inputs)
        torch.autograd.grad(output, (*inputs, *parameters), torch.ones_like(output))
    allowed = 4 * _VECTORS_OFF * workload.shape[1] + 8 if workload.is_batch_norm else 0
    return [sum(modelled), sum(counted), allowed]
