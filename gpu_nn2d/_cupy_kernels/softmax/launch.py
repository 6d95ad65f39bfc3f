"""Adds softmax's launches to a schedule. `Kernels` in `_backends/protocol.py` describes the arguments."""

from ..._schedule import Buffer, Schedule
from ..common import imagewise
from . import plan


def softmax_forward(schedule: Schedule, x: Buffer, y: Buffer) -> None:
    imagewise.launch(schedule, plan.forward, tensors=(x, y))


def softmax_backward(schedule: Schedule, grad_output: Buffer, y: Buffer, grad_input: Buffer) -> None:
    imagewise.launch(schedule, plan.backward, tensors=(grad_output, y, grad_input))
