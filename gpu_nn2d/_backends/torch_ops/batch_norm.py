"""Batch norm as torch ops."""

import torch
import torch.nn.functional as F
from torch import Tensor

from . import activation as activations
from .precision import widen

# torch's CPU kernel computes `x * scale + shift`, whose error grows with |mean| / std. At this ratio it
# is about 1e-5 of a standard deviation.
_WELL_CENTRED = 100.0
# The offset need only be rough, and a full pass would double the layer's time.
_SAMPLES_PER_ROW = 4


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
    """Stock batch norm, with the counter raised only on success and never read on the host."""
    if momentum is None and counter is not None and running_mean is not None and running_var is not None:
        mean, var = torch.zeros_like(running_mean), torch.zeros_like(running_var)
        y = F.batch_norm(x, mean, var, weight, bias, training, 1.0, eps)
        if x.numel() > 0:
            running_mean.add_((widen(mean) - running_mean) / (counter + 1))
            running_var.add_((widen(var) - running_var) / (counter + 1))
    else:
        factor = 0.0 if momentum is None else momentum
        y = F.batch_norm(x, running_mean, running_var, weight, bias, training, factor, eps)
    if counter is not None:
        counter.add_(1)
    return y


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
    """`forward`, but a float32 CPU tensor that lies far from zero is centred first.

    Other data gives stock's result bit for bit. On a GPU the test would cost a host synchronisation.
    """
    offset = None
    if x.is_cpu and x.dtype == torch.float32 and x.numel():
        offset = _large_offset(x.detach(), None if training else running_mean, running_var)
    if offset is None:
        return forward(x, running_mean, running_var, counter, weight, bias, training, momentum, eps)
    shifted_mean = None if running_mean is None else running_mean - offset
    centred = x - offset[:, None, None]
    y = forward(centred, shifted_mean, running_var, counter, weight, bias, training, momentum, eps)
    if training and running_mean is not None and shifted_mean is not None:
        running_mean.copy_(shifted_mean + offset)
    return y


def _large_offset(x: Tensor, mean: Tensor | None, var: Tensor | None) -> Tensor | None:
    """Return the means of the channels that lie far from zero (0 for the others), or None if none does."""
    if mean is None or var is None:
        step = max(1, x.shape[3] // _SAMPLES_PER_ROW)
        var, mean = torch.var_mean(x[..., ::step], (0, 2, 3), correction=0)
    far = mean.square() > _WELL_CENTRED**2 * var
    return torch.where(far, mean, 0) if far.any() else None


def add_and_activate(z: Tensor, residual: Tensor | None, activation: str | None, slope: float) -> Tensor:
    return activations.forward(z if residual is None else z + residual, activation, slope)


def backward(
    grad_output: Tensor,
    x: Tensor | None,
    residual: Tensor | None,
    passed: Tensor | None,
    stats: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    eps: float,
    activation: str | None,
    slope: float,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """Return the gradients of input, residual, weight and bias, in ops that can be differentiated again.

    `passed` is true where ReLU let its input through. Other arguments are as in `Kernels`.
    """
    axes = (0, 2, 3)
    mean, invstd = stats[0, :, None, None], stats[1, :, None, None]
    gain = 1 if weight is None else weight[:, None, None]
    grad = widen(grad_output) if passed is None else torch.where(passed, widen(grad_output), 0)
    if x is None:
        return grad * (gain * invstd), grad, None, grad.sum(axes)

    centred = widen(x) - mean
    if training:  # The statistics depend on x, which the graph has to show.
        centred = centred - centred.mean(axes, keepdim=True)
        invstd = torch.rsqrt(centred.square().mean(axes, keepdim=True) + eps)
    xhat = centred * invstd
    if activation is not None and passed is None:
        z = xhat * gain if bias is None else xhat * gain + bias[:, None, None]
        grad = activations.backward(grad, z if residual is None else z + residual, activation, slope)

    grad_xhat = grad
    if training:
        grad_xhat = grad - grad.mean(axes, keepdim=True) - xhat * (grad * xhat).mean(axes, keepdim=True)
    return grad_xhat * (gain * invstd), grad, (grad * xhat).sum(axes), grad.sum(axes)
