"""Batch norm's launches.

training forward    moments, merge, normalize    or, for a small layer, one fused kernel
eval forward        normalize
training backward   gradient (sums), sum, gradient (input)    or one fused kernel
eval backward       gradient, sum    or one fused kernel
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._plan_tools import cached, cdiv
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


@cached
def _plan_merge(channels: int, slots: int, strides: Shape, mode: int) -> Launch:
    return _merging(merge_kernel, channels, slots, strides, mode)


def _walking(kernel: object, walk: Walk, *leading: object) -> Launch:
    return Launch(kernel, walk.programs, walk.warps, (*leading, *walk.arguments))


@cached
def _plan_forward(
    shape: Shape,
    strides: Shape,
    residual_strides: Shape | None,
    itemsize: int,
    training: bool,
    may_fuse: bool,
    gpu: Device,
) -> _ForwardPlan:
    walk = plan_walk(shape, strides, (residual_strides,), itemsize, training, may_fuse, gpu)
    mask_bytes = cdiv(torch.Size(shape).numel(), 8) if walk.view.owns_mask_bytes else 0
    if not (training and walk.slots):
        return _ForwardPlan(
            0, mask_bytes, _walking(fused_forward_kernel if training else normalize_kernel, walk)
        )
    moments = Launch(
        moments_kernel, walk.programs, walk.warps, (opaque(walk.slots), walk.arguments[0], walk.view)
    )
    merge = _plan_merge(shape[1], walk.slots, (shape[1] * walk.slots, walk.slots, 1), PUBLISH.value)
    return _ForwardPlan(walk.slots, mask_bytes, _walking(normalize_kernel, walk), moments, merge)


@cached
def _plan_backward(
    shape: Shape,
    strides: Shape,
    other_strides: tuple[Shape | None, Shape | None],
    itemsize: int,
    may_fuse: bool,
    gpu: Device,
) -> _BackwardPlan:
    walk = plan_walk(shape, strides, other_strides, itemsize, True, may_fuse, gpu)
    if not walk.slots:
        return _BackwardPlan(0, _walking(fused_backward_kernel, walk))
    # With SiLU or GELU, ptxas would take a few registers more than let two programs share a processor.
    view, (grad_strides, residual_strides) = walk.view, other_strides
    aligned_rows = view.kind == ROWS and view.owns_mask_bytes and not view.ragged
    plain = aligned_rows and grad_strides in (None, strides) and residual_strides is None
    gradient = _walking(gradient_kernel, walk, opaque(walk.slots))
    gradient = gradient._replace(registers=registers(itemsize, view.wide, plain))
    return _BackwardPlan(walk.slots, gradient, _merging(sum_kernel, shape[1], walk.slots, ()))


def batch_norm_forward(
    x: Tensor,
    residual: Tensor | None,
    y: Tensor,
    stats: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    counter: Tensor | None,
    training: bool,
    momentum: float | None,
    eps: float,
    activation: str | None,
    slope: float,
    want_mask: bool,
    all_gather: Callable[[Tensor], Tensor] | None,
) -> Tensor | None:
    index = x.get_device()
    shape = x.shape
    # A cumulative average reads the counter, so another launch has to raise it.
    may_fuse = training and momentum is not None and all_gather is None
    residual_strides = None if residual is None else residual.stride()
    slots, mask_bytes, output, moments, merge = _plan_forward(
        shape, x.stride(), residual_strides, x.itemsize, training, may_fuse, device.describe(index)
    )
    mask = x.new_empty(mask_bytes, dtype=torch.uint8) if want_mask and mask_bytes else None
    tensors = x, residual, y, mask, stats, weight, bias
    running = running_mean, running_var

    if not training:
        device.launch(output, index, *tensors, *running, eps, slope, activation)
    elif not slots:
        device.launch(output, index, *tensors, *running, counter, momentum, eps, slope, activation)
    else:
        assert stats is not None and moments is not None and merge is not None
        channels = shape[1]
        partials = stats.new_empty(3 * channels * slots)
        device.launch(moments, index, x, partials, counter)
        if all_gather is not None:
            local = torch.empty_like(stats)
            merge = _plan_merge(channels, slots, (channels * slots, slots, 1), SEND.value)
            device.launch(merge, index, partials, local, None, None, None, 0.0, 0.0)
            partials = all_gather(local)
            processes, *_ = partials.shape
            slot_stride, field_stride, channel_stride = partials.stride()
            merge = _plan_merge(channels, processes, (field_stride, channel_stride, slot_stride), JOIN.value)
        cumulative = counter if momentum is None else None
        device.launch(merge, index, partials, stats, *running, cumulative, momentum or 0.0, eps)
        device.launch(output, index, *tensors, None, None, eps, slope, activation)
    return mask


def batch_norm_backward(
    grad_output: Tensor,
    x: Tensor | None,
    residual: Tensor | None,
    gate: Tensor | None,
    stats: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    grad_input: Tensor | None,
    grad_residual: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
    training: bool,
    activation: str | None,
    slope: float,
    all_reduce: Callable[[Tensor], None] | None,
) -> None:
    index = stats.get_device()
    dense = x if x is not None else grad_input if grad_input is not None else grad_residual
    assert dense is not None
    two_passes = training and grad_input is not None
    wants_means = two_passes or all_reduce is not None
    wants_sums = wants_means or grad_weight is not None or grad_bias is not None
    layout = dense.shape, dense.stride()
    other_strides = grad_output.stride(), None if residual is None else residual.stride()
    gpu = device.describe(index)
    slots, gradient, total = _plan_backward(
        *layout, other_strides, dense.itemsize, wants_sums and all_reduce is None, gpu
    )
    inputs = grad_output, x, residual, gate, stats, weight, bias
    if total is None:
        outputs = grad_input, grad_residual, grad_weight, grad_bias
        device.launch(gradient, index, *inputs, *outputs, slope, activation, two_passes)
        return

    channels = stats.shape[1]
    partials = stats.new_empty(2 * channels * slots) if wants_sums else None
    early = None if two_passes else grad_input
    device.launch(gradient, index, *inputs, None, early, grad_residual, partials, slope, activation)
    if not wants_sums:
        return
    means = stats.new_empty((2, channels)) if wants_means else None
    device.launch(total, index, partials, stats, means, grad_weight, grad_bias)
    if all_reduce is not None and means is not None:
        all_reduce(means)
    if two_passes:
        if grad_residual is not None:  # It is dz, so nothing else needs to be read or recomputed.
            inputs, activation = (grad_residual, x, None, None, stats, weight, None), None
            gradient = _plan_backward(*layout, (None, None), dense.itemsize, False, gpu).gradient
        device.launch(gradient, index, *inputs, means, grad_input, None, None, slope, activation)
