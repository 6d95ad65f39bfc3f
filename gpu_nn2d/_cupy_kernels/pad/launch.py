"""Adds padding's launches to a schedule. `Kernels` in `_backends/protocol.py` describes the arguments."""

from functools import partial

from ..._schedule import Buffer, Schedule
from ..common import imagewise
from . import plan


def pad_forward(schedule: Schedule, x: Buffer, y: Buffer, top: int, left: int, reflect: bool = False) -> None:
    imagewise.launch(schedule, partial(plan.forward, top=top, left=left, reflect=reflect), tensors=(x, y))


def pad_backward(
    schedule: Schedule, grad_output: Buffer, grad_input: Buffer, top: int, left: int, reflect: bool = False
) -> None:
    # With no padding the gradient is a copy, which the forward kernel makes bit for bit.
    is_copy = grad_output.shape == grad_input.shape and top == left == 0
    planner = partial(plan.forward if is_copy else plan.backward, top=top, left=left, reflect=reflect)
    imagewise.launch(schedule, planner, tensors=(grad_output, grad_input))
