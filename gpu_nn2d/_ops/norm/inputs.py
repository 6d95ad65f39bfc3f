"""Declares a batch norm's small inputs in a schedule, for the plain layer and for the two stages."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._norm_arguments import Running
from ..._schedule import Buffer, Schedule, Variable, signature_of
from ..buffers import as_saved
from .peers import Peers


class StatisticsInputs(NamedTuple):
    running: Running[Buffer]
    all_gather: Callable[[Buffer], Buffer] | None  # as the `Kernels` protocol describes it


def vector_inputs(schedule: Schedule, *tensors: Tensor | None) -> list[Buffer | None]:
    """Parameters may be views into one flat buffer, so no kernel relies on their alignment."""
    buffers = [schedule.optional_input(None if each is None else signature_of(each)) for each in tensors]
    return [buffer and buffer._replace(aligned=False) for buffer in buffers]


def statistics_inputs(schedule: Schedule, running: Running[Tensor], processes: int) -> StatisticsInputs:
    """Declare the last arguments of a forward runner: `running_fields(running)`, and then the peers."""
    mean, var, counter = vector_inputs(schedule, running.mean, running.var, running.counter)
    momentum: Variable | float | None = schedule.variable()
    peers = schedule.variable()
    if running.momentum is None:  # With no counter there is no cumulative average, and nothing is updated.
        momentum = 0.0 if counter is None else None
    all_gather = functools.partial(_all_gather, schedule, peers, processes) if processes > 1 else None
    return StatisticsInputs(Running(mean, var, counter, momentum), all_gather)


def _all_gather(schedule: Schedule, peers: Variable, processes: int, local: Buffer) -> Buffer:
    gathered = schedule.empty((processes, *local.shape), local.dtype)
    schedule.call(Peers.all_gather, peers, gathered, local)
    return gathered


def saved_vector(schedule: Schedule, saved: Buffer, length: int, dtype: torch.dtype) -> Buffer:
    """`as_saved`, for a tensor that holds either one value or `length` of them."""
    shape = saved.shape if saved.numel == 1 else (length, *[1] * (len(saved.shape) - 1))
    return as_saved(schedule, saved, shape, dtype)
