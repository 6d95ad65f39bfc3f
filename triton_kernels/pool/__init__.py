"""Adaptive average pooling's launches."""

from ..._schedule import Buffer, Schedule, accumulator
from ..pad import pad_forward
from .plan import Plan, plan_backward, plan_forward


def pool_forward(schedule: Schedule, x: Buffer, y: Buffer) -> None:
    if x.shape == y.shape:
        pad_forward(schedule, x, y, 0, 0)  # a copy
        return
    gpu = schedule.gpu
    _launch(schedule, plan_forward(x.shape, x.strides, y.shape, y.strides, x.itemsize, gpu), x, y)


def pool_backward(schedule: Schedule, grad_output: Buffer, grad_input: Buffer) -> None:
    if grad_output.shape == grad_input.shape:
        pad_forward(schedule, grad_output, grad_input, 0, 0)
        return
    layouts = grad_output.shape, grad_output.strides, grad_input.shape, grad_input.strides
    plan = plan_backward(*layouts, grad_input.itemsize, schedule.gpu)
    _launch(schedule, plan, grad_output, grad_input)


def _launch(schedule: Schedule, plan: Plan, source: Buffer, result: Buffer) -> None:
    if plan.finish is None:
        schedule.launch(plan.pool, source, result)
        return
    partials = schedule.empty((result.numel * plan.splits,), accumulator(result.dtype))
    schedule.launch(plan.pool, source, partials)
    schedule.launch(plan.finish, partials, result)
