"""AdaptiveAvgPool2d."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends.choice import (
    KERNEL_DTYPES,
    Backend,
    backward_kernels,
    choose,
    covering,
    setting,
    torch_backend,
)
from .._backends.torch_ops import pool as torch_ops
from .._backends.torch_ops.precision import widen
from .._backends.tracing import is_compiled, is_eager
from .arguments import check_tensor, is_integer, needs_grad
from .layout import NCHW, as_image, empty, layout_for, layout_of, to_layout


def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None] | None) -> Tensor:
    """Average down, or up, to `output_size`: one size, or a pair in which None keeps the input's size."""
    check_tensor(input, "input")
    requested: Any = output_size
    if isinstance(input, torch.fx.Proxy) or torch.jit.is_tracing():
        return F.adaptive_avg_pool2d(input, requested)

    size = _covered_size(input, requested)
    if is_eager(input):
        if size is None:
            torch_backend("pool", "no kernel for this rank, dtype or output size")
            return F.adaptive_avg_pool2d(input, requested)
        size = int(size[0]), int(size[1])
        backend = _choose(input, size, setting.name)
        return _Pool.apply(input, size, backend) if needs_grad(input) else _forward(input, size, backend)
    # Inductor fuses global pooling with its neighbours.
    if size is not None and is_compiled(input) and size != (1, 1):
        return _pool_op(input, size, setting.name)
    return F.adaptive_avg_pool2d(input, requested)


def _covered_size(x: Tensor, output_size: Any) -> tuple[int, int] | None:
    """Return the output's height and width, or None where stock must give the result or the error."""
    if x.dim() not in (3, 4) or x.dtype not in KERNEL_DTYPES:
        return None
    if is_integer(output_size):
        height = width = output_size
    elif isinstance(output_size, (tuple, list)) and len(output_size) == 2:
        height = x.shape[-2] if output_size[0] is None else output_size[0]
        width = x.shape[-1] if output_size[1] is None else output_size[1]
    else:
        return None
    return (
        (height, width) if is_integer(height) and is_integer(width) and height >= 0 and width >= 0 else None
    )


def _choose(x: Tensor, size: Sequence[int], name: str) -> Backend:
    return choose("pool", x, name) if all(size) else torch_backend("pool", "the output is empty")


def _forward(x: Tensor, size: Sequence[int], backend: Backend) -> Tensor:
    height, width = size
    if backend.kernels is None:
        return to_layout(F.adaptive_avg_pool2d(widen(x), (height, width)).to(x.dtype), layout_of(x))
    y = empty(x, (*x.shape[:-2], height, width), layout_of(x))
    backend.kernels.pool_forward(as_image(x), as_image(y))
    return y


def _backward(
    grad_output: Tensor, shape: Sequence[int], layout: torch.memory_format, backend: Backend
) -> Tensor:
    kernels = backward_kernels("pool_backward", backend, grad_output)
    if kernels is None:
        return to_layout(torch_ops.backward(grad_output, shape[-2], shape[-1]).to(grad_output.dtype), layout)
    grad_input = empty(grad_output, tuple(shape), layout)
    kernels.pool_backward(as_image(grad_output), as_image(grad_input))
    return grad_input


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, size: Sequence[int], backend: Backend) -> Tensor:
        ctx.call = x.shape, layout_of(x), backend
        return _forward(x, size, backend)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        return _backward(grad_output, *ctx.call), None, None


# What `torch.compile` sees.


@torch.library.custom_op("gpu_nn2d::pool", mutates_args=())
def _pool_op(x: Tensor, size: Sequence[int], backend: str) -> Tensor:
    return _forward(x, size, _choose(x, size, backend))


@_pool_op.register_fake
def _(x: Tensor, size: Sequence[int], backend: str) -> Tensor:
    return empty(x, (*x.shape[:-2], *size), layout_of(x))


@torch.library.custom_op("gpu_nn2d::pool_backward", mutates_args=())
def _pool_backward_op(grad_output: Tensor, shape: Sequence[int], channels_last: bool, backend: str) -> Tensor:
    return _backward(grad_output, shape, layout_for(channels_last), covering(grad_output, backend))


@_pool_backward_op.register_fake
def _(grad_output: Tensor, shape: Sequence[int], channels_last: bool, backend: str) -> Tensor:
    return empty(grad_output, tuple(shape), layout_for(channels_last))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, _, backend = inputs
    ctx.call = x.shape, layout_of(x) != NCHW, backend


_pool_op.register_autograd(
    lambda ctx, grad_output: (_pool_backward_op(grad_output, *ctx.call), None, None), setup_context=_save
)
