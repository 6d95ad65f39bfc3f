"""Writes the schedules of both passes. Each runner takes its tensors, and then the label smoothing."""

from typing import NamedTuple

import torch

from ..._backends.loss_protocol import Targets
from ..._backends.protocol import Backend, Kernels
from ..._schedule import Buffer, Schedule, Shape, Signature, Variable, accumulator
from ..buffers import as_image, as_saved, dense
from ..runner import Runner, runner


class Context(NamedTuple):
    """All that the schedules depend on, besides the tensors' signatures."""

    backend: Backend
    shape: Shape  # of the logits
    dtype: torch.dtype
    layout: torch.memory_format
    loss_dtype: torch.dtype
    ignore_index: int
    reduction: str
    smooths: bool


def forward_runner(
    kernels: Kernels, context: Context, x: Signature, labels: Signature, weight: Signature | None
) -> Runner:
    """The runner returns the loss, and the mean's divisor or None."""
    schedule = Schedule.on_device_of(x)
    logits, target, weights = schedule.input(x), schedule.input(labels), schedule.optional_input(weight)
    targets = _targets(schedule, context, target, weights, smoothing=schedule.variable())
    per_pixel = context.reduction == "none"
    loss = schedule.empty(target.shape if per_pixel else (), context.loss_dtype)
    total_weight = schedule.empty((), accumulator(context.dtype)) if context.reduction == "mean" else None
    kernels.cross_entropy_forward(
        schedule,
        as_image(schedule, logits),
        targets,
        loss=_as_one_channel(schedule, loss) if per_pixel else loss,
        total_weight=total_weight,
    )
    schedule.results = loss, total_weight

    like_loss, like_total = schedule.signature_of(loss), total_weight and schedule.signature_of(total_weight)
    return runner(
        schedule, kernels, lambda: plan_backward(kernels, context, like_loss, x, labels, weight, like_total)
    )


def plan_backward(
    kernels: Kernels,
    context: Context,
    grad_output: Signature,
    x: Signature,
    labels: Signature,
    weight: Signature | None,
    total_weight: Signature | None,
) -> Schedule:
    schedule = Schedule.on_device_of(grad_output)
    grad, logits, target = schedule.input(grad_output), schedule.input(x), schedule.input(labels)
    weights, divisor = schedule.optional_input(weight), schedule.optional_input(total_weight)
    targets = _targets(schedule, context, target, weights, smoothing=schedule.variable())
    grad_input = schedule.empty(context.shape, context.dtype, context.layout)
    kernels.cross_entropy_backward(
        schedule,
        _as_one_channel(schedule, grad) if context.reduction == "none" else grad,
        as_image(schedule, as_saved(schedule, logits, context.shape, context.dtype)),
        targets,
        total_weight=divisor and as_saved(schedule, divisor, (), accumulator(context.dtype)),
        grad_input=grad_input,
    )
    schedule.results = (grad_input,)
    return schedule


def _targets(
    schedule: Schedule, context: Context, labels: Buffer, weight: Buffer | None, smoothing: Variable
) -> Targets:
    """`as_saved` also casts a half weight to float32 under autocast, as stock does."""
    images, classes, height, width = context.shape
    return Targets(
        labels=_as_one_channel(schedule, as_saved(schedule, labels, (images, height, width), torch.int64)),
        ignore_index=context.ignore_index,
        weight=weight and dense(schedule, as_saved(schedule, weight, (classes,), context.loss_dtype)),
        smoothing=smoothing if context.smooths else None,
    )


def _as_one_channel(schedule: Schedule, x: Buffer) -> Buffer:
    """Return `[N, H, W]` as `[N, 1, H, W]`, with evenly spaced pixels. As in `as_image`, a crop is copied."""
    (images, height, width), (image_stride, row_stride, column_stride) = x.shape, x.strides
    if height > 1 and width > 1 and row_stride != width * column_stride:
        return _as_one_channel(schedule, dense(schedule, x))
    return x.view((images, 1, height, width), (image_stride, image_stride, row_stride, column_stride))
