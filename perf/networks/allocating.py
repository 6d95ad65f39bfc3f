"""These models with convolutions that only allocate, for where there is no cuDNN or cuBLAS."""

import copy
import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..emulator.models import Allocate
from . import NETWORKS


def _allocator(layer: nn.Module, layout: torch.memory_format) -> Callable[[Tensor], Tensor]:
    """Return what takes the place of the `forward` of a layer, which must still be on the meta device."""
    on_meta = copy.deepcopy(layer)

    @functools.cache
    def output_shape(shape: torch.Size) -> torch.Size:
        output: Tensor = on_meta(torch.empty(shape, device="meta"))
        return output.shape

    return lambda x: Allocate.apply(x.bfloat16(), layer.weight, output_shape(x.shape), layout)


def allocating(name: str, layout: torch.memory_format, device: str) -> nn.Module:
    """Return a stock model whose convolutions and linear layers compute nothing.

    They cast their input to bfloat16, as autocast would. The caller enters autocast for the other layers.
    """
    with torch.device("meta"):
        model = NETWORKS[name].build()
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            own_layout = torch.contiguous_format if isinstance(layer, nn.Linear) else layout
            layer.forward = _allocator(layer, own_layout)  # type: ignore[assignment, method-assign]
    return model.to_empty(device=device)
