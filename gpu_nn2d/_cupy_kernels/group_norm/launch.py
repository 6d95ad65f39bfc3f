"""Adds group norm's launches to a schedule. `Kernels` in `_backends/protocol.py` describes the arguments.

A kernel skips the work for a tensor that is absent. So each launch is given only the tensors that it should
read or write.
"""

import torch

from ..._norm_arguments import Affine, Epilogue, Gradients, Running, Saved
from ..._schedule import Buffer, Schedule, accumulator
from ..common.norm_plan import Stage, derivative_sources, have_image_dtype
from ..planning import Launch
from . import plan as plans
from .structs import BackwardImages, BackwardLayer, ForwardImages, ForwardLayer

_MOMENTS, _SUMS = 4, 2  # the accumulators in each of the totals of common/totals.cuh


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
    images = ForwardImages(x=x, residual=epilogue.residual, y=y)
    has_image_dtype = have_image_dtype(x, running.mean, affine.weight, affine.bias, epilogue.slopes)
    plan = plans.forward(images, groups, training=training, has_image_dtype=has_image_dtype, gpu=schedule.gpu)
    stage = plan.stages.last_stage
    if want_mask and plan.stages.last.can_write_mask:
        images = images._replace(mask=schedule.empty((x.numel // 8,), torch.uint8))

    all_groups, updates_running = plan.layer.all_groups, training and running.mean is not None
    partials, own_stats, variances = _scratch(
        schedule,
        accumulator(x.dtype),
        plan.stages.partial_count * all_groups * _MOMENTS,
        2 * all_groups if stats is None and (stage is Stage.APPLY or updates_running) else 0,
        all_groups if updates_running else 0,
    )
    stats = stats or own_stats
    layer = ForwardLayer(
        stats=stats,
        weight=affine.weight,
        bias=affine.bias,
        slopes=epilogue.slopes,
        eps=eps,
        slope=epilogue.slope,
    )

    if stage.follows_reduce:
        launches = plan.sweep(Stage.REDUCE, Epilogue())
        _launch_all(schedule, launches, *ForwardImages(x), *ForwardLayer(partials=partials))
    if stage is Stage.APPLY:
        merging_layer = ForwardLayer(partials=partials, stats=stats, variances=variances, eps=eps)
        schedule.launch(plan.merge(columns=all_groups, rows=plan.stages.partial_count), *merging_layer)
    elif training:
        layer = layer._replace(partials=partials, variances=variances)
    else:
        layer = layer._replace(running_mean=running.mean, running_var=running.var)
    _launch_all(schedule, plan.sweep(stage, epilogue, has_mask=images.mask is not None), *images, *layer)

    if updates_running:
        running_layer = ForwardLayer(
            stats=stats,
            variances=variances,
            running_mean=running.mean,
            running_var=running.var,
            momentum=running.momentum,
        )
        schedule.launch(plan.merge(columns=groups, rows=x.shape[0]), *running_layer)
    return images.mask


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
    x = saved.x
    assert x is not None
    mask, extra, extra_is_output = derivative_sources(saved, epilogue)
    images = BackwardImages(grad_output, x, extra, mask, grad_input=grads.input, grad_residual=grads.residual)
    parameter_grads = grads.weight, grads.bias, grads.slopes
    plan = plans.backward(
        images,
        groups=saved.stats.shape[2],
        sums=plans.WantedSums(
            groups=training and grads.input is not None,
            channels=any(parameter_grads),
            slopes=bool(grads.slopes),
        ),
        training=training,
        extra_is_output=extra_is_output,
        has_image_dtype=have_image_dtype(x, affine.weight, affine.bias, epilogue.slopes, *parameter_grads),
        gpu=schedule.gpu,
    )
    stage, all_groups = plan.stages.last_stage, plan.layer.all_groups
    channel_partial_size = plan.channel_partial_count * x.shape[1]
    group_partials, group_sums, channel_partials, slope_partials = _scratch(
        schedule,
        saved.stats.dtype,
        plan.stages.partial_count * all_groups * _SUMS,
        all_groups * _SUMS if stage is Stage.APPLY else 0,
        channel_partial_size * _SUMS,
        channel_partial_size if grads.slopes else 0,
    )
    partials = BackwardLayer(
        group_partials=group_partials, channel_partials=channel_partials, slope_partials=slope_partials
    )
    with_grads = partials._replace(grad_weight=grads.weight, grad_bias=grads.bias, grad_slopes=grads.slopes)
    # The parameters' gradients are written by the launch that merges the channels' partials, if any does.
    reducing, merging = (partials, with_grads) if channel_partials else (with_grads, partials)

    def sweep(stage: Stage, images: BackwardImages, epilogue: Epilogue[Buffer], sums: BackwardLayer) -> None:
        layer = sums._replace(
            stats=saved.stats,
            weight=affine.weight,
            bias=affine.bias,
            slopes=epilogue.slopes,
            slope=epilogue.slope,
        )
        _launch_all(schedule, plan.sweep(stage, epilogue, has_mask=images.mask is not None), *images, *layer)

    if not stage.follows_reduce:
        sweep(stage, images, epilogue, reducing)
        if channel_partials:
            schedule.launch(plan.merge(), *merging)
        return

    first_images, last_images = plans.images_of_two_sweeps(images)
    sweep(Stage.REDUCE, first_images, epilogue, reducing)
    if grads.residual:  # That gradient has been through the epilogue already.
        epilogue = Epilogue()
    if stage is Stage.MERGE_AND_APPLY:
        sweep(stage, last_images, epilogue, merging)
    else:
        schedule.launch(plan.merge(), *merging._replace(group_sums=group_sums))
        sweep(stage, last_images, epilogue, BackwardLayer(group_sums=group_sums))


def _launch_all(schedule: Schedule, launches: list[Launch], *arguments: object) -> None:
    for launch in launches:
        schedule.launch(launch, *arguments)


def _scratch(schedule: Schedule, dtype: torch.dtype, *sizes: int) -> list[Buffer | None]:
    """Return a buffer for each size that is not 0, with one allocation at most."""
    buffers = iter(schedule.scratch(dtype, *((size,) for size in sizes if size)) if any(sizes) else ())
    return [next(buffers) if size else None for size in sizes]
