"""Adaptive average pooling's launchers."""

from collections.abc import Callable

from ..._gpu import Gpu
from ..._schedule import Buffer, Schedule, accumulator
from ..common import imagewise
from ..pad import pad_forward
from ..planning import INT32_LIMIT
from . import plan as pool_plan


def pool_forward(schedule: Schedule, x: Buffer, y: Buffer) -> None:
    _launch(schedule, pool_plan.forward, x, y)


def pool_backward(schedule: Schedule, grad_output: Buffer, grad_input: Buffer) -> None:
    _launch(schedule, pool_plan.backward, grad_output, grad_input)


def _launch(
    schedule: Schedule,
    planner: Callable[[Buffer, Buffer, Gpu], pool_plan.Plan],
    source: Buffer,
    target: Buffer,
) -> None:
    if source.shape == target.shape:
        pad_forward(schedule, source, target, 0, 0)  # a copy
        return
    first, merge, parts = planner(source, target, schedule.gpu)
    if first.grid >= INT32_LIMIT:
        for half in imagewise.halves((source, target)):
            _launch(schedule, planner, *half)
    elif merge is None:
        schedule.launch(first, *((source, target, None) if parts else (source, target)))
    else:
        partials = schedule.empty((parts, target.numel), accumulator(target.dtype))
        schedule.launch(first, source, None, partials)
        schedule.launch(merge, partials, target)
