"""Adds group norm's launches to a schedule. `plan.py` has the table of them.

The `Kernels` protocol documents both passes' arguments. A kernel does whichever of its jobs it is given the
tensors for: those that a launch does not name are None, and their code is compiled away.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..._norm_arguments import Affine, Epilogue, Gradients, Running, Saved
from ..._plan_tools import cdiv
from ..._schedule import Buffer, Schedule, accumulator
from .. import unspecialized
from ..division import Divisor
from ..planes.plan import plan_moments, table_launch
from ..planning import add_launch
from . import kernels, plan


class _Source(NamedTuple):
    """The gradient from which a sweep starts, and what it has to take that gradient back through."""

    grad: Buffer
    passed: Buffer | None
    epilogue: Epilogue[Buffer]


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
    sweep = plan.plan_sweep(
        x,
        y,
        (epilogue.residual,),
        schedule.gpu,
        groups=groups,
        activation=epilogue.activation,
        try_single_launch=training,
    )
    relu_mask = image_moments = partials = None
    if want_mask and sweep.tiling.vectorized:
        relu_mask = schedule.empty((cdiv(x.numel, 8),), torch.uint8)
    if training and running.mean is not None:
        image_moments = schedule.empty((3, images, channels), accumulator(x.dtype))

    if training and not sweep.whole_groups:
        source = plan.groups_as_planes(x, groups)
        first_sweep, tiling = plan_moments(source, schedule.gpu)
        layout = plan.Partials(members=source.shape[1] // groups, splits=tiling.splits)
        partials = schedule.empty((3, tiling.splits, tiling.plane_count), accumulator(x.dtype))
        add_launch(schedule, first_sweep, x=source, partials=partials)
        if image_moments is None:
            sweep = sweep.merging(layout, schedule.gpu)
        if sweep.partials is None:
            stats = stats or schedule.empty((2, images, groups), partials.dtype)
            add_launch(
                schedule,
                plan.plan_statistics(images * groups, layout),
                partials=partials,
                stats=stats,
                image_moments=image_moments,
                members=unspecialized.encode(Divisor.of(layout.members)),
                eps=eps,
            )

    add_launch(
        schedule,
        plan.plan_normalize(sweep),
        y=y,
        relu_mask=relu_mask,
        stats=stats,
        partials=partials if sweep.partials else None,
        image_moments=image_moments if sweep.whole_groups else None,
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
    if epilogue.activation_first:  # The activation's input does not depend on the residual then.
        epilogue = replace(epilogue, residual=None)
    two_sweeps = training and grads.input is not None
    for_channels = any((grads.weight, grads.bias, grads.slopes))
    parameter_grads = dict(grad_weight=grads.weight, grad_bias=grads.bias, grad_slopes=grads.slopes)

    def plan_sweep(source: _Source, **options: bool) -> plan.GroupSweep:
        inputs, activation = (source.grad, source.epilogue.residual), source.epilogue.activation
        return plan.plan_sweep(
            x, x, inputs, schedule.gpu, groups=stats.shape[2], activation=activation, **options
        )

    def add_sweep(sweep: plan.GroupSweep, source: _Source, **jobs: Any) -> None:
        add_launch(
            schedule,
            plan.plan_gradient(sweep, for_channels=for_channels),
            grad_output=source.grad,
            passed=source.passed,
            stats=stats,
            grad_strides=sweep.tiling.strides_of(source.grad),
            **_sweep_arguments(sweep, x, affine, source.epilogue),
            **jobs,
        )

    source = _Source(grad_output, saved.passed, epilogue)
    first = plan_sweep(source, sums=two_sweeps or for_channels, try_single_launch=two_sweeps)
    needs_second = two_sweeps and not first.whole_groups
    tiling, partials = first.tiling, None
    layout = plan.Partials(members=first.group_size, splits=tiling.splits)
    if needs_second or for_channels:
        partials = schedule.empty((3 if grads.slopes else 2, tiling.splits, tiling.plane_count), stats.dtype)
    add_sweep(
        first,
        source,
        grad_input=None if needs_second else grads.input,
        grad_residual=grads.residual,
        partials=partials,
        SUM_SLOPES=grads.slopes is not None,
    )
    if not needs_second:
        if for_channels:
            merge = plan.plan_sums(tiling, layout, for_channels=True, for_groups=False)
            add_launch(schedule, merge, partials=partials, **parameter_grads)
        return

    if grads.residual is not None:  # The second sweep starts from that, which is through the activation.
        source = _Source(grads.residual, passed=None, epilogue=Epilogue())
    second = plan_sweep(source).merging(layout, schedule.gpu, for_channels=for_channels)
    if second.partials:
        add_sweep(second, source, earlier_partials=partials, grad_input=grads.input, **parameter_grads)
    else:
        group_sums = schedule.empty(stats.shape, stats.dtype)
        merge = plan.plan_sums(tiling, layout, for_channels=for_channels, for_groups=True)
        add_launch(
            schedule, merge, partials=partials, weight=affine.weight, group_sums=group_sums, **parameter_grads
        )
        add_sweep(second, source, group_sums=group_sums, grad_input=grads.input)


def _sweep_arguments(
    sweep: plan.GroupSweep, x: Buffer, affine: Affine[Buffer], epilogue: Epilogue[Buffer]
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
    )
