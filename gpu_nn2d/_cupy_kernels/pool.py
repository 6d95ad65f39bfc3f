"""Adaptive average pooling's launchers."""

from torch import Tensor

from . import imagewise, runtime
from . import pool_plan as plans
from .plan import INT32_LIMIT, accumulator, signature


def pool_forward(x: Tensor, y: Tensor) -> None:
    device = x.device
    first, merge, parts = plans.forward(signature(x), signature(y), runtime.describe(device))
    if first.grid >= INT32_LIMIT:
        for half in imagewise.halves((x, y)):
            pool_forward(*half)
    elif merge is None:
        runtime.launch(device, first, (x, y, None) if parts else (x, y))
    else:
        partials = y.new_empty((parts, y.numel()), dtype=accumulator(y.dtype))
        runtime.launch(device, first, (x, None, partials))
        runtime.launch(device, merge, (partials, y))


def pool_backward(grad_output: Tensor, grad_input: Tensor) -> None:
    imagewise.launch(plans.backward, (grad_output, grad_input))
