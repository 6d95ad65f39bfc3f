"""Batch norm over `[N, C, ...]`, and its epilogue. With `z` the normalised input, the output is:

activation(z * scale + residual)
activation(z) * scale + residual      with `activation_first`
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ._activation import value_and_derivative
from ._array import Array, as_array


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
    negative_slope: ArrayLike = 0.01,
    scale: ArrayLike | None = None,
    activation_first: bool = False,
) -> BatchNormResult:
    """Return the output and the new running statistics.

    GELU's tanh form is named "gelu_tanh". For "prelu", `negative_slope` is PReLU's weight.
    """
    x = as_array(input)
    mean, var = _statistics(x, running_mean, running_var, training)
    z = _affine((x - mean) / np.sqrt(var + eps), weight, bias)
    slope = _per_channel(negative_slope, x)
    if activation_first:
        output = _scale_and_add(value_and_derivative(z, activation, slope)[0], scale, residual)
    else:
        output, _ = value_and_derivative(_scale_and_add(z, scale, residual), activation, slope)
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
    negative_slope: ArrayLike = 0.01,
    scale: ArrayLike | None = None,
    activation_first: bool = False,
) -> BatchNormGradients:
    """Return all four gradients. An absent weight counts as 1, an absent bias or residual as 0."""
    x, grad = as_array(input), as_array(grad_output)
    axes = _other_axes(x)
    mean, var = _statistics(x, running_mean, running_var, training)
    std = np.sqrt(var + eps)
    xhat = (x - mean) / std
    z = _affine(xhat, weight, bias)
    factor = as_array(1.0 if scale is None else scale)

    def through_activation(grad: Array, at: Array) -> Array:
        _, derivative = value_and_derivative(at, activation, _per_channel(negative_slope, x))
        if activation in ("relu", "relu6", "hardswish"):  # Where they are flat, even a NaN stops.
            return np.where(derivative == 0, 0.0, grad * derivative)
        return grad * derivative

    if activation_first:
        grad_residual, grad_z = grad.copy(), through_activation(grad * factor, at=z)
    else:
        grad_residual = through_activation(grad, at=_scale_and_add(z, scale, residual))
        grad_z = grad_residual * factor
    grad_xhat = grad_z if weight is None else grad_z * _per_channel(weight, x)
    if training:
        along_xhat = (grad_xhat * xhat).mean(axes, keepdims=True)
        grad_xhat = grad_xhat - grad_xhat.mean(axes, keepdims=True) - xhat * along_xhat
    return BatchNormGradients(grad_xhat / std, (grad_z * xhat).sum(axes), grad_z.sum(axes), grad_residual)


def prelu_weight_backward(grad_output: ArrayLike, input: ArrayLike, weight: ArrayLike) -> Array:
    """Return the gradient of PReLU's weight. `grad_output` and `input` are those of the PReLU itself."""
    x = as_array(input)
    by_channel = np.where(x > 0, 0.0, x * as_array(grad_output)).sum(_other_axes(x))
    return by_channel if as_array(weight).size > 1 else by_channel.sum(keepdims=True)


def _other_axes(x: Array) -> tuple[int, ...]:
    return 0, *range(2, x.ndim)


def _statistics(
    x: Array, running_mean: ArrayLike | None, running_var: ArrayLike | None, training: bool
) -> tuple[Array, Array]:
    if training:
        return x.mean(_other_axes(x), keepdims=True), x.var(_other_axes(x), keepdims=True)
    if running_mean is None or running_var is None:
        raise ValueError("running_mean and running_var are needed outside training")
    return _per_channel(running_mean, x), _per_channel(running_var, x)


def _affine(xhat: Array, weight: ArrayLike | None, bias: ArrayLike | None) -> Array:
    z = xhat if weight is None else xhat * _per_channel(weight, xhat)
    return z if bias is None else z + _per_channel(bias, xhat)


def _scale_and_add(z: Array, scale: ArrayLike | None, residual: ArrayLike | None) -> Array:
    z = z if scale is None else z * as_array(scale)
    return z if residual is None else z + as_array(residual)


def _per_channel(vector: ArrayLike, like: Array) -> Array:
    return as_array(vector).reshape(1, -1, *[1] * (like.ndim - 2))
