"""Adaptive average pooling's launches."""

import torch
from torch import Tensor

from .. import device
from ..pad import pad_forward
from .plan import plan_backward, plan_forward


def pool_forward(x: Tensor, y: Tensor) -> None:
    if x.shape == y.shape:
        pad_forward(x, y, 0, 0)  # a copy
        return
    index = x.get_device()
    pool, splits, finish = plan_forward(
        x.shape, x.stride(), y.shape, y.stride(), x.itemsize, device.describe(index)
    )
    if finish is None:
        device.launch(pool, index, x, y)
        return
    partials = y.new_empty(y.numel() * splits, dtype=torch.promote_types(y.dtype, torch.float32))
    device.launch(pool, index, x, partials)
    device.launch(finish, index, partials, y)


def pool_backward(grad_output: Tensor, grad_input: Tensor) -> None:
    if grad_output.shape == grad_input.shape:
        pad_forward(grad_output, grad_input, 0, 0)
        return
    index = grad_input.get_device()
    layouts = grad_output.shape, grad_output.stride(), grad_input.shape, grad_input.stride()
    device.launch(
        plan_backward(*layouts, grad_input.itemsize, device.describe(index)), index, grad_output, grad_input
    )
