"""Makes a fused call ask no more of autograd than the separate ops that the model's author wrote.

Those save the norm's input and weight, and one tensor for the activation. The kernels save other things:
to recompute an activation they need the bias and the residual. That shows in two ways.

The model may overwrite the residual, as in `out = silu(bn(x) + s); s += out`. So the kernels get a copy.

Non-reentrant checkpointing runs a region twice, and pairs the tensors that the two passes save by their
order. A hook that is added or removed in between makes one pass fused and the other not. So inside a region
a fused call saves what an unfused one does:

    unfused    norm: x, stats, weight    activation: its input or its output
    fused      x, stats, weight, y

The fused backward pass reads the last one only for ReLU, where it is the output in both rows. Stock's SiLU
would take `y` for its input, so a layer that was unfused in the first pass stays unfused in the second.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .._backends.checkpointing import current_pass, saved_tensor_hooks
from .._norm_arguments import Affine, Epilogue, Running
from .._ops.autograd import direct_apply
from .._ops.batch_norm import Norm, complete, finish
from .._ops.batch_norm_autograd import gradients, running_fields
from .._ops.batch_norm_schedules import Call
from .._ops.peers import Peers


def note_no_activation(layer: nn.Module) -> None:
    """Note that `layer` runs without fusing an activation."""
    running = current_pass()
    if running and running.is_first and running.choices:
        running.choices.without_activation.add(id(layer))


def must_repeat_no_activation(layer: nn.Module) -> bool:
    """Whether this is the second pass of a region in whose first `layer` fused no activation."""
    running = current_pass()
    if running is None or running.is_first:
        return False
    return running.choices is None or id(layer) in running.choices.without_activation


def complete_like_stock(norm: Norm, epilogue: Epilogue[Tensor]) -> Tensor:
    """`batch_norm.complete`, for an epilogue that the look-ahead has found."""
    if norm.kind.plan is None or not torch.is_grad_enabled():
        return complete(norm, epilogue)
    residual, activation = epilogue.residual, epilogue.activation
    weight, bias = norm.affine.weight, norm.affine.bias
    trains_weight = weight is not None and weight.requires_grad
    trains_bias = bias is not None and bias.requires_grad
    if not (trains_weight or trains_bias or norm.x.requires_grad):  # Stock's norm saves nothing.
        if residual is not None and residual.requires_grad:
            return finish(complete(norm, Epilogue()), epilogue)
        return complete(norm, epilogue)
    if activation is None:
        return complete(norm, epilogue)

    if saved_tensor_hooks() and current_pass():
        # To recompute an activation the kernels need the residual and x. The lists above have no place for
        # the first, and for x only if our norm would save it with no epilogue too.
        always_saves_x = norm.training or trains_weight or trains_bias
        if activation == "relu" or (residual is None and always_saves_x):
            return complete(norm, epilogue, _apply_checkpointed)
        return finish(complete(norm, Epilogue(residual)), Epilogue(None, activation, epilogue.slope))

    if residual is not None and activation != "relu":
        epilogue.residual = residual.clone()
    # Stock lets an optimizer step before backward if only the bias trains. Copying every bias would cost a
    # launch for each layer.
    if bias is not None and trains_bias and not trains_weight:
        norm.affine = Affine(weight, bias.clone())
    return complete(norm, epilogue)


class CheckpointedBatchNormFunction(torch.autograd.Function):
    """`BatchNormFunction` with an activation, which saves what a norm and a separate activation would."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        running: Running[Tensor],
        peers: Peers | None,
        call: Call,
    ) -> Tensor:
        results = call.forward(x, residual, weight, bias, *running_fields(running), peers)
        y, saved_x, _, gate, stats, saved_weight, ctx.bias = results
        ctx.save_for_backward(saved_x, stats, saved_weight, y)
        ctx.context, ctx.peers, ctx.is_gated = call.context, peers, gate is not None
        return y

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, stats, weight, y = ctx.saved_tensors
        return gradients(ctx, grad_output, (x, None, y if ctx.is_gated else None, stats, weight, ctx.bias))


_apply_checkpointed = direct_apply(CheckpointedBatchNormFunction)
