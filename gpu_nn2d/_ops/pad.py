"""ReplicationPad2d."""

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
from .._backends.torch_ops import pad as torch_ops
from .._backends.tracing import is_compiled, is_eager
from .arguments import check_tensor, is_integer, needs_grad
from .layout import NCHW, as_image, empty, layout_for, layout_of, to_layout


def replication_pad2d(input: Tensor, padding: int | Sequence[int], *, keep_layout: bool = False) -> Tensor:
    """Pad by repeating the border. `padding` is one width or `(left, right, top, bottom)`; negatives crop.

    The result is NCHW, as stock's is on CUDA, unless `keep_layout` asks for the input's layout.
    """
    check_tensor(input, "input")
    widths: Any = (padding,) * 4 if is_integer(padding) else padding
    if isinstance(input, torch.fx.Proxy):
        return F.pad(input, widths, "replicate")

    eager = is_eager(input)
    if not _is_covered(input, widths):
        if eager:
            torch_backend("pad", "no kernel for this rank, dtype or padding")
        return F.pad(input, widths, "replicate")
    if eager:
        widths = tuple(map(int, widths))
    height, width = _output_shape(input.shape, widths)[-2:]
    if not torch.jit.is_tracing() and (height < 1 or width < 1):  # `jit.trace` cannot branch
        raise RuntimeError(
            f"padding {tuple(widths)} leaves an output of {height}x{width} from input of shape "
            f"{tuple(input.shape)}; both sizes must be at least 1"
        )

    layout = layout_of(input) if keep_layout else NCHW
    if eager:
        backend = choose("pad", input)
        if needs_grad(input):
            return _Pad.apply(input, widths, layout, backend)
        return _forward(input, widths, layout, backend)
    if is_compiled(input):
        return _pad_op(input, widths, layout != NCHW, setting.name)
    return to_layout(F.pad(input, widths, "replicate"), layout)


def _is_covered(x: Tensor, padding: Any) -> bool:
    return (
        x.dim() in (3, 4)
        and x.dtype in KERNEL_DTYPES
        and isinstance(padding, (tuple, list))
        and len(padding) == 4
        and all(map(is_integer, padding))
    )


def _output_shape(shape: Sequence[int], padding: Sequence[int]) -> tuple[int, ...]:
    left, right, top, bottom = padding
    *leading, height, width = shape
    return (*leading, height + top + bottom, width + left + right)


def _forward(x: Tensor, padding: Sequence[int], layout: torch.memory_format, backend: Backend) -> Tensor:
    if backend.kernels is None:
        return to_layout(F.pad(x, padding, "replicate"), layout)
    y = empty(x, _output_shape(x.shape, padding), layout)
    backend.kernels.pad_forward(as_image(x), as_image(y), padding[2], padding[0])
    return y


def _backward(
    grad_output: Tensor,
    shape: Sequence[int],
    padding: Sequence[int],
    layout: torch.memory_format,
    backend: Backend,
) -> Tensor:
    left, _, top, _ = padding
    kernels = backward_kernels("pad_backward", backend, grad_output)
    if kernels is None:
        grad_input = torch_ops.backward(grad_output, shape[-2], shape[-1], top, left)
        return to_layout(grad_input.to(grad_output.dtype), layout)
    grad_input = empty(grad_output, tuple(shape), layout)
    kernels.pad_backward(as_image(grad_output), as_image(grad_input), top, left)
    return grad_input


class _Pad(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, padding: Sequence[int], layout: torch.memory_format, backend: Backend
    ) -> Tensor:
        ctx.call = x.shape, padding, layout_of(x), backend
        return _forward(x, padding, layout, backend)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None]:
        return _backward(grad_output, *ctx.call), None, None, None


# What `torch.compile` sees. Eager calls avoid these, which cost 30 us more on the host.


@torch.library.custom_op("gpu_nn2d::pad", mutates_args=())
def _pad_op(x: Tensor, padding: Sequence[int], channels_last: bool, backend: str) -> Tensor:
    return _forward(x, padding, layout_for(channels_last), choose("pad", x, backend))


@_pad_op.register_fake
def _(x: Tensor, padding: Sequence[int], channels_last: bool, backend: str) -> Tensor:
    return empty(x, _output_shape(x.shape, padding), layout_for(channels_last))


@torch.library.custom_op("gpu_nn2d::pad_backward", mutates_args=())
def _pad_backward_op(
    grad_output: Tensor, shape: Sequence[int], padding: Sequence[int], channels_last: bool, backend: str
) -> Tensor:
    return _backward(grad_output, shape, padding, layout_for(channels_last), covering(grad_output, backend))


@_pad_backward_op.register_fake
def _(
    grad_output: Tensor, shape: Sequence[int], padding: Sequence[int], channels_last: bool, backend: str
) -> Tensor:
    return empty(grad_output, tuple(shape), layout_for(channels_last))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, padding, _, backend = inputs
    ctx.call = x.shape, padding, layout_of(x) != NCHW, backend


_pad_op.register_autograd(
    lambda ctx, grad_output: (_pad_backward_op(grad_output, *ctx.call), None, None, None),
    setup_context=_save,
)
