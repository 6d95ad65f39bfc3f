"""Adaptive average pooling's launchers."""

from .._schedule import Buffer, Schedule, accumulator
from . import imagewise, runtime
from . import pool_plan as plans
from .plan import INT32_LIMIT


def pool_forward(schedule: Schedule, x: Buffer, y: Buffer) -> None:
    first, merge, parts = plans.forward(x, y, runtime.describe(schedule.device))
    if first.grid >= INT32_LIMIT:
        for half in imagewise.halves((x, y)):
            pool_forward(schedule, *half)
    elif merge is None:
        schedule.launch(first, *((x, y, None) if parts else (x, y)))
    else:
        partials = schedule.empty((parts, y.numel), accumulator(y.dtype))
        schedule.launch(first, x, None, partials)
        schedule.launch(merge, partials, y)


def pool_backward(schedule: Schedule, grad_output: Buffer, grad_input: Buffer) -> None:
    imagewise.launch(schedule, plans.backward, (grad_output, grad_input))
