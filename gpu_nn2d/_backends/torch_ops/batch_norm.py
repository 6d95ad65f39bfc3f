"""Batch norm as torch ops."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._norm_arguments import Affine, Epilogue, Gradients, Running, Saved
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
    y = F.batch_norm(x, mean, var, weight_or_ones(weight, bias), bias, training, factor, eps)
    _count(x, running_mean, running_var, counter, momentum, mean, var)
    return y


def weight_or_ones(weight: Tensor | None, bias: Tensor | None) -> Tensor | None:
    """torch's backward may allocate the bias's gradient like the weight, and then raises without one."""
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
        y = F.batch_norm(x, mean, var, weight_or_ones(weight, bias), bias, training, factor, eps)
    except StopRecomputationError:
        # Checkpointing ends its second pass at the last saved tensor. Stock has updated all buffers by then.
        count()
        raise
    count()
    return y


def frozen(
    x: Tensor, affine: Affine[Tensor], running: Running[Tensor], eps: float, dtype: torch.dtype
) -> Tensor:
    """The formula of the frozen batch norms. Unlike `F.batch_norm`, it does not save its input."""
    assert running.mean is not None and running.var is not None
    shape = [-1] + [1] * (x.dim() - 2)  # In this form, fx can trace it.
    scale = (running.var.reshape(shape) + eps).rsqrt()
    scale = scale if affine.weight is None else affine.weight.reshape(shape) * scale
    offset = running.mean.reshape(shape) * scale
    shift = -offset if affine.bias is None else affine.bias.reshape(shape) - offset
    return (x * scale + shift).to(dtype)


def apply_epilogue(
    z: Tensor,
    residual: Tensor | None,
    activation: str | None,
    slope: float,
    slopes: Tensor | None,
    image_scale: Tensor | None,
    activation_first: bool,
) -> Tensor:
    """It takes the fields of an `Epilogue` one by one, for TorchScript."""
    if activation_first:
        z = activations.forward(z, activation, slope, slopes)
    if image_scale is not None:
        z = z * image_scale
    if residual is not None:
        z = z + residual
    return z if activation_first else activations.forward(z, activation, slope, slopes)


def along_channels(values: Tensor, like: Tensor) -> Tensor:
    """Give `[..., C]` values an axis of length 1 for each of `like`'s axes after the channels."""
    return values.reshape(*values.shape, *[1] * (like.dim() - 2))


def other_axes(x: Tensor) -> tuple[int, ...]:
    """Return all axes but the channels'."""
    return 0, *range(2, x.dim())


def epilogue_backward(
    grad_output: Tensor,
    xhat: Tensor | None,
    passed: Tensor | None,
    affine: Affine[Tensor],
    epilogue: Epilogue[Tensor],
) -> Gradients[Tensor]:
    """Return the gradients of the residual, of the slopes and, as `input`, of the norm's own result."""
    grad, name, grads = to_accumulator(grad_output), epilogue.activation, Gradients[Tensor]()

    def scaled(tensor: Tensor) -> Tensor:
        return tensor if epilogue.image_scale is None else tensor * epilogue.image_scale

    if epilogue.activation_first:
        grads.residual, grad = grad, scaled(grad)
    if passed is not None:
        grad = torch.where(passed, grad, 0)
    elif name is not None and xhat is not None:  # Recompute the activation's input.
        z = xhat if affine.weight is None else xhat * along_channels(affine.weight, xhat)
        z = z if affine.bias is None else z + along_channels(affine.bias, xhat)
        if not epilogue.activation_first:
            z = scaled(z) if epilogue.residual is None else scaled(z) + epilogue.residual
        slope: float | Tensor = epilogue.slope
        if epilogue.slopes is not None:
            slope = along_channels(epilogue.slopes, z)
            grads.slopes = torch.where(z > 0, 0, z * grad).sum(other_axes(z))
        grad = activations.backward(grad, z, name, slope)
    if not epilogue.activation_first:
        grads.residual, grad = grad, scaled(grad)
    grads.input = grad
    return grads


def backward(
    grad_output: Tensor,
    saved: Saved[Tensor],
    affine: Affine[Tensor],
    epilogue: Epilogue[Tensor],
    *,
    training: bool,
    eps: float,
    total: Callable[[Tensor], Tensor] | None,
) -> Gradients[Tensor]:
    """Return the gradients in the accumulator dtype, in ops that can be differentiated again.

    `saved.passed` is boolean here. `total` sums over the processes that share the batch. Unless a graph is
    being built it is called once, on what the kernels give their `all_reduce`, so the two can work together.
    """
    axes = other_axes(grad_output)
    mean, invstd, count = saved.stats

    def averages(sums: Tensor) -> Tensor:
        """Turn this process's `[..., C]` sums into the batch's means, which broadcast with the input."""
        return along_channels(sums / count if total is None else total(sums / count), grad_output)

    xhat, invstd = None, along_channels(invstd, grad_output)
    if saved.x is not None:
        centred = to_accumulator(saved.x) - along_channels(mean, grad_output)
        if training and torch.is_grad_enabled():  # The statistics depend on x, which the graph has to show.
            centred = centred - averages(centred.sum(axes))
            invstd = torch.rsqrt(averages(centred.square().sum(axes)) + eps)
        xhat = centred * invstd
    grads = epilogue_backward(grad_output, xhat, saved.passed, affine, epilogue)
    grad = grads.input
    assert grad is not None
    grads.bias = grad.sum(axes)
    if xhat is not None:
        grads.weight = (grad * xhat).sum(axes)
        if training:
            means = averages(torch.stack([grads.bias, grads.weight]))
            grad = grad - means[0] - xhat * means[1]
    grads.input = grad * (invstd if affine.weight is None else invstd * along_channels(affine.weight, grad))
    return grads
