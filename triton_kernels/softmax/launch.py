"""Adds softmax's launches to a schedule: one for each pass. `Kernels` documents the arguments."""

from ..._schedule import Buffer, Schedule
from ..matrix import PixelMatrix
from .plan import plan_backward, plan_forward


def softmax_forward(schedule: Schedule, x: Buffer, y: Buffer) -> None:
    plan = plan_forward(
        x=PixelMatrix.of(x.shape, x.strides),
        y=PixelMatrix.of(x.shape, y.strides),
        itemsize=x.itemsize,
        gpu=schedule.gpu,
    )
    schedule.launch(plan, x, y)


def softmax_backward(schedule: Schedule, grad_output: Buffer, y: Buffer, grad_input: Buffer) -> None:
    plan = plan_backward(
        grad=PixelMatrix.of(y.shape, grad_output.strides),
        y=PixelMatrix.of(y.shape, y.strides),
        grad_input=PixelMatrix.of(y.shape, grad_input.strides),
        itemsize=grad_input.itemsize,
        gpu=schedule.gpu,
    )
    schedule.launch(plan, grad_output, y, grad_input)
