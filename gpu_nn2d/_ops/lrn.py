"""LocalResponseNorm and CrossMapLRN2d, which differ only in their windows."""

import functools
import numbers
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends.choice import KERNEL_DTYPES, backend_for, record_torch_fallback, setting
from .._backends.log import record
from .._backends.protocol import Backend, Kernels
from .._backends.torch_ops import lrn as torch_ops
from .._backends.tracing import eager_signature, is_compiled
from .._schedule import Schedule, Signature, signature_of
from .arguments import autocast_dtype, check_tensor, is_integer
from .autograd import backward_runner, direct_apply
from .buffers import as_image, as_saved
from .layout import NCHW, empty, layout_of, layout_of_strides, to_layout
from .prepared import Cache
from .runner import Runner, runner

# before, after, keep_first, coefficient, beta, k: see `Kernels.lrn_forward`.
_Window = tuple[int, int, bool, float, float, float]


class _Context(NamedTuple):
    """What backward needs to know of the forward pass."""

    backend: Backend
    window: _Window
    dtype: torch.dtype  # of the input


class _PreparedCall(NamedTuple):
    context: _Context
    forward: Runner


_calls: Cache[_PreparedCall] = Cache()


def local_response_norm(
    input: Tensor,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    keep_dtype: bool = False,
) -> Tensor:
    """Divide by `(k + alpha / size * sum(x**2)) ** beta`, summed over `size` neighbouring channels.

    Under CUDA's autocast the result is float32, as stock's is, unless `keep_dtype` asks for the input's.
    """
    _check(input, size, alpha, beta, k)
    if isinstance(input, torch.fx.Proxy) or not input.is_floating_point() or _has_tensor(alpha, beta, k):
        y = F.local_response_norm(input, size, alpha, beta, k)
        return y.to(input.dtype) if keep_dtype else y
    if input.dim() < 3:
        raise ValueError(f"Expected 3D or higher dimensionality input (got {input.dim()} dimensions)")
    window = _window(
        input,
        before=size // 2,
        after=(size - 1) // 2,
        keep_first=False,
        coefficient=alpha / size,
        beta=beta,
        k=k,
    )
    return _run(input, window, keep_layout=True, autocasts=not keep_dtype)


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
    radius = (size - 1) // 2
    if isinstance(input, torch.fx.Proxy) or _has_tensor(alpha, beta, k):
        return torch_ops.cross_map(input, size, alpha, beta, k)
    if input.dim() != 4:
        raise ValueError(f"CrossMapLRN2d: Expected input to be 4D, got {input.dim()}D instead.")
    if not (input.is_floating_point() or input.is_complex()):
        raise RuntimeError(f"CrossMapLRN2d: input must be floating point, not {input.dtype}")
    window = _window(
        input, before=radius, after=radius, keep_first=True, coefficient=alpha / size, beta=beta, k=k
    )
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
        record_torch_fallback("lrn", "alpha, beta or k is a tensor")
    return True


def _window(
    x: Tensor, before: int, after: int, keep_first: bool, coefficient: float, beta: float, k: float
) -> _Window:
    if not torch.jit.is_tracing():  # `jit.trace` would fix the channel count
        farthest = max(x.shape[1] - 1, 0)
        before, after = min(before, farthest), min(after, farthest)
    return int(before), int(after), keep_first, float(coefficient), float(beta), float(k)


def _run(x: Tensor, window: _Window, keep_layout: bool, autocasts: bool) -> Tensor:
    signature = eager_signature(x)
    dtype = autocast_dtype(x, eager=signature is not None) if autocasts else x.dtype
    if signature:
        call = _prepared(x, signature, window, bool(keep_layout), dtype, setting.name)
        return _apply(x, call) if x.requires_grad and x.dtype in KERNEL_DTYPES else call.forward(x)
    if is_compiled(x) and x.dtype in KERNEL_DTYPES:
        return _lrn_op(x, *window, keep_layout, dtype, setting.name)
    return _torch_forward(x, window, keep_layout, dtype)


def _torch_forward(x: Tensor, window: _Window, keep_layout: bool, dtype: torch.dtype) -> Tensor:
    return to_layout(torch_ops.forward(x, *window).to(dtype), layout_of(x) if keep_layout else NCHW)


def _prepared(
    x: Tensor, signature: Signature, window: _Window, keep_layout: bool, dtype: torch.dtype, backend_name: str
) -> _PreparedCall:
    key = signature, window, keep_layout, dtype, backend_name
    call = _calls.get(key) or _calls.add(key, _prepare(x, window, keep_layout, dtype, backend_name))
    record("lrn", call.context.backend)
    return call


def _prepare(
    x: Tensor, window: _Window, keep_layout: bool, dtype: torch.dtype, backend_name: str
) -> _PreparedCall:
    context = _Context(backend_for(x, backend_name), window, x.dtype)
    kernels = context.backend.kernels
    if kernels is None:
        return _PreparedCall(
            context, functools.partial(_torch_forward, window=window, keep_layout=keep_layout, dtype=dtype)
        )
    schedule, like_x = Schedule(x.device), signature_of(x)
    source = schedule.input(like_x)
    y = schedule.empty(x.shape, dtype, layout_of(x) if keep_layout else NCHW)
    kernels.lrn_forward(schedule, as_image(schedule, source), as_image(schedule, y), *window)
    schedule.results = (y,)
    like_y = schedule.signature_of(y)
    return _PreparedCall(
        context, runner(schedule, kernels, lambda: _plan_backward(kernels, context, like_y, like_x))
    )


def _plan_backward(kernels: Kernels, context: _Context, grad_output: Signature, x: Signature) -> Schedule:
    schedule = Schedule.on_device_of(grad_output)
    grad, saved = schedule.input(grad_output), schedule.input(x)
    saved = as_saved(schedule, saved, grad.shape, context.dtype)
    grad_input = schedule.empty(saved.shape, saved.dtype, layout_of_strides(saved.shape, saved.strides))
    grad, saved = as_image(schedule, grad), as_image(schedule, saved)
    kernels.lrn_backward(schedule, grad, saved, as_image(schedule, grad_input), *context.window)
    schedule.results = (grad_input,)
    return schedule


def _backward(grad_output: Tensor, x: Tensor, context: _Context) -> Tensor:
    run = backward_runner("lrn_backward", _plan_backward, context, grad_output, (x,))
    if run is None:
        return to_layout(torch_ops.backward(grad_output, x, *context.window).to(x.dtype), layout_of(x))
    return run(grad_output, x)


class _Lrn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: _PreparedCall) -> Tensor:
        ctx.save_for_backward(x)
        ctx.context = call.context
        return call.forward(x)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        return _backward(grad_output, x, ctx.context), None


_apply = direct_apply(_Lrn)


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
    return _prepared(x, signature_of(x), window, keep_layout, dtype, backend).forward(x)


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
    window = before, after, keep_first, coefficient, beta, k
    return _backward(grad_output, x, _Context(backend_for(x, backend), window, x.dtype))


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
