"""The fused max-pool's prepared calls under autograd."""

from typing import Any

import torch
from torch import Tensor

from ..._backends.torch_ops import batch_norm as torch_ops
from ..._backends.torch_ops.precision import to_accumulator
from ..._norm_arguments import Affine, Epilogue, Running, Saved
from ..._schedule import dense_strides
from ..autograd import backward_runner, direct_apply
from ..layout import to_layout
from ..norm.autograd import running_fields
from ..norm.peers import Peers
from .schedules import Context, PreparedPool, plan_backward
from .window import unpool


class ReluMaxPoolFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running: Running[Tensor],
        peers: Peers | None,
        call: PreparedPool,
    ) -> Tensor:
        y, *saved = call.forward(x, weight, bias, *running_fields(running), peers)
        ctx.save_for_backward(*saved)
        ctx.context, ctx.peers = call.context, peers
        return y

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        context, saved = ctx.context, ctx.saved_tensors
        run = backward_runner("relu_max_pool_backward", plan_backward, context, grad_output, saved)
        if run is None:
            return *_torch_backward(context, grad_output, saved, ctx.peers), None, None, None
        return *run(grad_output, *saved, ctx.peers), None, None, None


apply_relu_max_pool = direct_apply(ReluMaxPoolFunction)


def _torch_backward(
    context: Context, grad_output: Tensor, saved: tuple[Any, ...], peers: Peers | None
) -> list[Tensor | None]:
    """Take the gradient back through the pool and ReLU, and then through a plain batch norm."""
    x, winners, stats, weight = saved
    winners = winners.contiguous().as_strided(
        grad_output.shape, dense_strides(grad_output.shape, context.layout)
    )
    grads = torch_ops.backward(
        unpool(to_accumulator(grad_output), winners, context.shape, context.window),
        Saved(stats, x),
        Affine(weight),
        Epilogue(),
        training=context.training,
        eps=context.eps,
        total=peers.total if peers else None,
    )
    assert grads.input is not None
    in_order = to_layout(grads.input, context.layout), grads.weight, grads.bias
    return [grad if wanted else None for grad, wanted in zip(in_order, context.wanted, strict=True)]
