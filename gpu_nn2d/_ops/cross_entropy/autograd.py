"""Backward keeps the call's own three tensors and the mean's divisor, and nothing for each pixel.

It computes the softmax again, from the logits that it has to read anyway. That moves fewer bytes than a saved
log-sum-exp, and is more accurate: next to logits of 1,000, a float32 one is only good to 3e-5.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._backends.torch_ops import cross_entropy as torch_ops
from ..autograd import backward_runner, direct_apply
from ..layout import to_layout
from ..runner import Runner
from .schedules import Context, plan_backward


class PreparedCall(NamedTuple):
    context: Context
    forward: Runner | None  # None: torch ops


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, others: tuple[Any, ...]) -> Tensor:
        """The other arguments have no gradient. In a tuple, autograd spends no time on them."""
        labels, weight, smoothing, call = others
        loss, total_weight = call.forward(x, labels, weight, smoothing)
        ctx.save_for_backward(x, labels, weight, total_weight)
        ctx.settings = call.context, smoothing
        return loss

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        saved, (context, smoothing) = ctx.saved_tensors, ctx.settings
        run = backward_runner("cross_entropy_backward", plan_backward, context, grad_output, saved)
        if run is not None:
            return run(grad_output, *saved, smoothing), None
        x, labels, weight, _ = saved
        grad_input = torch_ops.backward(
            grad_output, x, labels, weight, context.ignore_index, context.reduction, smoothing
        )
        return to_layout(grad_input.to(context.dtype), context.layout), None


apply = direct_apply(_CrossEntropy)
