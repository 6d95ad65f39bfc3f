"""Launches the ops in which no image depends on another, splitting a batch that is too large for one grid."""

from collections.abc import Callable, Iterator

from ..._plan_tools import cdiv
from ..._schedule import Buffer, Schedule
from ..planning import INT32_LIMIT, Launch


def launch(
    schedule: Schedule,
    planner: Callable[..., Launch],
    tensors: tuple[Buffer, ...],
    doubles: tuple[float, ...] = (),
) -> None:
    """Launch `planner(*tensors, gpu=...)`. The kernel's struct starts with the tensors and the doubles."""
    plan = planner(*tensors, gpu=schedule.gpu)
    if plan.grid < INT32_LIMIT:
        schedule.launch(plan, *tensors, *doubles)
    else:
        for half in halves(tensors):
            launch(schedule, planner, half, doubles)


def halves(tensors: tuple[Buffer, ...]) -> Iterator[tuple[Buffer, ...]]:
    """Yield views of the first half of each tensor's images, and then views of the second half."""
    images = tensors[0].shape[0]
    middle = cdiv(images, 2)
    for first, count in (0, middle), (middle, images - middle):
        yield tuple(
            tensor.view((count, *tensor.shape[1:]), tensor.strides, offset=first * tensor.strides[0])
            for tensor in tensors
        )
