"""Adds pooling's launches to a schedule. `Kernels` in `_backends/protocol.py` describes the arguments."""

from collections.abc import Callable
from typing import NamedTuple

from ..._gpu import Gpu
from ..._schedule import Buffer, Schedule, accumulator
from ..common import imagewise
from ..pad import pad_forward
from ..planning import INT32_LIMIT
from . import plan as plans


class ReducePointers(NamedTuple):
    """Mirrors the start of `ReduceArgs` in pool/kernels.cu."""

    x: Buffer
    y: Buffer | None = None
    partials: Buffer | None = None


def pool_forward(schedule: Schedule, x: Buffer, y: Buffer) -> None:
    _launch(schedule, plans.forward, x, y)


def pool_backward(schedule: Schedule, grad_output: Buffer, grad_input: Buffer) -> None:
    _launch(schedule, plans.backward, grad_output, grad_input)


def _launch(
    schedule: Schedule,
    planner: Callable[[Buffer, Buffer, Gpu], plans.PoolPlan],
    source: Buffer,
    target: Buffer,
) -> None:
    if source.shape == target.shape:  # Every window is one pixel. Padding by nothing makes that copy.
        pad_forward(schedule, source, target, top=0, left=0)
        return
    plan = planner(source, target, schedule.gpu)
    if plan.first.grid >= INT32_LIMIT:
        for half in imagewise.halves((source, target)):
            _launch(schedule, planner, *half)
    elif not plan.parts:
        schedule.launch(plan.first, source, target)
    elif plan.merge is None:
        schedule.launch(plan.first, *ReducePointers(x=source, y=target))
    else:
        partials = schedule.empty((plan.parts, target.numel), accumulator(target.dtype))
        schedule.launch(plan.first, *ReducePointers(x=source, partials=partials))
        schedule.launch(plan.merge, partials, target)
