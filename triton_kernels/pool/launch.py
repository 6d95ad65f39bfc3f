"""Pooling's two `Kernels` functions."""

from ..._schedule import Buffer, Schedule, accumulator
from ..pad.launch import copy
from .plan import plan_backward, plan_forward
from .problem import PoolPlan


def pool_forward(schedule: Schedule, x: Buffer, y: Buffer) -> None:
    if x.shape == y.shape:
        copy(schedule, x, y)
    else:
        _launch(schedule, plan_forward(x, y, schedule.gpu), x, y)


def pool_backward(schedule: Schedule, grad_output: Buffer, grad_input: Buffer) -> None:
    if grad_output.shape == grad_input.shape:
        copy(schedule, grad_output, grad_input)
    else:
        _launch(schedule, plan_backward(grad_output, grad_input, schedule.gpu), grad_output, grad_input)


def _launch(schedule: Schedule, plan: PoolPlan, source: Buffer, result: Buffer) -> None:
    if plan.finish is None:
        schedule.launch(plan.main, source, result)
        return
    partials = schedule.empty((result.numel * plan.splits,), accumulator(result.dtype))
    schedule.launch(plan.main, source, partials)
    schedule.launch(plan.finish, partials, result)
