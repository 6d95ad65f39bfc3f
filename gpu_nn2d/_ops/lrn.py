"""LocalResponseNorm and CrossMapLRN2d, which differ only in their windows."""

import numbers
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
from .._backends.torch_ops import lrn as torch_ops
from .._backends.tracing import is_compiled, is_eager
from .arguments import autocast_dtype, check_tensor, is_integer, needs_grad
from .layout import NCHW, as_image, empty, layout_of, to_layout

# before, after, keep_first, coefficient, beta, k: see `Kernels.lrn_forward`.
_Window = tuple[int, int, bool, float, float, float]


def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """Divide by `(k + alpha / size * sum(x**2)) ** beta`, summed over `size` neighbouring channels."""
    _check(input, size, alpha, beta, k)
    if isinstance(input, torch.fx.Proxy) or not input.is_floating_point() or _has_tensor(alpha, beta, k):
        return F.local_response_norm(input, size, alpha, beta, k)
    if input.dim() < 3:
        raise ValueError(f"Expected 3D or higher dimensionality input (got {input.dim()} dimensions)")
    window = _window(input, size // 2, (size - 1) // 2, False, alpha / size, beta, k)
    return _run(input, window, keep_layout=True, autocasts=True)


def cross_map_lrn2d(
    input: Tensor,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    keep_layout: bool = False,
) -> Tensor:
    """Compute what `nn.CrossMapLRN2d` computes, with its true gradient.

    Stock's window never drops channel 0, and is one channel short for even sizes. Trained checkpoints
    depend on both. New models should use `local_response_norm`.

    The result is NCHW, as stock's is, unless `keep_layout` asks for the input's layout.
    """
    _check(input, size, alpha, beta, k)
    reach = (size - 1) // 2
    if isinstance(input, torch.fx.Proxy) or _has_tensor(alpha, beta, k):
        return torch_ops.cross_map(input, size, alpha, beta, k)
    if input.dim() != 4:
        raise ValueError(f"CrossMapLRN2d: Expected input to be 4D, got {input.dim()}D instead.")
    if not (input.is_floating_point() or input.is_complex()):
        raise RuntimeError(f"CrossMapLRN2d: input must be floating point, not {input.dtype}")
    window = _window(input, reach, reach, True, alpha / size, beta, k)
    return _run(input, window, keep_layout, autocasts=False)


def _check(x: Tensor, size: int, alpha: float, beta: float, k: float) -> None:
    check_tensor(x, "input")
    if not is_integer(size):
        raise TypeError(f"size must be an integer, not {type(size).__name__}")
    if size < 1:
        raise ValueError(f"size must be at least 1, not {size}")
    for name, value in (("alpha", alpha), ("beta", beta), ("k", k)):
        if not isinstance(value, (float, numbers.Real, Tensor, torch.fx.Proxy)):
            raise TypeError(f"{name} must be a number, not {type(value).__name__}")


def _has_tensor(*constants: object) -> bool:
    """Whether a constant is a tensor, as when it is learned. Kernels take only numbers."""
    if not any(isinstance(constant, Tensor) for constant in constants):
        return False
    if not torch.compiler.is_compiling():
        torch_backend("lrn", "alpha, beta or k is a tensor")
    return True


def _window(
    x: Tensor, before: int, after: int, keep_first: bool, coefficient: float, beta: float, k: float
) -> _Window:
    if not torch.jit.is_tracing():  # `jit.trace` would fix the channel count
        farthest = max(x.shape[1] - 1, 0)
        before, after = min(before, farthest), min(after, farthest)
    return int(before), int(after), keep_first, float(coefficient), float(beta), float(k)


def _run(x: Tensor, window: _Window, keep_layout: bool, autocasts: bool) -> Tensor:
    backend = choose("lrn", x) if is_eager(x) else None
    dtype = autocast_dtype(x, backend) if autocasts else x.dtype
    if backend is not None and x.dtype in KERNEL_DTYPES:
        if needs_grad(x):
            return _Lrn.apply(x, window, keep_layout, dtype, backend)
        return _forward(x, window, keep_layout, dtype, backend)
    if is_compiled(x) and x.dtype in KERNEL_DTYPES:
        return _lrn_op(x, *window, keep_layout, dtype, setting.name)
    return _torch_forward(x, window, keep_layout, dtype)


def _torch_forward(x: Tensor, window: _Window, keep_layout: bool, dtype: torch.dtype) -> Tensor:
    return to_layout(torch_ops.forward(x, *window).to(dtype), layout_of(x) if keep_layout else NCHW)


def _as_image(x: Tensor) -> Tensor:
    return as_image(x if x.dim() == 4 else x.flatten(2).unsqueeze(2))


def _forward(x: Tensor, window: _Window, keep_layout: bool, dtype: torch.dtype, backend: Backend) -> Tensor:
    if backend.kernels is None:
        return _torch_forward(x, window, keep_layout, dtype)
    y = empty(x, x.shape, layout_of(x) if keep_layout else NCHW, dtype)
    backend.kernels.lrn_forward(_as_image(x), _as_image(y), *window)
    return y


def _backward(grad_output: Tensor, x: Tensor, window: _Window, backend: Backend) -> Tensor:
    kernels = backward_kernels("lrn_backward", backend, grad_output)
    if kernels is None:
        return to_layout(torch_ops.backward(grad_output, x, *window).to(x.dtype), layout_of(x))
    grad_input = empty(x, x.shape, layout_of(x))
    kernels.lrn_backward(_as_image(grad_output), _as_image(x), _as_image(grad_input), *window)
    return grad_input


class _Lrn(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, window: _Window, keep_layout: bool, dtype: torch.dtype, backend: Backend
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.call = window, backend
        return _forward(x, window, keep_layout, dtype, backend)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None, None]:
        (x,) = ctx.saved_tensors
        return _backward(grad_output, x, *ctx.call), None, None, None, None


# What `torch.compile` sees.


@torch.library.custom_op("gpu_nn2d::lrn", mutates_args=())
def _lrn_op(
    x: Tensor,
    before: int,
    after: int,
    keep_first: bool,
    coefficient: float,
    beta: float,
    k: float,
    keep_layout: bool,
    dtype: torch.dtype,
    backend: str,
) -> Tensor:
    window = before, after, keep_first, coefficient, beta, k
    return _forward(x, window, keep_layout, dtype, choose("lrn", x, backend))


@_lrn_op.register_fake
def _(x: Tensor, *arguments: Any) -> Tensor:
    keep_layout, dtype, _ = arguments[-3:]
    return empty(x, x.shape, layout_of(x) if keep_layout else NCHW, dtype)


@torch.library.custom_op("gpu_nn2d::lrn_backward", mutates_args=())
def _lrn_backward_op(
    grad_output: Tensor,
    x: Tensor,
    before: int,
    after: int,
    keep_first: bool,
    coefficient: float,
    beta: float,
    k: float,
    backend: str,
) -> Tensor:
    return _backward(grad_output, x, (before, after, keep_first, coefficient, beta, k), covering(x, backend))


@_lrn_backward_op.register_fake
def _(grad_output: Tensor, x: Tensor, *arguments: Any) -> Tensor:
    return empty(x, x.shape, layout_of(x))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, *window, _, _, backend = inputs
    ctx.save_for_backward(x)
    ctx.call = (*window, backend)


_lrn_op.register_autograd(
    lambda ctx, grad_output: (_lrn_backward_op(grad_output, *ctx.saved_tensors, *ctx.call), *[None] * 9),
    setup_context=_save,
)
