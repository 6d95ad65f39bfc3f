"""Adaptive average pooling's launchers."""

from torch import Tensor

from . import pool_plan as plans
from . import runtime
from .plan import accumulator, signature


def pool_forward(x: Tensor, y: Tensor) -> None:
    device = x.device
    first, merge, parts = plans.forward(signature(x), signature(y), runtime.describe(device))
    if merge is None:
        runtime.launch(device, first, (x, y, None) if parts else (x, y))
    else:
        partials = y.new_empty((parts, y.numel()), dtype=accumulator(y.dtype))
        runtime.launch(device, first, (x, None, partials))
        runtime.launch(device, merge, (partials, y))


def pool_backward(grad_output: Tensor, grad_input: Tensor) -> None:
    device = grad_input.device
    plan = plans.backward(signature(grad_output), signature(grad_input), runtime.describe(device))
    runtime.launch(device, plan, (grad_output, grad_input))
