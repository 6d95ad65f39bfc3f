"""Batch norm's launchers. `Kernels` in `_backends/protocol.py` describes their arguments."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._plan_tools import cdiv
from . import batch_norm_plan as plans
from . import runtime
from .plan import signature

_WORD_BYTES = 4  # Atomics reach the mask's bytes through whole words.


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
    device, described = x.device, signature(x)
    as_image = _as_image(x, running_mean, weight, bias)
    cumulative = training and momentum is None and counter is not None and running_mean is not None
    first, merge, last, partials_shape, wide = plans.forward(
        described,
        None if residual is None else signature(residual),
        training,
        activation,
        as_image,
        cumulative,
        all_gather is not None,
        runtime.describe(device),
    )
    mask = padded_mask = None
    if want_mask and wide:
        size = cdiv(x.numel(), 8)
        padded_mask = x.new_empty(size + -size % _WORD_BYTES, dtype=torch.uint8)
        mask = padded_mask[:size] if size % _WORD_BYTES else padded_mask

    images = x, residual, y, padded_mask
    vectors = stats, weight, bias, running_mean, running_var, counter
    scalars = momentum or 0.0, eps, slope
    if merge is None or last is None:
        runtime.launch(device, first, (*images, None, *vectors), scalars)
        return mask

    assert stats is not None
    partials = stats.new_empty(partials_shape)
    runtime.launch(device, first, (x, None, None, None, partials, *[None] * 5, counter), scalars)
    gathered = None
    if all_gather is not None:
        local = torch.empty_like(stats)
        runtime.launch(device, merge, (None, local, partials, *[None] * 6), scalars)
        gathered = all_gather(local).contiguous()
        merge = plans.merge_processes(described, len(gathered), as_image, cumulative)
    runtime.launch(device, merge, (gathered, None, partials, *vectors), scalars)
    runtime.launch(device, last, (*images, None, stats, weight, bias, None, None, None), scalars)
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
    device = grad_output.device
    gated = gate is not None and gate.dtype is not torch.uint8
    mask, extra = (None, gate) if gated else (gate, residual)
    like = x if x is not None else grad_residual if grad_input is None else grad_input
    assert like is not None
    applies = training and grad_input is not None
    first, merge, last, partials_shape, _ = plans.backward(
        signature(like),
        signature(grad_output),
        None if extra is None else signature(extra),
        training,
        activation,
        gated,
        _as_image(grad_output, weight, bias, grad_bias),
        applies or grad_weight is not None or grad_bias is not None or all_reduce is not None,
        grad_residual is not None,
        all_reduce is not None,
        runtime.describe(device),
    )
    inputs, vectors, scalars = (grad_output, x, extra, mask), (stats, weight, bias), (slope,)
    if merge is None:
        tensors = *inputs, grad_input, grad_residual, None, None, *vectors, grad_weight, grad_bias
        runtime.launch(device, first, tensors, scalars)
        return

    partials = stats.new_empty(partials_shape)
    means = stats.new_empty((2, stats.shape[1])) if training else None
    outputs = None if training else grad_input, grad_residual, partials, None
    runtime.launch(device, first, (*inputs, *outputs, *vectors, None, None), scalars)
    runtime.launch(device, merge, (partials, means, stats, None, None, grad_weight, grad_bias), scalars)
    if all_reduce is not None and means is not None:
        all_reduce(means)
    if applies and last is not None:
        if grad_residual is not None:
            inputs = grad_residual, x, None, None
        runtime.launch(device, last, (*inputs, grad_input, None, None, means, *vectors, None, None), scalars)


def _as_image(image: Tensor, *vectors: Tensor | None) -> bool:
    """Whether the per-channel tensors have the image's dtype, rather than its accumulator's."""
    for vector in vectors:
        if vector is not None:
            return vector.dtype is image.dtype
    return False
