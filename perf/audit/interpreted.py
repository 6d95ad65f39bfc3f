"""Checks the model of bytes against the addresses that Triton's interpreter sees on small shapes."""

import os
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import gpu_nn2d

from .. import layers
from ..workloads import Workload
from .traffic import launch_bytes

# The model takes all of a per-channel tensor, once. Kernels skip rows of `stats`, and both read and write
# the running statistics: in a forward and backward pass, up to this many float32 vectors and the counter.
_VECTORS_OFF = 6


def prepare() -> None:
    """Call this in a process that has not imported Triton yet."""
    os.environ["TRITON_INTERPRET"] = "1"


def count(workloads: Sequence[Workload], layouts: Sequence[str], dtype: str) -> dict[str, list[int]]:
    """Return modelled bytes, counted bytes and the allowed difference, for one workload of each kind."""
    kinds = {(each.layer, each.group, each.training, each.residual): each for each in reversed(workloads)}
    return {
        f"{workload.id} {layout}": _count(workload.shrunk(), layout, dtype)
        for workload in reversed(kinds.values())
        for layout in layouts
    }


def _count(workload: Workload, layout: str, dtype: str) -> list[int]:
    from gpu_nn2d.triton_kernels import device

    from ..triton_interpreter import watching

    function, parameters = layers.ours(workload, "cpu")
    inputs = layers.empty_inputs(workload, layout, dtype, "cpu")
    for each in inputs:
        each.detach().normal_()
    modelled, launch = [], device.launch

    def modelling(plan: device.Launch, index: int, *arguments: Any) -> None:
        modelled.append(launch_bytes(each for each in arguments if isinstance(each, Tensor)))
        launch(plan, index, *arguments)

    # On so small a device, tiny tensors get the plans of large ones.
    small = device.Device(processors=1, large_bytes=0)
    with (
        mock.patch.multiple(device, describe=lambda index: small, launch=modelling),
        watching() as launches,
        gpu_nn2d.use_backend("triton"),
    ):
        output = function(*inputs)
        torch.autograd.grad(output, (*inputs, *parameters), torch.ones_like(output))
    allowed = 4 * _VECTORS_OFF * workload.shape[1] + 8 if workload.is_batch_norm else 0
    return [sum(modelled), sum(each.bytes for each in launches), allowed]
