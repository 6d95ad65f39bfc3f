"""Adaptive average pooling's launches."""

from ..._schedule import Buffer, Schedule, accumulator
from .. import device
from ..pad import pad_forward
from .plan import plan_backward, plan_forward


def pool_forward(schedule: Schedule, x: Buffer, y: Buffer) -> None:
    if x.shape == y.shape:
        pad_forward(schedule, x, y, 0, 0)  # a copy
        return
    gpu = device.describe(schedule.device)
    pool, splits, finish = plan_forward(x.shape, x.strides, y.shape, y.strides, x.itemsize, gpu)
    if finish is None:
        schedule.launch(pool, x, y)
        return
    partials = schedule.empty((y.numel * splits,), accumulator(y.dtype))
    schedule.launch(pool, x, partials)
    schedule.launch(finish, partials, y)


def pool_backward(schedule: Schedule, grad_output: Buffer, grad_input: Buffer) -> None:
    if grad_output.shape == grad_input.shape:
        pad_forward(schedule, grad_output, grad_input, 0, 0)
        return
    layouts = grad_output.shape, grad_output.strides, grad_input.shape, grad_input.strides
    plan = plan_backward(*layouts, grad_input.itemsize, device.describe(schedule.device))
    schedule.launch(plan, grad_output, grad_input)
