"""Softmax2d."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends.choice import Backend, backward_kernels, choose
from .._backends.protocol import Kernels
from .._backends.torch_ops import softmax as torch_ops
from .._backends.tracing import is_eager
from .arguments import autocast_dtype, check_tensor, needs_grad
from .layout import NCHW, as_image, empty, layout_of, to_layout


def softmax2d(input: Tensor, *, keep_layout: bool = False) -> Tensor:
    """Softmax over the channels of a `[C, H, W]` or `[N, C, H, W]` tensor.

    The result is NCHW, as stock's is, unless `keep_layout` asks for the input's layout.
    """
    check_tensor(input, "input")
    if isinstance(input, torch.fx.Proxy):
        return F.softmax(input, -3)
    if input.dim() not in (3, 4):
        raise ValueError(f"Softmax2d: expected input to be 3D or 4D, got {input.dim()}D instead")

    backend = choose("softmax", input) if is_eager(input) else None
    if backend is None or backend.kernels is None:
        y = F.softmax(input, -3)
        return to_layout(y, layout_of(input)) if keep_layout else y
    layout = layout_of(input) if keep_layout else NCHW
    dtype = autocast_dtype(input, backend)
    if needs_grad(input):
        return _Softmax.apply(input, layout, dtype, backend)
    return _forward(input, layout, dtype, backend.kernels)


def _forward(x: Tensor, layout: torch.memory_format, dtype: torch.dtype, kernels: Kernels) -> Tensor:
    y = empty(x, x.shape, layout, dtype)
    kernels.softmax_forward(as_image(x), as_image(y))
    return y


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, layout: torch.memory_format, dtype: torch.dtype, backend: Backend
    ) -> Tensor:
        assert backend.kernels is not None
        y = _forward(x, layout, dtype, backend.kernels)
        ctx.save_for_backward(y)
        ctx.call = layout_of(x), x.dtype, backend
        return y

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None]:
        (y,) = ctx.saved_tensors
        layout, dtype, backend = ctx.call
        kernels = backward_kernels("softmax_backward", backend, grad_output)
        if kernels is None:
            return torch_ops.backward(grad_output, y).to(dtype), None, None, None
        grad_input = empty(y, y.shape, layout, dtype)
        kernels.softmax_backward(as_image(grad_output), as_image(y), as_image(grad_input))
        return grad_input, None, None, None
