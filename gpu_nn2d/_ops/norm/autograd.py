"""A norm's prepared calls under autograd."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._backends.torch_ops import batch_norm, group_norm
from ..._norm_arguments import Affine, Epilogue, Gradients, Running, Saved
from ..._schedule import dense_strides
from ..autograd import backward_runner, direct_apply
from ..layout import to_layout
from .peers import Peers
from .schedules import Context, PreparedCall, plan_backward


def running_fields(running: Running[Tensor]) -> tuple[Any, ...]:
    """Flatten `running` for `PreparedCall.forward`."""
    momentum = running.momentum
    return running.mean, running.var, running.counter, None if momentum is None else float(momentum)


class NormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        slopes: Tensor | None,
        scale: Tensor | None,
        running: Running[Tensor],
        peers: Peers | None,
        call: PreparedCall,
    ) -> Tensor:
        y, *saved = call.forward(x, residual, weight, bias, slopes, scale, *running_fields(running), peers)
        ctx.save_for_backward(*saved)
        ctx.context, ctx.peers = call.context, peers
        return y

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return gradients(ctx, grad_output, ctx.saved_tensors)


apply_norm = direct_apply(NormFunction)


def gradients(ctx: Any, grad_output: Tensor, saved: tuple[Any, ...]) -> tuple[Tensor | None, ...]:
    """Return a gradient, or None, for each argument of `NormFunction.forward`.

    `saved` holds the tensors that `PreparedCall` lists.
    """
    context = ctx.context
    op = "batch_norm_backward" if context.groups is None else "group_norm_backward"
    run = backward_runner(op, plan_backward, context, grad_output, saved)
    if run is None:
        return *_torch_backward(context, grad_output, saved, ctx.peers), None, None, None, None
    return *run(grad_output, *saved, ctx.peers), None, None, None, None


def _torch_backward(
    context: Context, grad_output: Tensor, saved: tuple[Any, ...], peers: Peers | None
) -> list[Tensor | None]:
    x, residual, passed, stats, weight, bias, slopes, scale = saved
    backward: Callable[..., Gradients[Tensor]] = group_norm.backward
    if context.groups is None:
        backward = functools.partial(batch_norm.backward, total=peers.total if peers else None)
    grads = backward(
        grad_output,
        Saved(stats, x, None if passed is None else unpack_passed(passed, grad_output.shape, context.layout)),
        Affine(weight, bias),
        Epilogue(residual, context.activation, context.slope, slopes, scale, context.activation_first),
        training=context.training,
        eps=context.eps,
    )
    assert grads.input is not None
    in_order = to_layout(grads.input, context.layout), grads.residual, grads.weight, grads.bias, grads.slopes
    return [grad if wanted else None for grad, wanted in zip(in_order, context.wanted, strict=True)]


def unpack_passed(passed: Tensor, shape: torch.Size, layout: torch.memory_format) -> Tensor:
    """Return where ReLU let its input through as booleans, from its output or its bit mask."""
    if passed.dtype != torch.uint8:
        return ~(passed <= 0)
    bits = passed[:, None] >> torch.arange(8, dtype=torch.uint8, device=passed.device)
    return (bits & 1).bool().as_strided(shape, dense_strides(shape, layout))
