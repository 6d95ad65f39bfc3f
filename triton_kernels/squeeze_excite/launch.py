"""Adds squeeze-excite's launches to a schedule. The table leaves `_kernel` off the kernels' names.

    squeeze, evaluation    means, [finish_means]
    squeeze, training      batch norm's moments and finish_moments, then as in evaluation
    excite                 excite
    excite's backward      plane_sums, [finish_plane_sums]
    squeeze's backward     channel_sums, gradient

A launch in brackets runs only if there are too few planes to fill the GPU, so that they were split. Across
processes, the all-gather comes before `finish_moments`, and the all-reduce before `gradient`.
"""

from collections.abc import Callable
from typing import Any

import torch

from ..._norm_arguments import Affine, Epilogue, Gradients, Running, Saved
from ..._plan_tools import cdiv
from ..._schedule import Buffer, Schedule
from .. import unspecialized
from ..batch_norm import add_statistics
from ..planes.tiling import Loop, plane_tiling, table_launch
from ..planning import Launch
from . import kernels

_PLANE_SUMS = len(kernels.PlaneSums._fields)

# A loop that reads one tensor takes twice the steps of one that reads two, to keep as many bytes in flight.
_MEANS_LOOP = Loop(sums=1, half_dtype_steps=4, min_steps=12)
_EXCITE_LOOP = Loop(sums=0, half_dtype_steps=4, min_steps=8)
_PLANE_SUMS_LOOP = Loop(sums=_PLANE_SUMS + 1, half_dtype_steps=2, min_steps=12)
_GRADIENT_LOOP = Loop(sums=0, half_dtype_steps=2, min_steps=6)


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
    if training:
        add_statistics(schedule, x, running, stats=stats, eps=eps, all_gather=all_gather)
    tiling = plane_tiling(x, _MEANS_LOOP, schedule.gpu)
    splits, plane_count = tiling.splits, tiling.plane_count
    partials = schedule.empty((splits, plane_count), stats.dtype) if splits > 1 else None
    _launch(
        schedule,
        tiling.launch(kernels.means_kernel, fits_128=True),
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
        _launch(schedule, finish, partials=partials, means=means)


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
    tiling = plane_tiling(x, _EXCITE_LOOP, schedule.gpu, epilogue.residual)
    relu_mask = None
    if want_mask and tiling.vectorized:
        relu_mask = schedule.empty((cdiv(x.numel, 8),), torch.uint8)
    residual_strides = tiling.strides_of(epilogue.residual)
    _launch(
        schedule,
        tiling.launch(kernels.excite_kernel, fits_128=residual_strides is None),
        x=x,
        y=y,
        relu_mask=relu_mask,
        stats=stats,
        weight=affine.weight,
        bias=affine.bias,
        gate=gate,
        residual_strides=residual_strides,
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
    tiling = plane_tiling(saved.x, _PLANE_SUMS_LOOP, schedule.gpu, grad_output, epilogue.residual)
    splits, plane_count = tiling.splits, tiling.plane_count
    plane_factors, plane_sums = _parts_of(handover) if handover else (None, None)
    gate_partials = sum_partials = None
    if splits > 1 and (grad_gate or plane_sums):
        shapes = (splits, plane_count), (_PLANE_SUMS, splits, plane_count)
        scratch = schedule.scratch(saved.stats.dtype, *shapes)
        gate_partials, sum_partials = grad_gate and scratch[0], plane_sums and scratch[1]

    grad_strides, residual_strides = tiling.strides_of(grad_output), tiling.strides_of(epilogue.residual)
    _launch(
        schedule,
        tiling.launch(kernels.plane_sums_kernel, fits_128=not (grad_strides or epilogue.residual)),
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
        grad_strides=grad_strides,
        residual_strides=residual_strides,
        **_epilogue_arguments(epilogue),
    )
    if gate_partials or sum_partials:
        _launch(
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
        _launch(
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

    tiling = plane_tiling(x, _GRADIENT_LOOP, schedule.gpu, grad_v)
    grad_strides = tiling.strides_of(grad_v)
    _launch(
        schedule,
        tiling.launch(kernels.gradient_kernel, fits_128=grad_strides is None),
        grad_v=grad_v,
        x=x,
        grad_input=grads.input,
        stats=saved.stats,
        weight=affine.weight,
        bias=affine.bias,
        plane_factors=grad_v and plane_factors,
        grad_means=grad_means,
        channel_means=channel_means,
        grad_strides=grad_strides,
        slope=epilogue.slope,
        ACTIVATION=epilogue.activation,
    )


def _launch(schedule: Schedule, plan: Launch, **arguments: Any) -> None:
    schedule.launch(plan, *plan.leading_arguments(**arguments))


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
