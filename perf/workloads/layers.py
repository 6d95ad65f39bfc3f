"""Builds a workload's layer, ours or stock, and the tensors that it is called on."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gpu_nn2d

from .catalog import DTYPES, LAYOUTS, Workload

# In place where that is stock's cheapest form. The others would then copy their input for backward.
_STOCK_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "leaky_relu": F.leaky_relu_,
    "relu6": F.relu6,
    "silu": F.silu,
    "hardswish": F.hardswish,
    "gelu": F.gelu,
}

Device = torch.device | str
# A function of the workload's inputs, and the parameters that receive gradients.
Layer = tuple[Callable[..., Tensor], tuple[Tensor, ...]]


def ours(workload: Workload, device: Device) -> Layer:
    module = _module(getattr(gpu_nn2d, workload.layer), workload, device)
    function = functools.partial(module, activation=workload.activation) if workload.activation else module
    return function, tuple(module.parameters())


def stock(workload: Workload, device: Device) -> Layer:
    module = _module(getattr(nn, workload.layer), workload, device)
    activate = _STOCK_ACTIVATIONS[workload.activation] if workload.activation else None

    def function(x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = module(x)
        if residual is not None:
            y += residual
        return activate(y) if activate else y

    return function, tuple(module.parameters())


def _module(kind: type[nn.Module], workload: Workload, device: Device) -> nn.Module:
    """Parameters stay float32, as under autocast. They are the same in each instance, and not 0 or 1."""
    module = kind(**workload.args).train(workload.training)
    for index, tensor in enumerate(module.state_dict().values()):
        if tensor.is_floating_point():
            tensor.copy_(torch.linspace(0.5, 1.5, len(tensor)).roll(index))
    return module.to(device)


def empty_inputs(workload: Workload, layout: str, dtype: str, device: Device) -> tuple[Tensor, ...]:
    """Return the input, and the residual if there is one. Their memory is untouched."""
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
