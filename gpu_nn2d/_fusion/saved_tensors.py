"""Makes a fused call ask no more of autograd than the separate ops that the model's author wrote.

Separate ops save the norm's input and weight, and one tensor for the activation. The kernels recompute the
activation instead, for which they save the bias and the residual. (ReLU with a residual saves a bit mask, and
needs neither.) A model could notice the difference in two ways.

1. It may overwrite what only the kernels save, as in `out = silu(bn(x) + s); s += out`. So the kernels get a
   copy, at the cost of reading and writing it once more.

2. Non-reentrant checkpointing runs a region twice. Backward then uses the autograd graph of the first pass,
   with the tensors that the second pass saved, matched by their order. A hook that is added or removed in
   between makes one pass fused and the other not. So inside such a region, both forms save as many tensors,
   of the same shapes:

       unfused    x, stats, weight (the norm), drop path's noise, and the activation's input or output
       fused      x, stats, weight,            drop path's noise, y

   The last two trade places if the activation comes first. ReLU saves its output, so for a final ReLU the
   rows are equal. SiLU saves its input, so they differ:

       first pass    second pass
       fused         unfused        harmless: the fused backward does not read that tensor
       unfused       fused          wrong: SiLU's backward would get `y` in place of its input

   So the second pass must fuse no more steps than the first did. Squeeze-excite, max-pool and PReLU save too
   much for any fused call to imitate, so they are not fused inside such a region.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._backends.checkpointing import current_pass
from .._norm_arguments import Affine, Epilogue, Running
from .._ops.autograd import direct_apply
from .._ops.norm.autograd import gradients, running_fields
from .._ops.norm.batch import check
from .._ops.norm.checked import CheckedNorm
from .._ops.norm.forward import apply_unfused, run_checked
from .._ops.norm.peers import Peers
from .._ops.norm.schedules import PreparedCall
from .._ops.staged_norm import StagedNorm
from .._schedule import signature_of
from .._torch_private import saved_tensor_hooks
from .steps import Decision, Role


def note_steps(layer: nn.Module, count: int) -> None:
    """Record, for a checkpoint's second pass, how many steps `layer` has fused."""
    this_pass = current_pass()
    if this_pass and this_pass.is_first and this_pass.choices:
        steps = this_pass.choices.steps
        steps[id(layer)] = min(count, steps.get(id(layer), count))


def within_checkpoint(layer: nn.Module, decision: Decision) -> Decision:
    """Cut the decision short where case 2 above demands it."""
    this_pass, steps = current_pass(), decision.steps
    if this_pass is None:
        return decision
    stages = (index for index, role in enumerate(steps) if role in (Role.SQUEEZE_EXCITE, Role.MAX_POOL))
    count = next(stages, len(steps))
    if not this_pass.is_first:
        count = min(count, this_pass.choices.steps.get(id(layer), count) if this_pass.choices else 0)
    if count == len(steps):
        return decision
    return Decision(steps[:count], reason="both passes of a checkpoint must save the same tensors")


def _needs_gradient(norm: CheckedNorm) -> bool:
    return norm.x.requires_grad or _trains(norm.affine.weight) or _trains(norm.affine.bias)


def _trains(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad


def with_copies(norm: CheckedNorm, recomputes: bool) -> CheckedNorm:
    """Return the norm with a copy of each of its tensors that the kernels would save, and stock would not.

    `recomputes` says that backward will compute the norm's result again, from x and the bias.
    """
    x, weight, bias = norm.x, norm.affine.weight, norm.affine.bias
    if not torch.is_grad_enabled():
        return norm
    if norm.prepared.is_frozen:
        # Stock saves only `scale`, so the model may overwrite the input, and DDP's next forward pass
        # overwrites the buffers.
        assert weight is not None and bias is not None
        if not x.requires_grad:
            return norm
        if not recomputes:
            return replace(norm, affine=Affine(weight.clone(), bias))
        x, affine = x.clone(), Affine(weight.clone(), bias.clone())
        return check(x, signature_of(x), affine, norm.running, False, norm.eps, frozen_dtype=norm.dtype)
    # Stock never saves the bias. So if only the bias trains, an optimizer may step before backward, and the
    # kernels need a copy. If the weight trains too, stock raises there. A copy would then only cost a launch.
    if recomputes and not _trains(weight) and bias is not None and bias.requires_grad:
        return replace(norm, affine=Affine(weight, bias.clone()))
    return norm


def run_like_stock(norm: CheckedNorm, epilogue: Epilogue[Tensor]) -> Tensor:
    """`run_checked`, for an epilogue that the look-ahead has found. The first line that applies decides:

    nothing is saved, or the backend is torch        fused as it is
    only a later op needs a gradient                 the norm alone, and then separate ops
    no activation                                    fused
    in a checkpoint, if it can save as stock does    fused, through `CheckpointedNormFunction`
    in a checkpoint otherwise                        fused up to the activation, and then separate ops
    any other call                                   fused, with copies of what stock would not save
    """
    if norm.prepared.prepare is None or not torch.is_grad_enabled():  # It is stock's ops, or saves nothing.
        return run_checked(norm, epilogue)
    residual, activation = epilogue.residual, epilogue.activation
    if not _needs_gradient(norm):
        # Stock's norm saves nothing. If another tensor needs a gradient, only later ops may save anything.
        if _trains(residual) or _trains(epilogue.slopes):
            return apply_unfused(run_checked(norm, Epilogue()), epilogue)
        return run_checked(norm, epilogue)
    if activation is None:  # An add saves nothing, and a scale itself, fused or not.
        return run_checked(with_copies(norm, recomputes=False), epilogue)

    is_last = epilogue.ends_in_activation
    reads_passed = norm.can_save_passed(epilogue)
    saves_residual = is_last and residual is not None and not reads_passed
    recomputes = not (reads_passed and norm.prepared.is_frozen)
    if saved_tensor_hooks() and current_pass():  # case 2 above
        # To recompute the activation, the kernels need x, and the residual if that comes before it. The
        # tensors that may be saved (see above) never include the residual. They include x only if our norm
        # saves it even when it has no epilogue. In the other cases the activation has to run on its own.
        if reads_passed or (norm.always_saves_input and not saves_residual and epilogue.slopes is None):
            return run_checked(with_copies(norm, recomputes), epilogue, _apply_checkpointed)
        if not is_last:
            return apply_unfused(run_like_stock(norm, Epilogue()), epilogue)
        z = run_like_stock(norm, Epilogue(residual, image_scale=epilogue.image_scale))
        return apply_unfused(z, replace(epilogue, residual=None, image_scale=None))

    if saves_residual and residual is not None:  # case 1 above
        epilogue = replace(epilogue, residual=residual.clone())
    if epilogue.slopes is not None and not _trains(norm.affine.weight):  # Under autocast, stock saves a cast.
        epilogue = replace(epilogue, slopes=epilogue.slopes.clone())
    return run_checked(with_copies(norm, recomputes), epilogue)


def excite_like_stock(norm: CheckedNorm, staged: StagedNorm, gate: Tensor, rest: Epilogue[Tensor]) -> Tensor:
    """`run_like_stock`, for the second half of a squeeze-excite. `rest` is what follows the gate."""
    residual = rest.residual
    if torch.is_grad_enabled() and not staged.composed:
        if not _needs_gradient(norm) and (gate.requires_grad or _trains(residual)):  # Stock does not save x.
            return apply_unfused(staged.before_gate() * gate, rest)
        if residual is not None and rest.activation not in (None, "relu"):
            rest = replace(rest, residual=residual.clone())
    return staged.excite(gate, rest)


class CheckpointedNormFunction(torch.autograd.Function):
    """`NormFunction` with an activation, which saves what a norm and a separate activation would."""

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
        y, saved_x, _, passed, stats, saved_weight, ctx.bias, _, _ = results
        later = (y, scale) if call.context.activation_first else (scale, y)
        ctx.save_for_backward(saved_x, stats, saved_weight, *later)
        ctx.context, ctx.peers, ctx.reads_output = call.context, peers, passed is not None
        return y

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, stats, weight, *later = ctx.saved_tensors
        y, scale = later if ctx.context.activation_first else reversed(later)
        passed = y if ctx.reads_output else None
        return gradients(ctx, grad_output, (x, None, passed, stats, weight, ctx.bias, None, scale))


_apply_checkpointed = direct_apply(CheckpointedNormFunction)
