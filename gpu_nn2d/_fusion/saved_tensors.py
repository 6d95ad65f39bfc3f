"""Makes a fused call ask no more of autograd than the separate ops that the model's author wrote.

Separate ops save the norm's input and weight, and one tensor for the activation. The kernels recompute the
activation instead, for which they save the bias and the residual. (ReLU with a residual saves a bit mask, and
needs neither.) A model could notice the difference in two ways.

1. It may overwrite the residual, as in `out = silu(bn(x) + s); s += out`. So the kernels get a copy, at the
   cost of reading and writing it once more.

2. Non-reentrant checkpointing runs a region twice. Backward then uses the autograd graph of the first pass,
   with the tensors that the second pass saved, matched by their order. A hook that is added or removed in
   between makes one pass fused and the other not. So inside such a region, both forms save four tensors:

       unfused    x, stats, weight (the norm), and the activation's input or output
       fused      x, stats, weight, y

   ReLU saves its output, so for ReLU the rows are equal. SiLU saves its input, so the fourth tensor differs:

       first pass    second pass
       fused         unfused        harmless: the fused backward does not read the fourth tensor
       unfused       fused          wrong: SiLU's backward would get `y` in place of its input

   So a layer that fused no activation in the first pass must fuse none in the second.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .._backends.checkpointing import current_pass
from .._norm_arguments import Affine, Epilogue, Running
from .._ops.autograd import direct_apply
from .._ops.batch_norm.autograd import gradients, running_fields
from .._ops.batch_norm.forward import CheckedNorm, apply_unfused, run_checked
from .._ops.batch_norm.peers import Peers
from .._ops.batch_norm.schedules import PreparedCall
from .._torch_private import saved_tensor_hooks


def note_no_activation(layer: nn.Module) -> None:
    """Record, for a checkpoint's second pass, that `layer` runs without fusing an activation."""
    this_pass = current_pass()
    if this_pass and this_pass.is_first and this_pass.choices:
        this_pass.choices.without_activation.add(id(layer))


def must_repeat_no_activation(layer: nn.Module) -> bool:
    """Whether this is the second pass of a region, and `layer` fused no activation in the first."""
    this_pass = current_pass()
    if this_pass is None or this_pass.is_first:
        return False
    return this_pass.choices is None or id(layer) in this_pass.choices.without_activation


def run_like_stock(norm: CheckedNorm, epilogue: Epilogue[Tensor]) -> Tensor:
    """`run_checked`, for an epilogue that the look-ahead has found."""
    if norm.prepared.prepare is None or not torch.is_grad_enabled():  # It is stock's ops, or saves nothing.
        return run_checked(norm, epilogue)
    residual, activation = epilogue.residual, epilogue.activation
    weight, bias = norm.affine.weight, norm.affine.bias
    trains_weight = weight is not None and weight.requires_grad
    trains_bias = bias is not None and bias.requires_grad
    if not (trains_weight or trains_bias or norm.x.requires_grad):
        # Stock's norm saves nothing. If the residual needs a gradient, only the activation may save anything.
        if residual is not None and residual.requires_grad:
            return apply_unfused(run_checked(norm, Epilogue()), epilogue)
        return run_checked(norm, epilogue)
    if activation is None:  # An add saves nothing, fused or not.
        return run_checked(norm, epilogue)

    if saved_tensor_hooks() and current_pass():  # case 2 above
        # To recompute an activation other than ReLU, the kernels need the residual and x. The four tensors
        # that may be saved (see above) never include the residual. They include x only if our norm saves it
        # even when it has no epilogue. In the other cases the activation has to run as an op of its own.
        always_saves_x = norm.training or trains_weight or trains_bias
        if activation == "relu" or (residual is None and always_saves_x):
            return run_checked(norm, epilogue, _apply_checkpointed)
        return apply_unfused(
            run_checked(norm, Epilogue(residual)), Epilogue(None, activation, epilogue.slope)
        )

    if residual is not None and activation != "relu":  # case 1 above
        epilogue.residual = residual.clone()
    # Stock never saves the bias. So if only the bias trains, an optimizer may step before backward, and the
    # kernels need a copy. If the weight trains too, stock raises there. A copy would then only cost a launch.
    if bias is not None and trains_bias and not trains_weight:
        norm.affine = Affine(weight, bias.clone())
    return run_checked(norm, epilogue)


class CheckpointedBatchNormFunction(torch.autograd.Function):
    """`BatchNormFunction` with an activation, which saves what a norm and a separate activation would."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        slopes: None,
        scale: Tensor | None,
        running: Running[Tensor],
        peers: Peers | None,
        call: PreparedCall,
    ) -> Tensor:
        results = call.forward(x, residual, weight, bias, slopes, scale, *running_fields(running), peers)
        y, saved_x, _, gate, stats, saved_weight, ctx.bias, _, _ = results
        ctx.save_for_backward(saved_x, stats, saved_weight, y)
        ctx.context, ctx.peers, ctx.is_gated = call.context, peers, gate is not None
        return y

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, stats, weight, y = ctx.saved_tensors
        return gradients(
            ctx, grad_output, (x, None, y if ctx.is_gated else None, stats, weight, ctx.bias, None, None)
        )


_apply_checkpointed = direct_apply(CheckpointedBatchNormFunction)
