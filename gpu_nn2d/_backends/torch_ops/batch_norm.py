"""Batch norm as torch ops."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._norm_arguments import Affine, Epilogue, Saved
from ..._torch_private import StopRecomputationError, without_version_bumps
from . import activation as activations
from .precision import to_accumulator

# What `forward` takes after x. It is flat, because TorchScript cannot compile `Affine` and `Running`.
Arguments = tuple[
    Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None, bool, float | None, float
]


def forward(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    counter: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float | None,
    eps: float,
) -> Tensor:
    """Stock batch norm, with the counter incremented only on success and never read on the host."""
    mean, var, factor = _targets(running_mean, running_var, counter, momentum)
    y = F.batch_norm(x, mean, var, _weight_or_ones(weight, bias), bias, training, factor, eps)
    _count(x, running_mean, running_var, counter, momentum, mean, var)
    return y


def _weight_or_ones(weight: Tensor | None, bias: Tensor | None) -> Tensor | None:
    """torch's CUDA backward allocates the bias's gradient like the weight, and raises without one."""
    return torch.ones_like(bias) if weight is None and bias is not None else weight


def _targets(
    running_mean: Tensor | None, running_var: Tensor | None, counter: Tensor | None, momentum: float | None
) -> tuple[Tensor | None, Tensor | None, float]:
    """Return the buffers and the momentum to give `F.batch_norm`.

    A cumulative average's momentum is on the device. So torch gets new buffers and a momentum of 1, which
    leaves the batch's own statistics in them, and `_count` does the averaging.
    """
    if momentum is None and counter is not None and running_mean is not None and running_var is not None:
        return torch.zeros_like(running_mean), torch.zeros_like(running_var), 1.0
    return running_mean, running_var, 0.0 if momentum is None else momentum


def _count(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    counter: Tensor | None,
    momentum: float | None,
    mean: Tensor | None,
    var: Tensor | None,
) -> None:
    """Increment the counter. For a cumulative average, also blend in the batch's `mean` and `var`."""
    if counter is None:
        return
    counter.add_(1)
    if momentum is None and (torch.jit.is_tracing() or x.numel() > 0):  # `jit.trace` cannot branch
        for running, batch in [(running_mean, mean), (running_var, var)]:
            if running is not None and batch is not None:
                target = running.data if torch.jit.is_scripting() else running  # to bump no version
                target.add_((to_accumulator(batch) - running) / counter)


def forward_eager(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    counter: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float | None,
    eps: float,
) -> Tensor:
    """`forward` for a call that no tracer records."""
    mean, var, factor = _targets(running_mean, running_var, counter, momentum)

    def count() -> None:
        with without_version_bumps():
            _count(x, running_mean, running_var, counter, momentum, mean, var)

    try:
        y = F.batch_norm(x, mean, var, _weight_or_ones(weight, bias), bias, training, factor, eps)
    except StopRecomputationError:
        # Checkpointing ends its second pass at the last saved tensor. Stock has updated all buffers by then.
        count()
        raise
    count()
    return y


def add_and_activate(z: Tensor, residual: Tensor | None, activation: str | None, slope: float) -> Tensor:
    return activations.forward(z if residual is None else z + residual, activation, slope)


def _before_activation(
    grad_output: Tensor,
    xhat: Tensor | None,
    passed: Tensor | None,
    affine: Affine[Tensor],
    epilogue: Epilogue[Tensor],
) -> Tensor:
    grad = to_accumulator(grad_output)
    if passed is not None:
        return torch.where(passed, grad, 0)
    if epilogue.activation is None or xhat is None:
        return grad
    z = xhat if affine.weight is None else xhat * affine.weight[:, None, None]
    z = z if affine.bias is None else z + affine.bias[:, None, None]
    z = z if epilogue.residual is None else z + epilogue.residual
    return activations.backward(grad, z, epilogue.activation, epilogue.slope)


def backward(
    grad_output: Tensor,
    saved: Saved[Tensor],
    affine: Affine[Tensor],
    epilogue: Epilogue[Tensor],
    *,
    training: bool,
    eps: float,
    total: Callable[[Tensor], Tensor] | None,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """Return the gradients of input, residual, weight and bias, in ops that can be differentiated again.

    The gate is boolean here. `total` sums over the processes that share the batch. Unless a graph is being
    built it is called once, on what the kernels give their `all_reduce`, so the two can work together.
    """
    axes = (0, 2, 3)
    mean, invstd, count = saved.stats

    def averages(sums: Tensor) -> Tensor:
        """Turn this process's `[..., C]` sums into the batch's means, as `[..., C, 1, 1]`."""
        return (sums / count if total is None else total(sums / count))[..., None, None]

    xhat, invstd = None, invstd[:, None, None]
    if saved.x is not None:
        centred = to_accumulator(saved.x) - mean[:, None, None]
        if training and torch.is_grad_enabled():  # The statistics depend on x, which the graph has to show.
            centred = centred - averages(centred.sum(axes))
            invstd = torch.rsqrt(averages(centred.square().sum(axes)) + eps)
        xhat = centred * invstd
    grad = _before_activation(grad_output, xhat, saved.passed, affine, epilogue)
    scale = invstd if affine.weight is None else invstd * affine.weight[:, None, None]
    grad_bias = grad.sum(axes)
    if xhat is None:
        return grad * scale, grad, None, grad_bias
    grad_weight, grad_xhat = (grad * xhat).sum(axes), grad
    if training:
        means = averages(torch.stack([grad_bias, grad_weight]))
        grad_xhat = grad - means[0] - xhat * means[1]
    return grad_xhat * scale, grad, grad_weight, grad_bias
