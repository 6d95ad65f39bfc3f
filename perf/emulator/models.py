"""Whole models with convolutions that only allocate, for where there is no cuDNN or cuBLAS."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

# The one model that is not torchvision's: timm's SE-ResNet-50, with the drop path of its usual recipe.
TIMM_MODEL = "seresnet50_drop_path"


class Allocate(torch.autograd.Function):
    """Allocates a result and its gradient in the layout that cuDNN would give them.

    A real convolution of meta tensors would not keep the layout.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, shape: tuple[int, ...], layout: torch.memory_format
    ) -> Tensor:
        ctx.input_shape, ctx.layout = x.shape, layout
        return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        grad_input = torch.empty(
            ctx.input_shape, dtype=grad.dtype, device=grad.device, memory_format=ctx.layout
        )
        return grad_input, None, None, None


def _convolution(conv: Any, layout: torch.memory_format) -> Any:
    @functools.cache
    def output_shape(shape: torch.Size) -> tuple[int, ...]:
        axes = zip(shape[2:], conv.padding, conv.dilation, conv.kernel_size, conv.stride, strict=True)
        plane = (
            (size + 2 * pad - dilation * (kernel_size - 1) - 1) // stride + 1
            for size, pad, dilation, kernel_size, stride in axes
        )
        return shape[0], conv.out_channels, *plane

    return lambda x, weight, bias: Allocate.apply(x, weight, output_shape(x.shape), layout)


def _linear(linear: nn.Linear) -> Any:
    return lambda x: Allocate.apply(x, linear.weight, (len(x), linear.out_features), torch.contiguous_format)


def _build(name: str) -> Any:
    if name == TIMM_MODEL:
        import timm

        return timm.create_model("seresnet50", drop_path_rate=0.05)
    import torchvision

    return torchvision.models.get_model(name, weights=None)


def allocating(name: str, layout: torch.memory_format, device: str) -> nn.Module:
    """Return a stock model whose convolutions and linear layers compute nothing.

    Given bfloat16 images, it runs as under autocast: everything is bfloat16 except batch norm's parameters.
    """
    with torch.device("cpu" if name.startswith("regnet") else "meta"):  # RegNet computes its widths in torch.
        model: nn.Module = _build(name)
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            # Its `forward` stays, or `fuse` would not trust it inside a squeeze-excite block.
            module._conv_forward = _convolution(module, layout)  # type: ignore[method-assign]
        elif isinstance(module, nn.Linear):
            module.forward = _linear(module)  # type: ignore[method-assign]
    return model.to_empty(device=device)
