"""Counts the kernel variants that whole training steps would compile. Nothing is compiled or computed."""

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

import gpu_nn2d

from ..bench.models import BATCH
from ..emulator import compilers
from ..emulator.launches import collecting
from ..workloads import LAYOUTS

_MODELS = {"resnet50": "ResNet-50", "densenet121": "DenseNet-121"}
# Twenty sizes, odd and even, whose planes have every alignment.
_OTHER_SIZES = range(128, 428, 15)


class _Convolution(torch.autograd.Function):
    """Gives the shapes and layouts that cuDNN would. A convolution of meta tensors does not keep layouts."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, conv: nn.Conv2d, layout: torch.memory_format) -> Tensor:
        ctx.empty = functools.partial(torch.empty, dtype=x.dtype, device=x.device, memory_format=layout)
        ctx.shape = x.shape
        geometry: Any = zip(x.shape[2:], conv.padding, conv.kernel_size, conv.stride, strict=True)
        plane = ((size + 2 * padding - kernel) // stride + 1 for size, padding, kernel, stride in geometry)
        return ctx.empty((len(x), conv.out_channels, *plane))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.empty(ctx.shape), None, None, None


def _convolve(conv: nn.Conv2d, layout: torch.memory_format, x: Tensor) -> Tensor:
    return _Convolution.apply(x, conv.weight, conv, layout)


def _build(name: str, layout: str) -> nn.Module:
    """Return the model as autocast runs it: bfloat16, but for batch norm's parameters."""
    import torchvision

    with torch.device("meta"):
        model = torchvision.models.get_model(name, weights=None)
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.forward = functools.partial(_convolve, module, LAYOUTS[layout])  # type: ignore[method-assign]
        elif isinstance(module, nn.Linear):
            module.bfloat16()
    return gpu_nn2d.fuse(model)


def _step(model: nn.Module, size: int, backend: str) -> set[Hashable]:
    images = torch.empty((*BATCH[:2], size, size), dtype=torch.bfloat16, device="meta")
    with collecting(backend) as launches:
        scores = model(images)
        scores.backward(torch.empty_like(scores))
    model.zero_grad()
    return set(map(compilers.variant, launches))


def count(layout: str, backend: str) -> dict[str, int]:
    """Return the number of variants in each scenario, for fused models."""
    counts = {}
    for name, title in _MODELS.items():
        model = _build(name, layout)
        first = _step(model, BATCH[2], backend)
        counts[f"{title} step, {layout}"] = len(first)
        if name == "resnet50":
            others = set().union(*(_step(model, size, backend) for size in _OTHER_SIZES))
            counts[f"{title}, added by {len(_OTHER_SIZES)} image sizes, {layout}"] = len(others - first)
    return counts
