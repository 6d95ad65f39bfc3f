"""Adds batch norm's launches to a schedule. `plan.py` has the table of them, which the branches here follow.

The `Kernels` protocol documents both passes' arguments. A kernel does whichever of its jobs it is given
the tensors for: those that a launch does not name are None, and their code is compiled away.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ..._norm_arguments import Affine, Epilogue, Gradients, Running, Saved
from ..._plan_tools import cdiv
from ..._schedule import Buffer, Schedule
from .. import unspecialized
from ..planning import add_launch
from .kernels import finish_moments_kernel, merge_moments_kernel
from .plan import FINISH_WARPS, Reduction, plan_backward, plan_forward, plan_merge, plan_moments
from .views import Layouts

# The values in a partial. Forward has a count, a mean and a sum of squares, and backward has two sums.
# The gradient of PReLU's slopes adds a third, which takes no part in the means.
_FORWARD_FIELDS, _BACKWARD_FIELDS = 3, 2


def batch_norm_forward(
    schedule: Schedule,
    x: Buffer,
    y: Buffer,
    affine: Affine[Buffer],
    running: Running[Buffer],
    epilogue: Epilogue[Buffer],
    *,
    stats: Buffer | None,
    training: bool,
    eps: float,
    want_mask: bool = False,
    all_gather: Callable[[Buffer], Buffer] | None = None,
) -> Buffer | None:
    plan = plan_forward(
        Layouts.of(x, epilogue, y=y),
        schedule.gpu,
        tensor_count=2 if epilogue.residual is None else 3,
        training=training,
        cumulative_average=running.momentum is None,
        across_processes=all_gather is not None,
    )
    relu_mask = None
    if want_mask and plan.can_write_mask:
        relu_mask = schedule.empty((cdiv(x.numel, 8),), torch.uint8)

    launch = functools.partial(add_launch, schedule)
    write_output = functools.partial(
        launch,
        x=x,
        y=y,
        relu_mask=relu_mask,
        stats=stats,
        weight=affine.weight,
        bias=affine.bias,
        eps=eps,
        **_epilogue_arguments(epilogue),
    )

    if not training:
        write_output(plan.normalize, running_mean=running.mean, running_var=running.var, momentum=0.0)
        return relu_mask

    if plan.single_launch:
        write_output(
            plan.single_launch,
            running_mean=running.mean,
            running_var=running.var,
            counter=running.counter,
            momentum=running.momentum,
        )
        return relu_mask

    assert stats is not None
    if plan.moments is None:  # training across processes
        add_statistics(schedule, x, running, stats=stats, eps=eps, all_gather=all_gather)
        write_output(plan.normalize, momentum=0.0)
    else:  # training
        partials = _add_moments(schedule, plan.moments, x, running, stats)
        write_output(plan.normalize, partials=partials, **_running_averages(running))
    return relu_mask


def add_statistics(
    schedule: Schedule,
    x: Buffer,
    running: Running[Buffer],
    *,
    stats: Buffer,
    eps: float,
    all_gather: Callable[[Buffer], Buffer] | None = None,
) -> None:
    """Write the `stats` of a training batch and update `running`, for kernels that then read `stats`.

    That takes two launches: the first sweep, and one that merges its partials. Across processes, each one
    sends a single partial, which may take a third. The arguments are those of `batch_norm_forward`.
    """
    moments = plan_moments(Layouts.of(x), schedule.gpu, max_partials=None)
    partials = _add_moments(schedule, moments, x, running, stats)
    finish_statistics(schedule, partials, running, stats=stats, eps=eps, all_gather=all_gather)


def finish_statistics(
    schedule: Schedule,
    partials: Buffer,
    running: Running[Buffer],
    *,
    stats: Buffer,
    eps: float,
    all_gather: Callable[[Buffer], Buffer] | None,
) -> None:
    """Turn `partials[3, partial_count * C]` into `stats` and the running averages."""
    channels = stats.shape[1]
    partial_count = partials.shape[1] // channels
    if all_gather is not None:
        if partial_count > 1:  # Each process sends a single partial.
            merged = schedule.empty((_FORWARD_FIELDS, channels), stats.dtype)
            merge = plan_merge(merge_moments_kernel, channels, partial_count)
            add_launch(schedule, merge.launch, partials=partials, merged=merged)
            partials = merged
        partials = all_gather(partials)
        finish = plan_merge(finish_moments_kernel, channels, partials.shape[0])
    else:
        finish = plan_merge(finish_moments_kernel, channels, partial_count, warps=FINISH_WARPS)
    add_launch(
        schedule,
        finish.launch,
        partials=partials,
        stats=stats,
        eps=eps,
        GATHERED=all_gather is not None,
        **_running_averages(running),
    )


def _add_moments(
    schedule: Schedule, plan: Reduction, x: Buffer, running: Running[Buffer], stats: Buffer
) -> Buffer:
    """Add forward's first sweep, which also increments the batch counter. Return the partials."""
    first_sweep = functools.partial(add_launch, schedule, x=x, counter=running.counter)
    return _reduce(schedule, plan, first_sweep, fields=_FORWARD_FIELDS, stats=stats)


def _running_averages(running: Running[Buffer]) -> dict[str, Any]:
    """The arguments of a launch after `_add_moments`. A cumulative average reads the incremented counter."""
    cumulative_average = running.momentum is None
    return dict(
        running_mean=running.mean,
        running_var=running.var,
        counter=running.counter if cumulative_average else None,
        momentum=0.0 if cumulative_average else running.momentum,
    )


def batch_norm_backward(
    schedule: Schedule,
    grad_output: Buffer,
    grads: Gradients[Buffer],
    saved: Saved[Buffer],
    affine: Affine[Buffer],
    epilogue: Epilogue[Buffer],
    *,
    training: bool,
    all_reduce: Callable[[Buffer], None] | None = None,
) -> None:
    like_x = saved.x or grads.input or grads.residual  # A frozen layer may not have kept x.
    assert like_x is not None
    if epilogue.activation_first:  # The activation's input does not depend on the residual then.
        epilogue = replace(epilogue, residual=None)
    two_sweeps = training and grads.input is not None
    needs_means = two_sweeps or all_reduce is not None
    sums_slopes = grads.slopes is not None
    tensors = grad_output, saved.x, saved.passed, epilogue.residual, grads.input, grads.residual
    plan = plan_backward(
        Layouts.of(like_x, epilogue, grad_output=grad_output),
        schedule.gpu,
        tensor_count=sum(tensor is not None and tensor.shape == like_x.shape for tensor in tensors),
        training=training,
        needs_sums=needs_means or sums_slopes or grads.weight is not None or grads.bias is not None,
        sums_slopes=sums_slopes,
        two_sweeps=two_sweeps,
        reads_residual=epilogue.residual is not None,
        writes_grad_residual=grads.residual is not None,
        across_processes=all_reduce is not None,
    )
    if epilogue.image_scale is None:  # Both orders have the same backward then, and can share their variants.
        epilogue = replace(epilogue, activation_first=False)

    launch = functools.partial(add_launch, schedule)
    any_sweep = functools.partial(launch, x=saved.x, stats=saved.stats, weight=affine.weight)
    from_grad_output = functools.partial(
        any_sweep,
        grad_output=grad_output,
        passed=saved.passed,
        bias=affine.bias,
        **_epilogue_arguments(epilogue),
    )
    first_sweep = functools.partial(from_grad_output, grad_residual=grads.residual)
    if grads.residual is None:
        second_sweep = from_grad_output
    else:  # The second sweep starts from that, which is through the activation but not yet the scale.
        rest = _epilogue_arguments(Epilogue(image_scale=epilogue.image_scale))
        second_sweep = functools.partial(any_sweep, grad_output=grads.residual, **rest)
    parameter_grads = dict(grad_weight=grads.weight, grad_bias=grads.bias, grad_slopes=grads.slopes)
    fields = _BACKWARD_FIELDS + sums_slopes

    if plan.single_launch:
        first_sweep(plan.single_launch, grad_input=grads.input, TWO_SWEEPS=two_sweeps, **parameter_grads)

    elif plan.sums is None:  # no sums needed
        first_sweep(plan.gradient, grad_input=grads.input)

    elif plan.finish_sums is None:  # training
        partials = _reduce(
            schedule, plan.sums, first_sweep, fields=fields, stats=saved.stats, SUM_SLOPES=sums_slopes
        )
        second_sweep(plan.gradient, earlier_partials=partials, grad_input=grads.input, **parameter_grads)

    else:  # training across processes, training without grad_input, or evaluation
        channels = like_x.shape[1]
        partials_shape = fields, plan.sums.partial_count * channels
        partials, means = schedule.scratch(saved.stats.dtype, partials_shape, (_BACKWARD_FIELDS, channels))
        wanted_means = means if needs_means else None
        first_sweep(
            plan.sums.launch,
            partials=partials,
            grad_input=None if two_sweeps else grads.input,
            SUM_SLOPES=sums_slopes,
        )
        launch(
            plan.finish_sums,
            partials=partials,
            stats=saved.stats,
            means=wanted_means,
            **parameter_grads,
            SUM_SLOPES=sums_slopes,
        )
        if all_reduce is not None:
            all_reduce(means)
        if two_sweeps:
            second_sweep(plan.gradient, means=means, grad_input=grads.input)


def _epilogue_arguments(epilogue: Epilogue[Buffer]) -> dict[str, Any]:
    slopes = epilogue.slopes
    return dict(
        residual=epilogue.residual,
        image_scale=epilogue.image_scale,
        slopes=slopes,
        slope_stride=None if slopes is None else unspecialized.encode(slopes.strides[0]),
        slope=epilogue.slope,
        ACTIVATION=epilogue.activation,
        ACTIVATION_FIRST=epilogue.activation_first,
    )


def _reduce(
    schedule: Schedule,
    plan: Reduction,
    first_sweep: Callable[..., None],
    *,
    fields: int,
    stats: Buffer,
    **options: Any,
) -> Buffer:
    """Allocate partials, have `first_sweep` fill them, and merge them if the plan says so.

    Return the partials that are left. They have the dtype and the channels of `stats`. Both launches get
    the `options`.
    """
    _, channels = stats.shape
    shape = fields, plan.partial_count * channels
    if plan.merge is None:
        partials = schedule.empty(shape, stats.dtype)
        first_sweep(plan.launch, partials=partials, **options)
        return partials
    partials, merged = schedule.scratch(stats.dtype, shape, (fields, plan.merge.merged_count * channels))
    first_sweep(plan.launch, partials=partials, **options)
    add_launch(schedule, plan.merge.launch, partials=partials, merged=merged, **options)
    return merged
