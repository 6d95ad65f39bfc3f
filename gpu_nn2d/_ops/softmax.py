"""Softmax2d."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends.choice import backend_for, setting
from .._backends.log import record
from .._backends.protocol import Backend, Kernels
from .._backends.torch_ops import softmax as torch_ops
from .._backends.tracing import eager_signature
from .._schedule import Schedule, Signature, signature_of
from .._torch_private import is_any_autocast_enabled
from .arguments import autocast_dtype, check_tensor
from .autograd import backward_runner, direct_apply
from .buffers import as_batch, as_saved
from .layout import NCHW, layout_of, to_layout
from .prepared import Cache
from .runner import Runner, runner


class _Context(NamedTuple):
    """What backward needs to know of the forward pass."""

    backend: Backend
    dtype: torch.dtype  # of the input
    layout: torch.memory_format


class _PreparedCall(NamedTuple):
    context: _Context
    forward: Runner | None  # None: torch ops


_calls: Cache[_PreparedCall] = Cache()


def softmax2d(input: Tensor, *, keep_layout: bool = False, keep_dtype: bool = False) -> Tensor:
    """Softmax over the channels of a `[C, H, W]` or `[N, C, H, W]` tensor.

    The result is NCHW, as stock's is, unless `keep_layout` asks for the input's layout. Under CUDA's autocast
    it is float32, as stock's is, unless `keep_dtype` asks for the input's dtype.
    """
    signature = eager_signature(input)
    if signature:
        dtype = autocast_dtype(input) if is_any_autocast_enabled() and not keep_dtype else None
        key = signature, dtype, not keep_layout, setting.name
        call = _calls.get(key) or _calls.add(key, _prepare(input, dtype or input.dtype, keep_layout))
        record("softmax", call.context.backend)
        if call.forward is not None:
            return _apply(input, call) if input.requires_grad else call.forward(input)
    else:
        check_tensor(input, "input")
        if isinstance(input, torch.fx.Proxy):
            return F.softmax(input, -3, dtype=input.dtype if keep_dtype else None)
        _check_rank(input)
    y = F.softmax(
        input, -3, dtype=input.dtype if keep_dtype else None
    )  # Autocast leaves a given dtype alone.
    return to_layout(y, layout_of(input)) if keep_layout else y


def _check_rank(x: Tensor) -> None:
    if x.dim() not in (3, 4):
        raise ValueError(f"Softmax2d: expected input to be 3D or 4D, got {x.dim()}D instead")


def _prepare(x: Tensor, dtype: torch.dtype, keep_layout: bool) -> _PreparedCall:
    _check_rank(x)
    context = _Context(backend_for(x, setting.name), x.dtype, layout_of(x))
    kernels = context.backend.kernels
    if kernels is None:
        return _PreparedCall(context, None)
    schedule = Schedule(x.device)
    source = schedule.input(signature_of(x))
    y = schedule.empty(x.shape, dtype, context.layout if keep_layout else NCHW)
    kernels.softmax_forward(schedule, as_batch(schedule, source), as_batch(schedule, y))
    schedule.results = (y,)
    like_y = schedule.signature_of(y)
    return _PreparedCall(
        context, runner(schedule, kernels, lambda: _plan_backward(kernels, context, like_y, like_y))
    )


def _plan_backward(kernels: Kernels, context: _Context, grad_output: Signature, y: Signature) -> Schedule:
    schedule = Schedule.on_device_of(grad_output)
    grad, saved = schedule.input(grad_output), schedule.input(y)
    grad_input = schedule.empty(grad.shape, context.dtype, context.layout)
    images = grad, as_saved(schedule, saved, grad.shape, grad.dtype), grad_input
    kernels.softmax_backward(schedule, *[as_batch(schedule, image) for image in images])
    schedule.results = (grad_input,)
    return schedule


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: Any) -> Tensor:
        y = call.forward(x)
        ctx.save_for_backward(y)
        ctx.context = call.context
        return y

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        (y,), context = ctx.saved_tensors, ctx.context
        run = backward_runner("softmax_backward", _plan_backward, context, grad_output, (y,))
        if run is None:
            return torch_ops.backward(grad_output, y).to(context.dtype), None
        return run(grad_output, y), None


_apply = direct_apply(_Softmax)
