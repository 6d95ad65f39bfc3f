"""Batch norm's prepared calls under autograd."""

from typing import Any

import torch
from torch import Tensor

from ..._backends.torch_ops import batch_norm as torch_ops
from ..._norm_arguments import Affine, Epilogue, Running, Saved
from ..autograd import backward_runner, direct_apply
from ..layout import to_layout
from .peers import Peers
from .schedules import Context, PreparedCall, plan_backward


def running_fields(running: Running[Tensor]) -> tuple[Any, ...]:
    """Flatten `running` for `PreparedCall.forward`."""
    momentum = running.momentum
    return running.mean, running.var, running.counter, None if momentum is None else float(momentum)


class BatchNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        running: Running[Tensor],
        peers: Peers | None,
        call: PreparedCall,
    ) -> Tensor:
        y, *saved = call.forward(x, residual, weight, bias, *running_fields(running), peers)
        ctx.save_for_backward(*saved)
        ctx.context, ctx.peers = call.context, peers
        return y

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return gradients(ctx, grad_output, ctx.saved_tensors)


apply_batch_norm = direct_apply(BatchNormFunction)


def gradients(ctx: Any, grad_output: Tensor, saved: tuple[Any, ...]) -> tuple[Tensor | None, ...]:
    """Return a gradient, or None, for each argument of `BatchNormFunction.forward`.

    `saved` holds the six tensors that `PreparedCall` lists.
    """
    context = ctx.context
    run = backward_runner("batch_norm_backward", plan_backward, context, grad_output, saved)
    if run is None:
        return *_torch_backward(context, grad_output, saved, ctx.peers), None, None, None
    return *run(grad_output, *saved, ctx.peers), None, None, None


def _torch_backward(
    context: Context, grad_output: Tensor, saved: tuple[Any, ...], peers: Peers | None
) -> list[Tensor | None]:
    x, residual, gate, stats, weight, bias = saved
    grad_input, *others = torch_ops.backward(
        grad_output,
        Saved(stats, x, None if gate is None else _passed(gate, grad_output.shape, context.layout)),
        Affine(weight, bias),
        Epilogue(residual, context.activation, context.slope),
        training=context.training,
        eps=context.eps,
        total=peers.total if peers else None,
    )
    grads = to_layout(grad_input, context.layout), *others
    return [grad if wanted else None for grad, wanted in zip(grads, context.wanted, strict=True)]


def _passed(gate: Tensor, shape: torch.Size, layout: torch.memory_format) -> Tensor:
    """Return where ReLU let its input through, from its output or its bit mask."""
    if gate.dtype != torch.uint8:
        return ~(gate <= 0)
    bits = gate[:, None] >> torch.arange(8, dtype=torch.uint8, device=gate.device)
    strides = torch.empty(shape, device="meta", memory_format=layout).stride()
    return (bits & 1).bool().as_strided(shape, strides)
