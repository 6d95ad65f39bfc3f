"""Batch norm's launches.

training forward    moments, merge, normalize    or, for a small layer, one fused kernel
eval forward        normalize
training backward   gradient (sums), sum, gradient (input)    or one fused kernel
eval backward       gradient, sum    or one fused kernel
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..._norm_arguments import Affine, Epilogue, Gradients, Running, Saved
from ..._plan_tools import cdiv
from ..._schedule import Buffer, Schedule
from .. import device
from ..device import Device, Launch
from ..planning import Shape, Tile, is_wide, opaque, registers
from .backward import fused_backward_kernel, gradient_kernel, sum_kernel
from .forward import fused_forward_kernel, normalize_kernel
from .plan import ROWS, Walk, plan_walk
from .statistics import JOIN, PUBLISH, SEND, merge_kernel, moments_kernel

# The tile that merges partial sums. A channel has a few of them, or (at small C) thousands.
_FEW_SLOTS = 128


class _ForwardPlan(NamedTuple):
    slots: int  # 0: `output` is the only launch
    mask_bytes: int  # 0: no mask can be written
    output: Launch
    moments: Launch | None = None
    merge: Launch | None = None


class _BackwardPlan(NamedTuple):
    slots: int  # 0: `gradient` is the fused kernel
    gradient: Launch
    sum: Launch | None = None


def _merging(kernel: object, channels: int, slots: int, sizes: Shape, *flags: int) -> Launch:
    rows, columns = (8, _FEW_SLOTS // 2) if slots <= _FEW_SLOTS else (1, 1024)
    tile = Tile(rows, columns, 1, 1, 1, is_wide(3 * channels * slots))
    return Launch(kernel, cdiv(channels, rows), 4, (opaque(channels, slots, *sizes), tile, *flags))


def _plan_merge(channels: int, slots: int, mode: int, strides: Shape | None = None) -> Launch:
    """`strides` are those of the field, the channel and the slot. By default, slots are innermost."""
    return _merging(merge_kernel, channels, slots, strides or (channels * slots, slots, 1), mode)


def _walking(kernel: object, walk: Walk, *leading: object) -> Launch:
    return Launch(kernel, walk.programs, walk.warps, (*leading, *walk.arguments))


def _plan_forward(
    x: Buffer, residual: Buffer | None, *, training: bool, may_fuse: bool, gpu: Device
) -> _ForwardPlan:
    walk = plan_walk(
        x.shape, x.strides, (residual and residual.strides,), x.itemsize, training, may_fuse, gpu
    )
    mask_bytes = cdiv(x.numel, 8) if walk.view.owns_mask_bytes else 0
    if not (training and walk.slots):
        return _ForwardPlan(
            0, mask_bytes, _walking(fused_forward_kernel if training else normalize_kernel, walk)
        )
    moments = Launch(
        moments_kernel, walk.programs, walk.warps, (opaque(walk.slots), walk.arguments[0], walk.view)
    )
    merge = _plan_merge(x.shape[1], walk.slots, PUBLISH.value)
    return _ForwardPlan(walk.slots, mask_bytes, _walking(normalize_kernel, walk), moments, merge)


def _plan_backward(
    dense: Buffer, grad_output: Buffer, residual: Buffer | None, *, may_fuse: bool, gpu: Device
) -> _BackwardPlan:
    other_strides = grad_output.strides, residual and residual.strides
    walk = plan_walk(dense.shape, dense.strides, other_strides, dense.itemsize, True, may_fuse, gpu)
    if not walk.slots:
        return _BackwardPlan(0, _walking(fused_backward_kernel, walk))
    # With SiLU or GELU, ptxas would take a few registers more than let two programs share a processor.
    view = walk.view
    aligned_rows = view.kind == ROWS and view.owns_mask_bytes and not view.ragged
    plain = aligned_rows and grad_output.strides == dense.strides and residual is None
    gradient = _walking(gradient_kernel, walk, opaque(walk.slots))
    gradient = gradient._replace(registers=registers(dense.itemsize, view.wide, plain))
    return _BackwardPlan(walk.slots, gradient, _merging(sum_kernel, dense.shape[1], walk.slots, ()))


def _launch(schedule: Schedule, plan: Launch, **named: Any) -> None:
    """The tensors that are not named are absent."""
    schedule.launch(plan, *plan.by_name(**named))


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
    # A cumulative average reads the counter, so another launch has to raise it.
    cumulative = running.momentum is None
    may_fuse = training and not cumulative and all_gather is None
    gpu = device.describe(schedule.device)
    plan = _plan_forward(x, epilogue.residual, training=training, may_fuse=may_fuse, gpu=gpu)
    mask = schedule.empty((plan.mask_bytes,), torch.uint8) if want_mask and plan.mask_bytes else None
    output: dict[str, Any] = dict(x=x, y=y, mask=mask, stats=stats, eps=eps)
    output |= dict(weight=affine.weight, bias=affine.bias)
    output |= dict(residual=epilogue.residual, ACTIVATION=epilogue.activation, slope=epilogue.slope)
    averages = dict(running_mean=running.mean, running_var=running.var)

    if not training:
        _launch(schedule, plan.output, **output, **averages)
        return mask
    if plan.moments is None or plan.merge is None:
        _launch(
            schedule, plan.output, **output, **averages, counter=running.counter, momentum=running.momentum
        )
        return mask

    assert stats is not None
    channels, merge = x.shape[1], plan.merge
    partials = schedule.empty((3 * channels * plan.slots,), stats.dtype)
    _launch(schedule, plan.moments, x=x, partials=partials, counter=running.counter)
    if all_gather is not None:
        local, send = schedule.empty_like(stats), _plan_merge(channels, plan.slots, SEND.value)
        _launch(schedule, send, partials=partials, stats=local, momentum=0.0, eps=0.0)
        partials = all_gather(local)
        merge = _plan_merge(channels, partials.shape[0], JOIN.value, strides=(channels, 1, 3 * channels))
    rate = dict(counter=running.counter, momentum=0.0) if cumulative else dict(momentum=running.momentum)
    _launch(schedule, merge, partials=partials, stats=stats, eps=eps, **averages, **rate)
    _launch(schedule, plan.output, **output)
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
    dense = saved.x or grads.input or grads.residual
    assert dense is not None
    two_passes = training and grads.input is not None
    wants_means = two_passes or all_reduce is not None
    wants_sums = wants_means or grads.weight is not None or grads.bias is not None
    gpu = device.describe(schedule.device)
    may_fuse = wants_sums and all_reduce is None
    plan = _plan_backward(dense, grad_output, epilogue.residual, may_fuse=may_fuse, gpu=gpu)

    layer = dict(x=saved.x, stats=saved.stats, weight=affine.weight, slope=epilogue.slope)
    inputs: dict[str, Any] = dict(layer, grad_output=grad_output, gate=saved.gate, bias=affine.bias)
    inputs |= dict(residual=epilogue.residual, ACTIVATION=epilogue.activation)
    image_grads = dict(grad_input=grads.input, grad_residual=grads.residual)
    parameter_grads = dict(grad_weight=grads.weight, grad_bias=grads.bias)
    if plan.sum is None:
        _launch(schedule, plan.gradient, **inputs, **image_grads, **parameter_grads, TWO_PASSES=two_passes)
        return
    if not wants_sums:
        _launch(schedule, plan.gradient, **inputs, **image_grads)
        return

    channels = dense.shape[1]
    partials, both_means = schedule.scratch(saved.stats.dtype, (2 * channels * plan.slots,), (2, channels))
    means = both_means if wants_means else None
    early = None if two_passes else grads.input
    _launch(
        schedule, plan.gradient, **inputs, grad_input=early, grad_residual=grads.residual, partials=partials
    )
    _launch(schedule, plan.sum, partials=partials, stats=saved.stats, means=means, **parameter_grads)
    if all_reduce is not None:
        all_reduce(both_means)
    if two_passes:
        if grads.residual is not None:  # It is dz, so nothing else needs to be read or recomputed.
            inputs = dict(layer, grad_output=grads.residual)
            plan = _plan_backward(dense, dense, None, may_fuse=False, gpu=gpu)
        _launch(schedule, plan.gradient, **inputs, means=means, grad_input=grads.input)
