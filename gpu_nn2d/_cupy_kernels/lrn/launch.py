"""Adds LRN's launches to a schedule. `Kernels` in `_backends/protocol.py` describes the arguments."""

from functools import partial

from ..._schedule import Buffer, Schedule
from ..common import imagewise
from . import plan


def lrn_forward(
    schedule: Schedule,
    x: Buffer,
    y: Buffer,
    before: int,
    after: int,
    keep_first: bool,
    coefficient: float,
    beta: float,
    k: float,
) -> None:
    planner = partial(plan.forward, window=plan.WindowShape(before, after, keep_first))
    imagewise.launch(schedule, planner, tensors=(x, y), doubles=(coefficient, beta, k))


def lrn_backward(
    schedule: Schedule,
    grad_output: Buffer,
    x: Buffer,
    grad_input: Buffer,
    before: int,
    after: int,
    keep_first: bool,
    coefficient: float,
    beta: float,
    k: float,
) -> None:
    planner = partial(plan.backward, window=plan.WindowShape(before, after, keep_first))
    imagewise.launch(schedule, planner, tensors=(grad_output, x, grad_input), doubles=(coefficient, beta, k))
