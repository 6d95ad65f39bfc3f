"""Batch norm's launches.

training forward    moments, (merge), normalize
eval forward        normalize
training backward   gradient (sums), (sum), gradient (input)
eval backward       gradient, sum

The last kernel of a training pass merges a few partial sums itself. The launch in brackets runs only where
there are more, and leaves few. A small layer takes one kernel in each direction.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..._gpu import Gpu
from ..._norm_arguments import Affine, Epilogue, Gradients, Running, Saved
from ..._plan_tools import cdiv, round_up
from ..._schedule import Buffer, Schedule
from ..planning import Launch, TileSpec, needs_int64
from ..positional import opaque
from . import plan
from .backward import fused_backward_kernel, gradient_kernel, sum_kernel
from .cuts import Problem
from .forward import fused_forward_kernel, normalize_kernel
from .plan import Walk, plan_single_launch, plan_walk
from .statistics import join_kernel, merge_kernel, moments_kernel

# The tile that merges partial sums: a 32-byte sector of channels, and eight slots for each thread.
_MERGE_CHANNELS, _MERGE_SLOTS, _MERGE_WARPS = 8, 128, 4


def _merging(kernel: object, channels: int, slots: int, most_parts: int = 1) -> tuple[Launch, int]:
    """Plan to merge each channel's slots into at most `most_parts`. Also return how many are left."""
    part_slots = round_up(cdiv(slots, most_parts), _MERGE_SLOTS)
    parts = cdiv(slots, part_slots)
    tile = TileSpec(_MERGE_CHANNELS, _MERGE_SLOTS, 1, 1, 1, needs_int64(3 * channels * slots))
    sizes = opaque(channels, slots, parts, part_slots)
    return Launch(kernel, parts * cdiv(channels, tile.channels), _MERGE_WARPS, (sizes, tile)), parts


def _walking(kernel: object, walk: Walk, slots: int | None = 0) -> Launch:
    """`slots` are those of the partials that it reads or writes. The single-launch kernels take None."""
    leading = () if slots is None else (opaque(slots),)
    return Launch(kernel, walk.programs, walk.warps, (*leading, *walk.arguments), walk.registers)


def _launch(schedule: Schedule, plan: Launch, **named: Any) -> None:
    """The tensors that are not named are absent."""
    schedule.launch(plan, *plan.leading_arguments(**named))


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
    gpu, problem = schedule.gpu, Problem.of(x, epilogue.residual)
    # A cumulative average reads the counter, so another launch has to raise it.
    cumulative = running.momentum is None
    single = None
    if training and not cumulative and all_gather is None:
        single = plan_single_launch(problem, tensors=2 + bool(epilogue.residual), gpu=gpu)
    walk = single or plan_walk(problem, plan.NORMALIZE, gpu)
    mask = None
    if want_mask and walk.view.owns_mask_bytes:
        mask = schedule.empty((cdiv(x.numel, 8),), torch.uint8)
    output: dict[str, Any] = dict(x=x, y=y, mask=mask, stats=stats, eps=eps)
    output |= dict(weight=affine.weight, bias=affine.bias)
    output |= dict(residual=epilogue.residual, ACTIVATION=epilogue.activation, slope=epilogue.slope)
    averages: dict[str, Any] = dict(running_mean=running.mean, running_var=running.var)

    if not training:
        _launch(schedule, _walking(normalize_kernel, walk), **output, **averages, momentum=0.0)
        return mask
    if single:
        rate = dict(counter=running.counter, momentum=running.momentum)
        _launch(schedule, _walking(fused_forward_kernel, walk, slots=None), **output, **averages, **rate)
        return mask

    assert stats is not None
    averages |= dict(counter=running.counter, momentum=0.0) if cumulative else dict(momentum=running.momentum)
    most_slots = 1 if all_gather else walk.view.merged_slots
    partials, slots = _moments(schedule, x, stats, running.counter, most_slots, gpu)
    if all_gather is None:
        _launch(schedule, _walking(normalize_kernel, walk, slots), **output, **averages, partials=partials)
    else:
        gathered = all_gather(partials)
        join, _ = _merging(join_kernel, x.shape[1], gathered.shape[0])
        _launch(schedule, join, gathered=gathered, stats=stats, eps=eps, **averages)
        _launch(schedule, _walking(normalize_kernel, walk), **output, momentum=0.0)
    return mask


def _moments(
    schedule: Schedule, x: Buffer, stats: Buffer, counter: Buffer | None, most_slots: int, gpu: Gpu
) -> tuple[Buffer, int]:
    """Raise the counter. Return at most `most_slots` partial moments of each channel, and their number."""
    channels, walk = x.shape[1], plan_walk(Problem.of(x), plan.MOMENTS, gpu)
    write = functools.partial(
        _launch, schedule, _walking(moments_kernel, walk, walk.slots), x=x, counter=counter
    )
    return _few_partials(schedule, write, merge_kernel, (3, walk.slots, channels), stats.dtype, most_slots)


def _few_partials(
    schedule: Schedule,
    write: Callable[..., None],
    merging_kernel: object,
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    most_slots: int,
) -> tuple[Buffer, int]:
    """Call `write`, whose launch fills `partials[fields, slots, C]`, and merge them if they are many.

    Return the partials that are left, and their slots.
    """
    fields, slots, channels = shape
    if slots <= most_slots:
        partials = schedule.empty((fields, slots * channels), dtype)
        write(partials=partials)
        return partials, slots
    merge, parts = _merging(merging_kernel, channels, slots, most_slots)
    partials, merged = schedule.scratch(dtype, (fields, slots * channels), (fields, parts * channels))
    write(partials=partials)
    _launch(schedule, merge, partials=partials, merged=merged)
    return merged, parts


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
    dense = saved.x or grads.input or grads.residual
    assert dense is not None
    two_passes = training and grads.input is not None
    wants_means = two_passes or all_reduce is not None
    wants_sums = wants_means or grads.weight is not None or grads.bias is not None
    gpu, problem = schedule.gpu, Problem.of(dense, grad_output, epilogue.residual)
    # A third input takes registers, and so does writing grad_input while summing, as evaluation mode does.
    problem = problem._replace(crowded=dense.itemsize > 2 and (epilogue.residual is not None or not training))

    layer = dict(x=saved.x, stats=saved.stats, weight=affine.weight, slope=epilogue.slope)
    inputs: dict[str, Any] = dict(layer, grad_output=grad_output, gate=saved.gate, bias=affine.bias)
    inputs |= dict(residual=epilogue.residual, ACTIVATION=epilogue.activation)
    image_grads = dict(grad_input=grads.input, grad_residual=grads.residual)
    parameter_grads = dict(grad_weight=grads.weight, grad_bias=grads.bias)
    if not wants_sums:
        _launch(
            schedule,
            _walking(gradient_kernel, plan_walk(problem, plan.GRADIENT, gpu)),
            **inputs,
            **image_grads,
        )
        return
    images = grad_output, saved.x, saved.gate, epilogue.residual, grads.input, grads.residual
    tensors = sum(each is not None and each.shape == dense.shape for each in images)
    if all_reduce is None and (single := plan_single_launch(problem, tensors, gpu)):
        launch = _walking(fused_backward_kernel, single, slots=None)
        _launch(schedule, launch, **inputs, **image_grads, **parameter_grads, TWO_PASSES=two_passes)
        return

    summing = plan_walk(problem, plan.GRADIENT_SUMS, gpu)
    early_grads = dict(grad_input=None if two_passes else grads.input, grad_residual=grads.residual)
    first = _walking(gradient_kernel, summing, summing.slots)
    write = functools.partial(_launch, schedule, first, **inputs, **early_grads)
    if grads.residual is not None:  # It is dz, so the second pass reads and recomputes nothing else.
        inputs, problem = dict(layer, grad_output=grads.residual), Problem.of(dense, None, None)
    applying = plan_walk(problem, plan.GRADIENT, gpu)
    channels, slots, dtype = dense.shape[1], summing.slots, saved.stats.dtype

    if two_passes and all_reduce is None:
        shape, most_slots = (2, slots, channels), applying.view.merged_slots
        few, slots = _few_partials(schedule, write, sum_kernel, shape, dtype, most_slots)
        last = _walking(gradient_kernel, applying, slots)
        _launch(schedule, last, **inputs, earlier_partials=few, grad_input=grads.input, **parameter_grads)
        return

    # With no second pass, or with other processes to ask first, a launch of its own finishes the sums.
    partials, both_means = schedule.scratch(dtype, (2, slots * channels), (2, channels))
    means = both_means if wants_means else None
    write(partials=partials)
    finish, _ = _merging(sum_kernel, channels, slots)
    _launch(schedule, finish, partials=partials, stats=saved.stats, means=means, **parameter_grads)
    if all_reduce is not None:
        all_reduce(both_means)
    if two_passes:
        _launch(schedule, _walking(gradient_kernel, applying), **inputs, means=means, grad_input=grads.input)
