"""Batch norm's launchers. `Kernels` in `_backends/protocol.py` describes their arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..._norm_arguments import Affine, Epilogue, Gradients, Running, Saved
from ..._plan_tools import cdiv, round_up
from ..._schedule import Buffer, Schedule
from . import plan as plans

_WORD_BYTES = 4  # Atomics reach the mask's bytes through whole words.

# The pointers and doubles of the kernels' structs, with the names and in the order that they have there.


class ForwardImages(NamedTuple):
    """The start of `Forward` in batch_norm.cu."""

    x: Buffer
    residual: Buffer | None = None
    y: Buffer | None = None
    mask: Buffer | None = None


class Exchange(NamedTuple):
    """The start of `Statistics` in batch_norm.cu."""

    gathered: Buffer | None = None
    local: Buffer | None = None


class ForwardLayer(NamedTuple):
    """`Layer` in batch_norm.cu, which follows either."""

    partials: Buffer | None = None
    stats: Buffer | None = None
    weight: Buffer | None = None
    bias: Buffer | None = None
    running_mean: Buffer | None = None
    running_var: Buffer | None = None
    counter: Buffer | None = None
    momentum: Any = 0.0
    eps: float = 0.0
    slope: float = 0.0


class BackwardImages(NamedTuple):
    """The start of `Backward` in batch_norm_backward.cu."""

    grad_output: Buffer
    x: Buffer | None = None
    extra: Buffer | None = None  # ReLU's output, or else the residual
    mask: Buffer | None = None
    grad_input: Buffer | None = None
    grad_residual: Buffer | None = None


class BackwardLayer(NamedTuple):
    """`Layer` in batch_norm_backward.cu. It follows the images, and is the start of `Totals`."""

    partials: Buffer | None = None
    means: Buffer | None = None
    stats: Buffer | None = None
    weight: Buffer | None = None
    bias: Buffer | None = None
    grad_weight: Buffer | None = None
    grad_bias: Buffer | None = None
    slope: float = 0.0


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
    as_image = _as_image(x, running.mean, affine.weight, affine.bias)
    cumulative = training and running.momentum is None and running.mean is not None
    plan = plans.forward(
        x,
        epilogue.residual,
        training=training,
        activation=epilogue.activation,
        as_image=as_image,
        cumulative=cumulative,
        shared=all_gather is not None,
        gpu=schedule.gpu,
    )
    mask = None
    if want_mask and plan.wide:
        mask = schedule.empty((round_up(cdiv(x.numel, 8), _WORD_BYTES),), torch.uint8)

    images = ForwardImages(x=x, residual=epilogue.residual, y=y, mask=mask)
    applying = ForwardLayer(
        stats=stats, weight=affine.weight, bias=affine.bias, eps=eps, slope=epilogue.slope
    )
    updating = applying._replace(
        running_mean=running.mean,
        running_var=running.var,
        counter=running.counter,
        momentum=0.0 if running.momentum is None else running.momentum,
    )
    if plan.last is None:
        schedule.launch(plan.first, *images, *updating)
        return mask

    assert stats is not None
    partials = schedule.empty(plan.partials, stats.dtype)
    schedule.launch(plan.first, *ForwardImages(x), *ForwardLayer(partials=partials, counter=running.counter))
    if plan.merge is None:
        schedule.launch(plan.last, *images, *updating._replace(partials=partials))
        return mask
    merge, gathered = plan.merge, None
    if all_gather is not None:
        local = schedule.empty_like(stats)
        schedule.launch(merge, *Exchange(local=local), *ForwardLayer(partials=partials))
        gathered = all_gather(local)
        merge = plans.merge_processes(x, gathered.shape[0], as_image, cumulative)
    schedule.launch(merge, *Exchange(gathered=gathered), *updating._replace(partials=partials))
    schedule.launch(plan.last, *images, *applying)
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
    gated = saved.gate is not None and saved.gate.dtype is not torch.uint8
    mask, extra = (None, saved.gate) if gated else (saved.gate, epilogue.residual)
    like = saved.x or grads.input or grads.residual
    assert like is not None
    two_passes = training and grads.input is not None
    plan = plans.backward(
        like,
        grad_output,
        extra,
        training=training,
        activation=epilogue.activation,
        gated=gated,
        as_image=_as_image(grad_output, affine.weight, affine.bias, grads.bias),
        sums=bool(two_passes or grads.weight or grads.bias or all_reduce),
        two_passes=two_passes,
        stores_dz=grads.residual is not None,
        shared=all_reduce is not None,
        gpu=schedule.gpu,
    )
    images = BackwardImages(grad_output, saved.x, extra, mask, grads.input, grads.residual)
    layer = BackwardLayer(stats=saved.stats, weight=affine.weight, bias=affine.bias, slope=epilogue.slope)
    concluding = layer._replace(grad_weight=grads.weight, grad_bias=grads.bias)
    if not plan.partials:
        schedule.launch(plan.first, *images, *concluding)
        return

    partials, both_means = schedule.scratch(saved.stats.dtype, plan.partials, (2, like.shape[1]))
    summing = images._replace(grad_input=None) if training else images
    schedule.launch(plan.first, *summing, *layer._replace(partials=partials))
    if plan.merge is None:
        layer = concluding._replace(partials=partials)
    else:
        means = both_means if training else None
        totals = BackwardLayer(partials, means, saved.stats, grad_weight=grads.weight, grad_bias=grads.bias)
        schedule.launch(plan.merge, *totals)
        if all_reduce is not None:
            all_reduce(both_means)
        layer = layer._replace(means=means)
    if plan.last is not None:
        if grads.residual is not None:  # It is dz, so nothing else needs to be read or recomputed.
            images = BackwardImages(grad_output=grads.residual, x=saved.x, grad_input=grads.input)
        schedule.launch(plan.last, *images, *layer)


def _as_image(image: Buffer, *vectors: Buffer | None) -> bool:
    """Whether the per-channel tensors have the image's dtype, rather than its accumulator's."""
    for vector in vectors:
        if vector is not None:
            return vector.dtype is image.dtype
    return False
