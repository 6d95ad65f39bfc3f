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

    source: Buffer
    result: Buffer | None = None
    partials: Buffer | None = None


def pool_forward(schedule: Schedule, x: Buffer, y: Buffer) -> None:
    _launch(schedule, plans.forward, x, y)


def pool_backward(schedule: Schedule, grad_output: Buffer, grad_input: Buffer) -> None:
    _launch(schedule, plans.backward, grad_output, grad_input)


def _launch(
    schedule: Schedule,
    planner: Callable[[Buffer, Buffer, Gpu], plans.PoolPlan],
    source: Buffer,
    result: Buffer,
) -> None:
    if source.shape == result.shape:  # Every window is one pixel. Padding by nothing makes that copy.
        pad_forward(schedule, source, result, top=0, left=0)
        return
    plan = planner(source, result, schedule.gpu)
    if plan.first.grid >= INT32_LIMIT:
        for half in imagewise.halves((source, result)):
            _launch(schedule, planner, *half)
    elif not plan.parts:
        schedule.launch(plan.first, source, result)
    elif plan.merge is None:
        schedule.launch(plan.first, *ReducePointers(source=source, result=result))
    else:
        partials = schedule.empty((plan.parts, result.numel), accumulator(result.dtype))
        schedule.launch(plan.first, *ReducePointers(source=source, partials=partials))
        schedule.launch(plan.merge, partials, result)
