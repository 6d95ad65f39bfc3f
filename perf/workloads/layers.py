"""Builds a workload's layer, ours or stock, and the tensors that it is called on."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gpu_nn2d

from .catalog import DTYPES, LAYOUTS, Workload

# ReLU and leaky ReLU work in place, which is stock's cheapest form. The others would gain nothing by that,
# because they would have to copy their input for backward.
_STOCK_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "leaky_relu": F.leaky_relu_,
    "relu6": F.relu6,
    "silu": F.silu,
    "hardswish": F.hardswish,
    "gelu": F.gelu,
}


class BuiltLayer(NamedTuple):
    function: Callable[..., Tensor]  # takes what `empty_inputs` returns
    parameters: tuple[Tensor, ...]


def ours(workload: Workload, device: torch.device | str) -> BuiltLayer:
    """Build our layer, with the workload's add and activation fused into it."""
    module = _module(getattr(gpu_nn2d, workload.layer), workload, device)
    function = functools.partial(module, activation=workload.activation) if workload.activation else module
    return BuiltLayer(function, tuple(module.parameters()))


def stock(workload: Workload, device: torch.device | str) -> BuiltLayer:
    """Build torch's layer, followed by the workload's add and activation as separate ops."""
    module = _module(getattr(nn, workload.layer), workload, device)
    activate = _STOCK_ACTIVATIONS[workload.activation] if workload.activation else None

    def function(x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = module(x)
        if residual is not None:
            y += residual
        return activate(y) if activate else y

    return BuiltLayer(function, tuple(module.parameters()))


def _module(kind: type[nn.Module], workload: Workload, device: torch.device | str) -> nn.Module:
    """Build a module whose parameters and buffers are the same every time, and lie between 0.5 and 1.5.

    The defaults of 0 and 1 could hide a mistake. The parameters stay float32, as they do under autocast.
    """
    module = kind(**workload.args).train(workload.training)
    for index, tensor in enumerate(module.state_dict().values()):
        if tensor.is_floating_point():
            tensor.copy_(torch.linspace(0.5, 1.5, len(tensor)).roll(index))
    return module.to(device)


def empty_inputs(
    workload: Workload, layout: str, dtype: str, device: torch.device | str
) -> tuple[Tensor, ...]:
    """Return the input, and the residual if there is one. Their values are not initialised."""
    return tuple(
        torch.empty(
            workload.shape,
            dtype=DTYPES[dtype],
            device=device,
            memory_format=LAYOUTS[layout],
            requires_grad=True,
        )
        for _ in range(1 + workload.residual)
    )
