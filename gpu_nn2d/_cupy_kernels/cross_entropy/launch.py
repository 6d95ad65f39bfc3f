"""Adds cross-entropy's launches to a schedule. `LossKernels` describes the arguments."""

from typing import Any

from ..._backends.loss_protocol import Targets
from ..._schedule import Buffer, Schedule, accumulator
from . import plan


def cross_entropy_forward(
    schedule: Schedule, x: Buffer, targets: Targets, loss: Buffer, total_weight: Buffer | None
) -> None:
    launch = plan.forward(x, targets, loss, schedule.gpu)
    if loss.shape:
        schedule.launch(launch, x, loss, None, *_pointers_and_doubles(targets))
        return
    partials = schedule.empty((launch.grid, 2), accumulator(x.dtype))
    schedule.launch(launch, x, None, partials, *_pointers_and_doubles(targets))
    schedule.launch(plan.finish(x, loss, partial_count=launch.grid), partials, loss, total_weight)


def cross_entropy_backward(
    schedule: Schedule,
    grad_output: Buffer,
    x: Buffer,
    targets: Targets,
    total_weight: Buffer | None,
    grad_input: Buffer,
) -> None:
    launch = plan.backward(grad_output, x, targets, grad_input, schedule.gpu)
    schedule.launch(launch, grad_output, x, total_weight, grad_input, *_pointers_and_doubles(targets))


def _pointers_and_doubles(targets: Targets) -> tuple[Any, ...]:
    """The start of `Targets` in kernels.cu."""
    return targets.labels, targets.weight, targets.smoothing or 0.0
