"""Batch norm over `[N, C, H, W]`, with a residual and an activation."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ._activation import value_and_derivative
from ._array import Array, as_array

_AXES = (0, 2, 3)


class BatchNormResult(NamedTuple):
    output: Array
    running_mean: Array | None
    running_var: Array | None


class BatchNormGradients(NamedTuple):
    input: Array
    weight: Array
    bias: Array
    residual: Array


def batch_norm(
    input: ArrayLike,
    running_mean: ArrayLike | None,
    running_var: ArrayLike | None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: ArrayLike | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
) -> BatchNormResult:
    """Return the output and the new running statistics. GELU's tanh form is named "gelu_tanh"."""
    x = as_array(input)
    mean, var = _statistics(x, running_mean, running_var, training)
    z = _affine((x - mean) / np.sqrt(var + eps), weight, bias, residual)
    output, _ = value_and_derivative(z, activation, negative_slope)
    if running_mean is None or running_var is None:
        return BatchNormResult(output, None, None)
    new_mean, new_var = as_array(running_mean), as_array(running_var)
    if training:
        count = x.size / x.shape[1]
        new_mean = (1 - momentum) * new_mean + momentum * mean.ravel()
        new_var = (1 - momentum) * new_var + momentum * var.ravel() * count / (count - 1)
    return BatchNormResult(output, new_mean, new_var)


def batch_norm_backward(
    grad_output: ArrayLike,
    input: ArrayLike,
    running_mean: ArrayLike | None,
    running_var: ArrayLike | None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    training: bool = False,
    eps: float = 1e-5,
    *,
    residual: ArrayLike | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
) -> BatchNormGradients:
    """Return all four gradients. An absent weight counts as 1, an absent bias or residual as 0."""
    x = as_array(input)
    mean, var = _statistics(x, running_mean, running_var, training)
    std = np.sqrt(var + eps)
    xhat = (x - mean) / std
    _, derivative = value_and_derivative(_affine(xhat, weight, bias, residual), activation, negative_slope)
    grad_z = as_array(grad_output) * derivative
    if activation in ("relu", "relu6", "hardswish"):  # Where they are flat, even a NaN stops.
        grad_z = np.where(derivative == 0, 0.0, grad_z)
    grad_xhat = grad_z * _per_channel(weight, 1.0)
    if training:
        along_xhat = (grad_xhat * xhat).mean(_AXES, keepdims=True)
        grad_xhat = grad_xhat - grad_xhat.mean(_AXES, keepdims=True) - xhat * along_xhat
    return BatchNormGradients(grad_xhat / std, (grad_z * xhat).sum(_AXES), grad_z.sum(_AXES), grad_z)


def _statistics(
    x: Array, running_mean: ArrayLike | None, running_var: ArrayLike | None, training: bool
) -> tuple[Array, Array]:
    if training:
        return x.mean(_AXES, keepdims=True), x.var(_AXES, keepdims=True)
    if running_mean is None or running_var is None:
        raise ValueError("running_mean and running_var are needed outside training")
    return _per_channel(running_mean, 0.0), _per_channel(running_var, 1.0)


def _affine(
    xhat: Array, weight: ArrayLike | None, bias: ArrayLike | None, residual: ArrayLike | None
) -> Array:
    z = xhat * _per_channel(weight, 1.0) + _per_channel(bias, 0.0)
    return z if residual is None else z + as_array(residual)


def _per_channel(vector: ArrayLike | None, default: float) -> Array:
    return as_array(default if vector is None else vector).reshape(1, -1, 1, 1)
