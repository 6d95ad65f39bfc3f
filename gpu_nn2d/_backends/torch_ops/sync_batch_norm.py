"""The batch norm methods of `Kernels` as torch ops, for synchronised training only.

Stock's SyncBatchNorm refuses CPU tensors, and its collectives differ from the kernels'. With these, a
process on the torch backend can share a group with processes that run kernels.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from . import batch_norm
from .precision import widen

_AXES = (0, 2, 3)


def batch_norm_forward(
    x: Tensor,
    residual: Tensor | None,
    y: Tensor,
    stats: Tensor,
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
    all_gather: Callable[[Tensor], Tensor],
) -> None:
    x = widen(x)
    sample = x[:1, :, :1, :1]  # Around a sample, a constant channel stays exact.
    var, offset = torch.var_mean(x - sample, _AXES, correction=0)
    size = x.numel() // x.shape[1]
    count, mean, m2 = _join(
        all_gather(torch.stack([torch.full_like(var, size), sample.flatten() + offset, var * size]))
    )
    stats.copy_(torch.stack([mean, torch.rsqrt(m2 / count + eps), count]))

    rate: Tensor | float = momentum or 0.0
    if counter is not None:
        counter.add_(1)
        rate = 1 / counter.double() if momentum is None else rate
    for running, batch in ((running_mean, mean), (running_var, m2 / (count - 1))):
        if running is not None:
            blended = ((1 - rate) * running.double() + rate * batch).to(widen(running).dtype)
            running.copy_(torch.where(count > 1, blended, running))

    scale = stats[1] if weight is None else stats[1] * weight
    z = (x - stats[0, :, None, None]) * scale[:, None, None]
    y.copy_(
        batch_norm.add_and_activate(
            z if bias is None else z + bias[:, None, None], residual, activation, slope
        )
    )


def _join(moments: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Merge `[processes, 3, C]` counts, means and sums of squared deviations."""
    counts, means, m2s = moments.double().unbind(1)
    count = counts.sum(0)
    centre = torch.where(counts > 0, means, -torch.inf).amax(0)
    mean = centre + (counts * (means - centre)).sum(0) / count
    return count, mean, (m2s + counts * (means - mean).square()).sum(0)


def batch_norm_backward(
    grad_output: Tensor,
    x: Tensor,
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
    all_reduce: Callable[[Tensor], None],
) -> None:
    mean, invstd, count = stats[:, :, None, None]
    xhat = (widen(x) - mean) * invstd
    passed = None if gate is None else ~(gate <= 0)
    grad = batch_norm.before_activation(grad_output, xhat, residual, passed, weight, bias, activation, slope)
    sums = torch.stack([grad.sum(_AXES), (grad * xhat).sum(_AXES)])
    means = sums / count.flatten()
    all_reduce(means)

    if grad_input is not None:
        scale = invstd if weight is None else invstd * weight[:, None, None]
        grad_input.copy_((grad - means[0, :, None, None] - xhat * means[1, :, None, None]) * scale)
    for result, value in ((grad_residual, grad), (grad_bias, sums[0]), (grad_weight, sums[1])):
        if result is not None:
            result.copy_(value)
