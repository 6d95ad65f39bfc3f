"""Adds squeeze-excite's launches to a schedule. `plan.py` has the table of them."""

from collections.abc import Callable
from typing import Any

import torch

from ..._norm_arguments import Affine, Epilogue, Gradients, Running, Saved
from ..._plan_tools import cdiv
from ..._schedule import Buffer, Schedule
from .. import unspecialized
from ..batch_norm.launch import add_statistics, finish_statistics
from ..planes.plan import plan_moments, table_launch
from ..planning import add_launch
from . import kernels, plan

_PLANE_SUMS = len(kernels.PlaneSums._fields)


def squeeze_forward(
    schedule: Schedule,
    x: Buffer,
    means: Buffer,
    affine: Affine[Buffer],
    running: Running[Buffer],
    epilogue: Epilogue[Buffer],
    *,
    stats: Buffer,
    training: bool,
    eps: float,
    all_gather: Callable[[Buffer], Buffer] | None = None,
) -> None:
    if training and epilogue.activation is None:
        _squeeze_by_moments(schedule, x, means, affine, running, stats=stats, eps=eps, all_gather=all_gather)
        return
    if training:
        add_statistics(schedule, x, running, stats=stats, eps=eps, all_gather=all_gather)
    sweep, tiling = plan.plan_means(x, epilogue, schedule.gpu)
    splits, plane_count = tiling.splits, tiling.plane_count
    partials = schedule.empty((splits, plane_count), stats.dtype) if splits > 1 else None
    add_launch(
        schedule,
        sweep,
        x=x,
        means=partials or means,
        stats=stats,
        weight=affine.weight,
        bias=affine.bias,
        running_mean=None if training else running.mean,
        running_var=None if training else running.var,
        eps=eps,
        slope=epilogue.slope,
        ACTIVATION=epilogue.activation,
    )
    if partials is not None:
        finish = table_launch(kernels.finish_means_kernel, columns=plane_count, rows=splits, fields=1)
        add_launch(schedule, finish, partials=partials, means=means)


def _squeeze_by_moments(
    schedule: Schedule,
    x: Buffer,
    means: Buffer,
    affine: Affine[Buffer],
    running: Running[Buffer],
    *,
    stats: Buffer,
    eps: float,
    all_gather: Callable[[Buffer], Buffer] | None,
) -> None:
    sweep, tiling = plan_moments(x, schedule.gpu)
    splits, plane_count = tiling.splits, tiling.plane_count
    partials = schedule.empty((3, splits * plane_count), stats.dtype)
    add_launch(schedule, sweep, x=x, partials=partials, counter=running.counter)
    finish_statistics(schedule, partials, running, stats=stats, eps=eps, all_gather=all_gather)
    add_launch(
        schedule,
        table_launch(kernels.means_from_moments_kernel, columns=plane_count, rows=splits, fields=2),
        partials=partials.view((2, splits * plane_count), partials.strides),
        means=means,
        stats=stats,
        weight=affine.weight,
        bias=affine.bias,
        encoded_channel_count=unspecialized.encode(x.shape[1]),
        inverse_plane_size=1 / tiling.x.plane_size,
    )


def excite_forward(
    schedule: Schedule,
    x: Buffer,
    y: Buffer,
    affine: Affine[Buffer],
    epilogue: Epilogue[Buffer],
    *,
    stats: Buffer,
    gate: Buffer,
    want_mask: bool,
) -> Buffer | None:
    sweep, tiling = plan.plan_excite(x, epilogue, schedule.gpu)
    relu_mask = None
    if want_mask and tiling.vectorized:
        relu_mask = schedule.empty((cdiv(x.numel, 8),), torch.uint8)
    add_launch(
        schedule,
        sweep,
        x=x,
        y=y,
        relu_mask=relu_mask,
        stats=stats,
        weight=affine.weight,
        bias=affine.bias,
        gate=gate,
        residual_strides=tiling.strides_of(epilogue.residual),
        **_epilogue_arguments(epilogue),
    )
    return relu_mask


def excite_backward(
    schedule: Schedule,
    grad_output: Buffer | None,
    saved: Saved[Buffer],
    affine: Affine[Buffer],
    epilogue: Epilogue[Buffer],
    *,
    gate: Buffer | None,
    grad_v: Buffer | None,
    grad_gate: Buffer | None,
    handover: Buffer | None,
) -> None:
    assert saved.x is not None
    sweep, tiling = plan.plan_plane_sums(
        saved.x, grad_output, epilogue, schedule.gpu, has_mask=saved.passed is not None
    )
    splits, plane_count = tiling.splits, tiling.plane_count
    plane_factors, plane_sums = _parts_of(handover) if handover else (None, None)
    gate_partials = sum_partials = None
    if splits > 1 and (grad_gate or plane_sums):
        shapes = (splits, plane_count), (_PLANE_SUMS, splits, plane_count)
        scratch = schedule.scratch(saved.stats.dtype, *shapes)
        gate_partials, sum_partials = grad_gate and scratch[0], plane_sums and scratch[1]

    add_launch(
        schedule,
        sweep,
        grad_output=grad_output,
        x=saved.x,
        relu_mask=saved.passed,
        stats=saved.stats,
        weight=affine.weight,
        bias=affine.bias,
        gate=gate,
        grad_v=grad_v,
        grad_gate=gate_partials or grad_gate,
        plane_sums=sum_partials or plane_sums,
        plane_factors=plane_factors,
        grad_strides=tiling.strides_of(grad_output),
        residual_strides=tiling.strides_of(epilogue.residual),
        **_epilogue_arguments(epilogue),
    )
    if gate_partials or sum_partials:
        add_launch(
            schedule,
            table_launch(
                kernels.finish_plane_sums_kernel, columns=plane_count, rows=splits, fields=_PLANE_SUMS
            ),
            gate_partials=gate_partials,
            sum_partials=sum_partials,
            grad_gate=grad_gate,
            plane_sums=plane_sums,
        )


def squeeze_backward(
    schedule: Schedule,
    grads: Gradients[Buffer],
    saved: Saved[Buffer],
    affine: Affine[Buffer],
    epilogue: Epilogue[Buffer],
    *,
    grad_means: Buffer | None,
    grad_v: Buffer | None,
    handover: Buffer,
    training: bool,
    all_reduce: Callable[[Buffer], None] | None = None,
) -> None:
    x = saved.x
    assert x is not None
    images, channels, height, width = x.shape
    plane_factors, plane_sums = _parts_of(handover)
    channel_means = None
    if all_reduce is not None or (training and grads.input is not None):
        channel_means = schedule.empty((2, channels), saved.stats.dtype)
    if channel_means or grads.weight or grads.bias:
        add_launch(
            schedule,
            table_launch(kernels.channel_sums_kernel, columns=channels, rows=images, fields=_PLANE_SUMS),
            plane_sums=plane_sums,
            grad_means=grad_means,
            stats=saved.stats,
            channel_means=channel_means,
            grad_weight=grads.weight,
            grad_bias=grads.bias,
            inverse_plane_size=1 / (height * width),
        )
    if all_reduce is not None and channel_means is not None:
        all_reduce(channel_means)
    if grads.input is None:
        return

    sweep, tiling = plan.plan_gradient(x, grad_v, epilogue, schedule.gpu)
    add_launch(
        schedule,
        sweep,
        grad_v=grad_v,
        x=x,
        grad_input=grads.input,
        stats=saved.stats,
        weight=affine.weight,
        bias=affine.bias,
        plane_factors=grad_v and plane_factors,
        grad_means=grad_means,
        channel_means=channel_means,
        grad_strides=tiling.strides_of(grad_v),
        slope=epilogue.slope,
        ACTIVATION=epilogue.activation,
    )


def _epilogue_arguments(epilogue: Epilogue[Buffer]) -> dict[str, Any]:
    image_scale = epilogue.image_scale
    return dict(
        residual=epilogue.residual,
        image_scale=image_scale,
        image_scale_stride=image_scale and unspecialized.encode(image_scale.strides[0]),
        slope=epilogue.slope,
        ACTIVATION=epilogue.activation,
        ACTIVATION_FIRST=epilogue.activation_first,
    )


def _parts_of(handover: Buffer) -> tuple[Buffer, Buffer]:
    """Return each plane's factor, `[N, C]`, and its `PlaneSums`, `[4, N, C]`."""
    _, *shape = handover.shape
    factors = handover.view(tuple(shape), handover.strides[1:])
    return factors, handover.view((_PLANE_SUMS, *shape), handover.strides, offset=factors.numel)
