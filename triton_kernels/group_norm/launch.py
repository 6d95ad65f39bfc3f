"""Adds group norm's launches to a schedule. `plan.py` has the table of them.

The `Kernels` protocol documents both passes' arguments. A kernel does whichever of its jobs it is given the
tensors for: those that a launch does not name are None, and their code is compiled away.
"""

import functools
from dataclasses import replace
from typing import Any

import torch

from ..._norm_arguments import Affine, Epilogue, Gradients, Running, Saved
from ..._plan_tools import cdiv
from ..._schedule import Buffer, Schedule, accumulator
from .. import unspecialized
from ..division import Divisor
from ..planes.plan import plan_moments, table_launch
from ..planning import add_launch
from . import kernels, plan


def group_norm_forward(
    schedule: Schedule,
    x: Buffer,
    y: Buffer,
    affine: Affine[Buffer],
    running: Running[Buffer],
    epilogue: Epilogue[Buffer],
    *,
    stats: Buffer | None,
    groups: int,
    training: bool,
    eps: float,
    want_mask: bool = False,
) -> Buffer | None:
    images, channels, _, _ = x.shape
    sweep = plan.plan_normalize(
        x,
        y,
        epilogue.residual,
        schedule.gpu,
        groups=groups,
        activation=epilogue.activation,
        training=training,
    )
    relu_mask = image_moments = None
    if want_mask and sweep.tiling.vectorized:
        relu_mask = schedule.empty((cdiv(x.numel, 8),), torch.uint8)
    if training and running.mean is not None:
        image_moments = schedule.empty((3, images, channels), accumulator(x.dtype))
    if training and not sweep.single_launch:
        stats = _add_statistics(schedule, x, stats, image_moments, groups=groups, eps=eps)

    add_launch(
        schedule,
        sweep.launch,
        y=y,
        relu_mask=relu_mask,
        stats=stats,
        image_moments=image_moments if sweep.single_launch else None,
        running_mean=None if training else running.mean,
        running_var=None if training else running.var,
        y_strides=sweep.tiling.strides_of(y),
        eps=eps,
        ACTIVATION_FIRST=epilogue.activation_first,
        **_sweep_arguments(sweep, x, affine, epilogue),
    )
    if image_moments is not None:
        add_launch(
            schedule,
            table_launch(kernels.running_averages_kernel, columns=channels, rows=images, fields=3),
            image_moments=image_moments,
            running_mean=running.mean,
            running_var=running.var,
            momentum=running.momentum,
        )
    return relu_mask


def _add_statistics(
    schedule: Schedule,
    x: Buffer,
    stats: Buffer | None,
    image_moments: Buffer | None,
    *,
    groups: int,
    eps: float,
) -> Buffer:
    """Add the two launches that write `stats`. Return it, or the scratch that takes its place."""
    source = plan.groups_as_planes(x, groups)
    images, planes, _, _ = source.shape
    sweep, tiling = plan_moments(source, schedule.gpu)
    shape = 3, tiling.splits, tiling.plane_count
    if stats is None:
        partials, stats = schedule.scratch(accumulator(x.dtype), shape, (2, images, groups))
    else:
        partials = schedule.empty(shape, stats.dtype)
    add_launch(schedule, sweep, x=source, partials=partials)
    add_launch(
        schedule,
        plan.plan_statistics(images * groups, partials_per_group=tiling.splits * (planes // groups)),
        partials=partials,
        stats=stats,
        image_moments=image_moments,
        group_size=unspecialized.encode(Divisor.of(planes // groups)),
        eps=eps,
    )
    return stats


def group_norm_backward(
    schedule: Schedule,
    grad_output: Buffer,
    grads: Gradients[Buffer],
    saved: Saved[Buffer],
    affine: Affine[Buffer],
    epilogue: Epilogue[Buffer],
    *,
    training: bool,
) -> None:
    x, stats = saved.x, saved.stats
    assert x is not None
    groups = stats.shape[2]
    if epilogue.activation_first:  # The activation's input does not depend on the residual then.
        epilogue = replace(epilogue, residual=None)
    two_sweeps = training and grads.input is not None
    sums_channels = any((grads.weight, grads.bias, grads.slopes))
    plan_sweep = functools.partial(plan.plan_gradient, x, gpu=schedule.gpu, groups=groups)
    sweep = plan_sweep(
        grad_output,
        epilogue.residual,
        activation=epilogue.activation,
        sums=two_sweeps or sums_channels,
        try_single=two_sweeps,
    )
    two_launches = two_sweeps and not sweep.single_launch

    partials = group_means = None
    shape = 2 if grads.slopes is None else 3, sweep.tiling.splits, sweep.tiling.plane_count
    if two_launches:
        partials, group_means = schedule.scratch(stats.dtype, shape, stats.shape)
    elif sums_channels:
        partials = schedule.empty(shape, stats.dtype)
    _add_gradient_sweep(
        schedule,
        sweep,
        grad_output,
        saved,
        affine,
        epilogue,
        grad_input=None if two_launches else grads.input,
        grad_residual=grads.residual,
        partials=partials,
        SUM_SLOPES=grads.slopes is not None,
    )
    if partials is not None:
        add_launch(
            schedule,
            plan.plan_sums(sweep.tiling, groups=groups, for_groups=two_launches, for_channels=sums_channels),
            partials=partials,
            weight=affine.weight if two_launches else None,
            group_means=group_means,
            grad_weight=grads.weight,
            grad_bias=grads.bias,
            grad_slopes=grads.slopes,
        )
    if two_launches:
        if grads.residual is not None:  # The second sweep starts from that, which is through the activation.
            grad_output, saved, epilogue = grads.residual, replace(saved, passed=None), Epilogue()
        sweep = plan_sweep(grad_output, epilogue.residual, activation=epilogue.activation, sums=False)
        _add_gradient_sweep(
            schedule,
            sweep,
            grad_output,
            saved,
            affine,
            epilogue,
            group_means=group_means,
            grad_input=grads.input,
        )


def _add_gradient_sweep(
    schedule: Schedule,
    sweep: plan.GroupSweep,
    grad_output: Buffer,
    saved: Saved[Buffer],
    affine: Affine[Buffer],
    epilogue: Epilogue[Buffer],
    **jobs: Any,
) -> None:
    add_launch(
        schedule,
        sweep.launch,
        grad_output=grad_output,
        passed=saved.passed,
        stats=saved.stats,
        grad_strides=sweep.tiling.strides_of(grad_output),
        **_sweep_arguments(sweep, saved.x, affine, epilogue),
        **jobs,
    )


def _sweep_arguments(
    sweep: plan.GroupSweep, x: Buffer | None, affine: Affine[Buffer], epilogue: Epilogue[Buffer]
) -> dict[str, Any]:
    """The arguments that the sweeps of both passes take."""
    slopes = epilogue.slopes
    return dict(
        x=x,
        residual=epilogue.residual,
        residual_strides=sweep.tiling.strides_of(epilogue.residual),
        weight=affine.weight,
        bias=affine.bias,
        slopes=slopes,
        slope_stride=slopes and unspecialized.encode(slopes.strides[0]),
        slope=epilogue.slope,
        ACTIVATION=epilogue.activation,
        **sweep.arguments,
    )
