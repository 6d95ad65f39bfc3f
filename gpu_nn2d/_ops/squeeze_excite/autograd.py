"""The two halves under autograd.

    x --> Squeeze --> means --> the gate's network --> Excite --> y
             |                                           ^
             +------------------ tokens -----------------+

Backward runs from right to left, and Squeeze's backward has to finish what Excite's began. A *token* is an
output of Squeeze that has a shape but no values. It is there only for its gradient, which carries a tensor
back. So autograd owns these tensors, and frees them, as it does any gradient. The three tokens carry:

    a_token          the true gradient of `a`, from a backward pass in torch ops
    v_token          the gradient of `v = a * gate * image_scale + residual`, from the kernels
    handover_token   `gate * image_scale`, and the sums of each plane that the kernels took with it

Where a backward pass is differentiated, it uses `a`. That is tied to `a_token`, so the next backward pass
returns through Squeeze. So batch norm's own backward, and with it each collective of SyncBatchNorm, runs in
the same places as if the ops were separate.
"""

from typing import Any

import torch
from torch import Tensor

from ..._backends.log import record
from ..._backends.protocol import Backend
from ..._backends.torch_ops import activation as activations
from ..._backends.torch_ops import batch_norm as torch_ops
from ..._backends.torch_ops.precision import to_accumulator
from ..._norm_arguments import Affine, Epilogue, Running, Saved
from ..autograd import backward_runner, direct_apply
from ..layout import to_layout
from ..norm.autograd import running_fields, unpack_passed
from ..norm.peers import Peers
from .backward_schedules import plan_excite_backward, plan_squeeze_backward
from .contexts import ExciteContext, SqueezeContext
from .schedules import ExciteCall, SqueezeCall

_AFTER_TORCH_OPS = Backend("torch", None, "the gradient comes from a backward pass in torch ops")


class SqueezeFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running: Running[Tensor],
        peers: Peers | None,
        call: SqueezeCall,
    ) -> tuple[Tensor, ...]:
        """Return the statistics, the means and the three tokens."""
        results = call.forward(x, weight, bias, *running_fields(running), peers)
        stats = results[0]
        ctx.mark_non_differentiable(stats)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, stats, weight, bias)
        ctx.context, ctx.peers = call.context, peers
        return results

    @staticmethod
    def backward(
        ctx: Any,
        _: None,
        grad_means: Tensor | None,
        grad_a: Tensor | None,
        grad_v: Tensor | None,
        handover: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        context, saved = ctx.context, ctx.saved_tensors
        if grad_a is None:
            any_grad = grad_v if grad_means is None else grad_means
            if any_grad is None:  # Other processes may still be waiting for this one's sums.
                any_grad = grad_means = saved[0].new_zeros(context.means_shape, dtype=context.dtype)
            inputs = grad_means, grad_v, handover, *saved
            run = backward_runner("squeeze_backward", plan_squeeze_backward, context, any_grad, inputs)
            if run is not None:
                return *run(*inputs, ctx.peers), None, None, None
        else:
            record("squeeze_backward", _AFTER_TORCH_OPS)

        grad_a = _total_gradient(context, grad_means, grad_a, grad_v, handover)
        return *_norm_backward(context, grad_a, saved, ctx.peers), None, None, None


def _total_gradient(
    context: SqueezeContext,
    grad_means: Tensor | None,
    grad_a: Tensor | None,
    grad_v: Tensor | None,
    handover: Tensor | None,
) -> Tensor:
    """Return the gradient of `a`, from whichever of its parts have arrived."""
    parts = [] if grad_a is None else [grad_a]
    if grad_v is not None and handover is not None:
        parts.append(grad_v * handover[0, :, :, None, None])
    if grad_means is not None:
        _, _, height, width = context.shape
        parts.append((to_accumulator(grad_means) / (height * width)).expand(context.shape))
    return sum(parts[1:], start=parts[0])


def _norm_backward(
    context: SqueezeContext, grad_a: Tensor, saved: tuple[Any, ...], peers: Peers | None
) -> list[Tensor | None]:
    x, stats, weight, bias = saved
    grads = torch_ops.backward(
        grad_a,
        Saved(stats, x),
        Affine(weight, bias),
        Epilogue(activation=context.activation, slope=context.slope),
        training=context.training,
        eps=context.eps,
        total=peers.total if peers else None,
    )
    assert grads.input is not None
    return [
        to_layout(grads.input, context.layout) if context.wants_input else None,
        grads.weight if context.wants_weight else None,
        grads.bias if context.wants_bias else None,
    ]


class ExciteFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        a_token: Tensor | None,
        v_token: Tensor | None,
        handover_token: Tensor | None,
        gate: Tensor,
        residual: Tensor | None,
        others: tuple[Any, ...],
        call: ExciteCall,
    ) -> Tensor:
        """`others` get no gradient here. They are x, the statistics, weight, bias and the image scale."""
        x, stats, weight, bias, image_scale = others
        y, kept_residual, relu_mask = call.forward(x, stats, weight, bias, gate, image_scale, residual)
        ctx.save_for_backward(x, stats, weight, bias, gate, image_scale, kept_residual, relu_mask)
        # The token is not among the saved tensors, because a hook that offloads those would fill it out.
        ctx.context, ctx.a_token = call.context, a_token
        return y

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        context, saved = ctx.context, ctx.saved_tensors
        run = backward_runner("excite_backward", plan_excite_backward, context, grad_output, saved)
        if run is not None:
            return None, *run(grad_output, *saved), None, None
        grad_a, grad_gate, grad_residual = _excite_backward(context, grad_output, saved, ctx.a_token)
        return grad_a, None, None, grad_gate, grad_residual, None, None


def _excite_backward(
    context: ExciteContext, grad_output: Tensor, saved: tuple[Any, ...], a_token: Tensor | None
) -> tuple[Tensor | None, ...]:
    """Return the gradients of `a`, the gate and the residual, in ops that can be differentiated again."""
    x, stats, weight, bias, gate, image_scale, residual, relu_mask = saved
    norm = context.norm
    with torch.no_grad():
        mean, invstd = stats[:2, :, None, None]
        z = (to_accumulator(x) - mean) * (invstd if weight is None else invstd * weight[:, None, None])
        a = activations.forward(z if bias is None else z + bias[:, None, None], norm.activation, norm.slope)
    if a_token is not None and torch.is_grad_enabled():
        # The copy has the token's place in the graph, and is then given its values behind autograd's back.
        values, a = a, a_token.clone(memory_format=norm.layout)
        a.detach().copy_(values)

    factor = to_accumulator(gate) if image_scale is None else to_accumulator(gate) * image_scale
    grad_v = to_accumulator(grad_output)
    if relu_mask is not None:
        grad_v = torch.where(unpack_passed(relu_mask, grad_output.shape, norm.layout), grad_v, 0)
    elif context.activation is not None:
        v = a * factor if residual is None else a * factor + residual
        grad_v = activations.backward(grad_v, v, context.activation, context.slope)

    grad_gate = None
    if context.wants_gate:
        grad_gate = (grad_v * a).sum((2, 3), keepdim=True)
        grad_gate = grad_gate if image_scale is None else grad_gate * image_scale
    return (
        grad_v * factor if context.wants_norm else None,
        grad_gate,
        grad_v if context.wants_residual else None,
    )


apply_squeeze: Any = direct_apply(SqueezeFunction)
apply_excite = direct_apply(ExciteFunction)
