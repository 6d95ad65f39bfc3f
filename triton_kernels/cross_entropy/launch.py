"""Adds cross-entropy's launches to a schedule. `LossKernels` documents the arguments."""

from typing import Any

from ..._backends.loss_protocol import Targets
from ..._schedule import Buffer, Schedule, accumulator
from ..matrix import PixelMatrix
from ..planning import add_launch
from .plan import plan_backward, plan_finish, plan_forward


def cross_entropy_forward(
    schedule: Schedule, x: Buffer, targets: Targets, loss: Buffer, total_weight: Buffer | None
) -> None:
    reduces = not loss.shape
    plan = plan_forward(
        x=_matrix(x),
        labels=_matrix(targets.labels),
        itemsize=x.itemsize,
        gpu=schedule.gpu,
        reduces=reduces,
        smooths=targets.smoothing is not None,
    )
    if not reduces:
        add_launch(schedule, plan, x_pointer=x, loss_pointer=loss, **_target_arguments(targets))
        return
    partials = schedule.empty((plan.programs, 2), accumulator(x.dtype))
    add_launch(schedule, plan, x_pointer=x, partials_pointer=partials, **_target_arguments(targets))
    add_launch(
        schedule,
        plan_finish(plan.programs),
        partials_pointer=partials,
        loss_pointer=loss,
        total_weight_pointer=total_weight,
    )


def cross_entropy_backward(
    schedule: Schedule,
    grad_output: Buffer,
    x: Buffer,
    targets: Targets,
    total_weight: Buffer | None,
    grad_input: Buffer,
) -> None:
    plan = plan_backward(
        grad=_matrix(grad_output) if any(grad_output.strides) else None,
        x=_matrix(x),
        labels=_matrix(targets.labels),
        grad_input=_matrix(grad_input),
        itemsize=x.itemsize,
        gpu=schedule.gpu,
        smooths=targets.smoothing is not None,
    )
    add_launch(
        schedule,
        plan,
        grad_pointer=grad_output,
        x_pointer=x,
        total_weight_pointer=total_weight,
        grad_input_pointer=grad_input,
        **_target_arguments(targets),
    )


def _matrix(tensor: Buffer) -> PixelMatrix:
    return PixelMatrix.of(tensor.shape, tensor.strides)


def _target_arguments(targets: Targets) -> dict[str, Any]:
    return dict(
        labels_pointer=targets.labels,
        weight_pointer=targets.weight,
        ignore_index=targets.ignore_index,
        smoothing=targets.smoothing or 0.0,
    )
