"""Padding's two `Kernels` functions. Each pass is one launch, and needs no scratch."""

from ..._schedule import Buffer, Schedule
from .plan import plan_backward, plan_forward


def pad_forward(schedule: Schedule, x: Buffer, y: Buffer, top: int, left: int, reflect: bool = False) -> None:
    schedule.launch(plan_forward(x, y, top=top, left=left, reflect=reflect, gpu=schedule.gpu), x, y)


def pad_backward(
    schedule: Schedule, grad_output: Buffer, grad_input: Buffer, top: int, left: int, reflect: bool = False
) -> None:
    if grad_output.shape == grad_input.shape and top == left == 0:
        copy(schedule, grad_output, grad_input)
        return
    plan = plan_backward(grad_output, grad_input, top=top, left=left, reflect=reflect, gpu=schedule.gpu)
    schedule.launch(plan, grad_output, grad_input)


def copy(schedule: Schedule, source: Buffer, result: Buffer) -> None:
    """Copy between two tensors of one shape, whose layouts may differ."""
    pad_forward(schedule, source, result, top=0, left=0)
