"""Adds batch norm's launches to a schedule. `Kernels` in `_backends/protocol.py` describes the arguments.

A kernel skips the work for a tensor that is absent. So each launch is given only the tensors that it should
read or write, and that is how, for example, exactly one launch comes to update the running statistics.
"""

import dataclasses
from collections.abc import Callable

import torch

from ..._norm_arguments import Affine, Epilogue, Gradients, Running, Saved
from ..._plan_tools import cdiv, round_up
from ..._schedule import Buffer, Schedule
from ..common.norm_plan import derivative_sources, have_image_dtype
from . import plan as plans
from .structs import BackwardImages, BackwardLayer, ForwardImages, ForwardLayer, StatisticsExchange

_WORD_BYTES = 4  # The mask is padded to whole words, because atomics change its bytes through those.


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
    has_image_dtype = have_image_dtype(x, running.mean, affine.weight, affine.bias, epilogue.slopes)
    cumulative = training and running.momentum is None and running.mean is not None
    plan = plans.forward(
        x,
        epilogue,
        output_dtype=y.dtype,
        training=training,
        has_image_dtype=has_image_dtype,
        cumulative=cumulative,
        distributed=all_gather is not None,
        gpu=schedule.gpu,
    )
    mask = None
    if want_mask and plan.can_write_mask:
        mask = schedule.empty((round_up(cdiv(x.numel, 8), _WORD_BYTES),), torch.uint8)

    images = ForwardImages(x=x, residual=epilogue.residual, image_scale=epilogue.image_scale, y=y, mask=mask)
    layer = ForwardLayer(
        stats=stats,
        weight=affine.weight,
        bias=affine.bias,
        slopes=epilogue.slopes,
        eps=eps,
        slope=epilogue.slope,
    )
    layer_with_running = layer._replace(
        running_mean=running.mean,
        running_var=running.var,
        counter=running.counter,
        momentum=0.0 if running.momentum is None else running.momentum,
    )
    if plan.last is None:  # NO_REDUCTION or SINGLE_LAUNCH
        schedule.launch(plan.first, *images, *layer_with_running)
        return mask

    # REDUCE, which also increments the counter.
    assert stats is not None
    partials = schedule.empty(plan.partials_shape, stats.dtype)
    schedule.launch(plan.first, *ForwardImages(x), *ForwardLayer(partials=partials, counter=running.counter))
    merging_layer = layer_with_running._replace(partials=partials)
    if plan.merge is None:  # MERGE_AND_APPLY
        schedule.launch(plan.last, *images, *merging_layer)
        return mask

    merge, gathered = plan.merge, None
    if all_gather is not None:  # Merge this process's partials first, and then the results of all processes.
        local = schedule.empty_like(stats)
        schedule.launch(merge, *StatisticsExchange(local=local), *ForwardLayer(partials=partials))
        gathered = all_gather(local)
        merge = plans.merge_processes(
            x, processes=gathered.shape[0], has_image_dtype=has_image_dtype, cumulative=cumulative
        )
    schedule.launch(merge, *StatisticsExchange(gathered=gathered), *merging_layer)
    schedule.launch(plan.last, *images, *layer)  # APPLY
    return mask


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
    if epilogue.activation_first or saved.passed is not None:  # Then no derivative depends on the residual.
        epilogue = dataclasses.replace(epilogue, residual=None)
    mask, extra, passed_is_output = derivative_sources(saved, epilogue)
    like_x = saved.x or grads.input
    if like_x is None:  # Only grad_residual is wanted. It needs no parameter, and may not have their dtype.
        like_x, affine = grads.residual, Affine()
    assert like_x is not None
    grad_input_needs_sums = training and grads.input is not None
    plan = plans.backward(
        like_x,
        grad_output,
        extra,
        epilogue,
        training=training,
        extra_is_output=passed_is_output,
        has_image_dtype=have_image_dtype(like_x, affine.weight, affine.bias, epilogue.slopes, grads.bias),
        needs_sums=bool(grad_input_needs_sums or grads.weight or grads.bias or grads.slopes or all_reduce),
        grad_input_needs_sums=grad_input_needs_sums,
        stores_dv=grads.residual is not None,
        distributed=all_reduce is not None,
        gpu=schedule.gpu,
    )
    images = BackwardImages(
        grad_output=grad_output,
        x=saved.x,
        extra=extra,
        image_scale=epilogue.image_scale,
        mask=mask,
        grad_input=grads.input,
        grad_residual=grads.residual,
    )
    layer = BackwardLayer(
        stats=saved.stats,
        weight=affine.weight,
        bias=affine.bias,
        slopes=epilogue.slopes,
        slope=epilogue.slope,
    )
    layer_with_grads = layer._replace(
        grad_weight=grads.weight, grad_bias=grads.bias, grad_slopes=grads.slopes
    )
    if not plan.partials_shape:  # NO_REDUCTION or SINGLE_LAUNCH
        schedule.launch(plan.first, *images, *layer_with_grads)
        return

    # REDUCE. Outside training grad_input needs no sums, so this launch writes it.
    channels = like_x.shape[1]
    partials, means = schedule.scratch(saved.stats.dtype, plan.partials_shape, (2, channels))
    reduce_images = images._replace(grad_input=None) if training else images
    schedule.launch(plan.first, *reduce_images, *layer._replace(partials=partials))

    if plan.merge is None:  # The last launch is MERGE_AND_APPLY.
        last_layer = layer_with_grads._replace(partials=partials)
    else:  # The last launch, if there is one, is APPLY.
        last_layer = layer._replace(means=means if training else None)
        merging_layer = BackwardLayer(
            partials=partials,
            means=last_layer.means,
            stats=saved.stats,
            grad_weight=grads.weight,
            grad_bias=grads.bias,
            grad_slopes=grads.slopes,
        )
        schedule.launch(plan.merge, *merging_layer)
        if all_reduce is not None:
            all_reduce(means)
    if plan.last is not None:
        if grads.residual is not None:  # That gradient is dv, so dv does not have to be computed again.
            images = BackwardImages(
                grad_output=grads.residual,
                x=saved.x,
                image_scale=epilogue.image_scale,
                grad_input=grads.input,
            )
        schedule.launch(plan.last, *images, *last_layer)
