"""Batch norm with squeeze-excite, over `[N, C, H, W]`. With `z` the normalised input:

    a = z                  output = activation(a * gate * scale + residual)
    a = activation(z)      output = a * gate * scale + residual                  with `activation_first`

A model computes the gate, `[N, C, 1, 1]`, from the means of a's planes. Here the gate is an argument and the
means are a result, so that any network can stand between them. The means do not depend on the gate, and the
gate's gradient does not depend on theirs. So call each function twice, first with any value for that one.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ._array import Array, as_array
from ._batch_norm import batch_norm, batch_norm_backward

_PLANE = (2, 3)


class SqueezeExciteResult(NamedTuple):
    output: Array
    means: Array
    running_mean: Array | None
    running_var: Array | None


class SqueezeExciteGradients(NamedTuple):
    input: Array
    gate: Array
    weight: Array
    bias: Array
    residual: Array


def squeeze_excite(
    input: ArrayLike,
    gate: ArrayLike,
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
) -> SqueezeExciteResult:
    """Return the output, the means and the new running statistics. The other arguments are `batch_norm`'s."""
    norm = input, running_mean, running_var, weight, bias, training, momentum, eps
    a = batch_norm(*norm, activation=activation if activation_first else None, negative_slope=negative_slope)
    output, new_mean, new_var = batch_norm(
        *norm,
        residual=residual,
        activation=activation,
        negative_slope=negative_slope,
        scale=as_array(gate) * as_array(1.0 if scale is None else scale),
        activation_first=activation_first,
    )
    return SqueezeExciteResult(output, a.output.mean(_PLANE, keepdims=True), new_mean, new_var)


def squeeze_excite_backward(
    grad_output: ArrayLike,
    grad_means: ArrayLike,
    input: ArrayLike,
    gate: ArrayLike,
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
) -> SqueezeExciteGradients:
    """Return all five gradients, given those of the output and of the means."""
    norm = input, running_mean, running_var, weight, bias, training
    first, image_scale = activation if activation_first else None, as_array(1.0 if scale is None else scale)
    a = batch_norm(*norm, eps=eps, activation=first, negative_slope=negative_slope).output
    through_output = batch_norm_backward(
        grad_output,
        *norm,
        eps=eps,
        residual=residual,
        activation=activation,
        negative_slope=negative_slope,
        scale=as_array(gate) * image_scale,
        activation_first=activation_first,
    )
    spread = np.broadcast_to(as_array(grad_means), a.shape) / (a.shape[2] * a.shape[3])
    through_means = batch_norm_backward(
        spread, *norm, eps=eps, activation=first, negative_slope=negative_slope
    )
    return SqueezeExciteGradients(
        input=through_output.input + through_means.input,
        gate=(through_output.residual * a * image_scale).sum(_PLANE, keepdims=True),
        weight=through_output.weight + through_means.weight,
        bias=through_output.bias + through_means.bias,
        residual=through_output.residual,
    )
