"""AdaptiveAvgPool2d."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends.choice import KERNEL_DTYPES, backend_for, record_torch_fallback, setting
from .._backends.log import record
from .._backends.protocol import Backend, Kernels
from .._backends.torch_ops import pool as torch_ops
from .._backends.torch_ops.precision import to_accumulator
from .._backends.tracing import eager_signature, is_compiled
from .._schedule import Schedule, Shape, Signature, signature_of
from .arguments import check_tensor, is_integer, plain_integer
from .autograd import backward_runner, direct_apply
from .buffers import as_batch
from .layout import NCHW, empty, layout_for, layout_of, to_layout
from .prepared import Cache
from .runner import Runner, runner


class _Context(NamedTuple):
    """What backward needs to know of the forward pass."""

    backend: Backend
    shape: Shape  # of the input
    layout: torch.memory_format


class _PreparedCall(NamedTuple):
    context: _Context
    forward: Runner


_calls: Cache[_PreparedCall] = Cache()


def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None] | None) -> Tensor:
    """Average down, or up, to `output_size`: one size, or a pair in which None keeps the input's size."""
    requested: Any = output_size
    signature = eager_signature(input)
    if signature:
        size = _kernel_output_size(input, requested)
        if size is not None:
            call = _prepared(input, signature, size, setting.name)
            return _apply(input, call) if input.requires_grad else call.forward(input)
        record_torch_fallback("pool", "no kernel for this rank, dtype or output size")
    else:
        check_tensor(input, "input")
        if is_compiled(input):
            size = _kernel_output_size(input, requested)
            if size is not None and size != (1, 1):  # Inductor fuses global pooling with its neighbours.
                return _pool_op(input, size, setting.name)
    return F.adaptive_avg_pool2d(input, requested)


def _kernel_output_size(x: Tensor, output_size: Any) -> Shape | None:
    """Return the output's height and width, or None where stock must give the result or the error."""
    if x.dim() not in (3, 4) or x.dtype not in KERNEL_DTYPES:
        return None
    if isinstance(output_size, (tuple, list)) and len(output_size) == 2:
        height = x.shape[-2] if output_size[0] is None else output_size[0]
        width = x.shape[-1] if output_size[1] is None else output_size[1]
    else:
        height = width = output_size
    if type(height) is not int or type(width) is not int:
        if not (is_integer(height) and is_integer(width)):
            return None
        height, width = plain_integer(height), plain_integer(width)
    return (height, width) if height >= 0 and width >= 0 else None


def _torch_forward(x: Tensor, size: Any) -> Tensor:
    return to_layout(F.adaptive_avg_pool2d(to_accumulator(x), size).to(x.dtype), layout_of(x))


def _prepared(x: Tensor, signature: Signature, size: Shape, backend_name: str) -> _PreparedCall:
    key = signature, size, backend_name
    call = _calls.get(key) or _calls.add(key, _prepare(x, size, backend_name))
    record("pool", call.context.backend)
    return call


def _prepare(x: Tensor, size: Shape, backend_name: str) -> _PreparedCall:
    backend = backend_for(x, backend_name) if all(size) else Backend("torch", None, "the output is empty")
    context, kernels = _Context(backend, tuple(x.shape), layout_of(x)), backend.kernels
    if kernels is None:
        return _PreparedCall(context, functools.partial(_torch_forward, size=size))
    schedule = Schedule(x.device)
    source = schedule.input(signature_of(x))
    y = schedule.empty((*x.shape[:-2], *size), x.dtype, context.layout)
    kernels.pool_forward(schedule, as_batch(schedule, source), as_batch(schedule, y))
    schedule.results = (y,)
    like_y = schedule.signature_of(y)
    return _PreparedCall(context, runner(schedule, kernels, lambda: _plan_backward(kernels, context, like_y)))


def _plan_backward(kernels: Kernels, context: _Context, grad_output: Signature) -> Schedule:
    schedule = Schedule.on_device_of(grad_output)
    grad = schedule.input(grad_output)
    grad_input = schedule.empty(context.shape, grad.dtype, context.layout)
    kernels.pool_backward(schedule, as_batch(schedule, grad), as_batch(schedule, grad_input))
    schedule.results = (grad_input,)
    return schedule


def _backward(grad_output: Tensor, context: _Context) -> Tensor:
    run = backward_runner("pool_backward", _plan_backward, context, grad_output)
    if run is None:
        height, width = context.shape[-2:]
        return to_layout(torch_ops.backward(grad_output, height, width).to(grad_output.dtype), context.layout)
    return run(grad_output)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: _PreparedCall) -> Tensor:
        ctx.context = call.context
        return call.forward(x)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return _backward(grad_output, ctx.context), None


_apply = direct_apply(_Pool)


# What `torch.compile` sees.


@torch.library.custom_op("gpu_nn2d::pool", mutates_args=())
def _pool_op(x: Tensor, size: Sequence[int], backend: str) -> Tensor:
    return _prepared(x, signature_of(x), tuple(size), backend).forward(x)


@_pool_op.register_fake
def _(x: Tensor, size: Sequence[int], backend: str) -> Tensor:
    return empty(x, (*x.shape[:-2], *size), layout_of(x))


@torch.library.custom_op("gpu_nn2d::pool_backward", mutates_args=())
def _pool_backward_op(grad_output: Tensor, shape: Sequence[int], channels_last: bool, backend: str) -> Tensor:
    return _backward(
        grad_output, _Context(backend_for(grad_output, backend), tuple(shape), layout_for(channels_last))
    )


@_pool_backward_op.register_fake
def _(grad_output: Tensor, shape: Sequence[int], channels_last: bool, backend: str) -> Tensor:
    return empty(grad_output, tuple(shape), layout_for(channels_last))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, _, backend = inputs
    ctx.call = x.shape, layout_of(x) != NCHW, backend


_pool_op.register_autograd(
    lambda ctx, grad_output: (_pool_backward_op(grad_output, *ctx.call), None, None), setup_context=_save
)
