"""Launches the ops in which no image of a batch depends on another."""

from collections.abc import Callable, Iterator
from typing import Any

from ..._plan_tools import cdiv
from ..._schedule import Buffer, Schedule
from ..planning import INT32_LIMIT, Launch


def launch(
    schedule: Schedule,
    planner: Callable[..., Launch],
    tensors: tuple[Buffer, ...],
    settings: tuple[Any, ...] = (),
    scalars: tuple[float, ...] = (),
) -> None:
    """Launch what `planner(tensors, *settings, gpu)` plans."""
    plan = planner(tensors, *settings, schedule.gpu)
    if plan.grid < INT32_LIMIT:
        schedule.launch(plan, *tensors, *scalars)
    else:
        for half in halves(tensors):
            launch(schedule, planner, half, settings, scalars)


def halves(tensors: tuple[Buffer, ...]) -> Iterator[tuple[Buffer, ...]]:
    """Cut a batch that has more tiles than a grid has blocks."""
    images = tensors[0].shape[0]
    middle = cdiv(images, 2)
    for first, count in (0, middle), (middle, images - middle):
        yield tuple(
            each.view((count, *each.shape[1:]), each.strides, first * each.strides[0]) for each in tensors
        )
