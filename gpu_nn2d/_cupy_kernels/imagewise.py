"""Launches the ops in which no image of a batch depends on another."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from . import runtime
from .plan import INT32_LIMIT, Launch, signature


def launch(
    planner: Callable[..., Launch],
    tensors: tuple[Tensor, ...],
    settings: tuple[Any, ...] = (),
    scalars: tuple[float, ...] = (),
) -> None:
    """Launch what `planner(signatures, *settings, device)` plans."""
    device = tensors[0].device
    plan = planner(tuple(map(signature, tensors)), *settings, runtime.describe(device))
    if plan.grid < INT32_LIMIT:
        runtime.launch(device, plan, tensors, scalars)
    else:
        for half in halves(tensors):
            launch(planner, half, settings, scalars)


def halves(tensors: tuple[Tensor, ...]) -> Iterator[tuple[Tensor, ...]]:
    """Cut a batch that has more tiles than a grid has blocks."""
    return zip(*(tensor.chunk(2) for tensor in tensors), strict=True)
