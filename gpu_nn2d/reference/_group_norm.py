"""Group norm and instance norm over `[N, C, ...]`, with batch norm's residual and activations."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ._array import Array, as_array
from ._batch_norm import BatchNormGradients, BatchNormResult, batch_norm, batch_norm_backward


class _Normalized(NamedTuple):
    """The input, as one row for each group of each image: `[N, groups, values]`."""

    xhat: Array
    std: Array


def group_norm(
    input: ArrayLike,
    num_groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
    **epilogue: Any,
) -> Array:
    """Return the output. The keywords are `batch_norm`'s, from `residual` on."""
    x = as_array(input)
    xhat = _normalize(x, num_groups, eps).xhat.reshape(x.shape)
    return batch_norm(xhat, weight=weight, bias=bias, **_already_normalized(x), **epilogue).output


def group_norm_backward(
    grad_output: ArrayLike,
    input: ArrayLike,
    num_groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
    **epilogue: Any,
) -> BatchNormGradients:
    """Return the four gradients that `batch_norm_backward` does."""
    x = as_array(input)
    xhat, std = _normalize(x, num_groups, eps)
    grads = batch_norm_backward(
        grad_output, xhat.reshape(x.shape), weight=weight, bias=bias, **_already_normalized(x), **epilogue
    )
    grad_xhat = grads.input.reshape(xhat.shape)
    along_xhat = (grad_xhat * xhat).mean(-1, keepdims=True)
    grad_rows = (grad_xhat - grad_xhat.mean(-1, keepdims=True) - xhat * along_xhat) / std
    return grads._replace(input=grad_rows.reshape(x.shape))


def instance_norm(
    input: ArrayLike,
    running_mean: ArrayLike | None = None,
    running_var: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    **epilogue: Any,
) -> BatchNormResult:
    """Return the output and the new running statistics, which follow the average of the images' own."""
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, eps=eps, **epilogue)
    x = as_array(input)
    output = group_norm(x, x.shape[1], weight, bias, eps, **epilogue)
    if running_mean is None or running_var is None:
        return BatchNormResult(output, None, None)
    planes = x.reshape(*x.shape[:2], -1)
    new_mean = (1 - momentum) * as_array(running_mean) + momentum * planes.mean(-1).mean(0)
    new_var = (1 - momentum) * as_array(running_var) + momentum * planes.var(-1, ddof=1).mean(0)
    return BatchNormResult(output, new_mean, new_var)


def instance_norm_backward(
    grad_output: ArrayLike,
    input: ArrayLike,
    running_mean: ArrayLike | None = None,
    running_var: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    use_input_stats: bool = True,
    eps: float = 1e-5,
    **epilogue: Any,
) -> BatchNormGradients:
    """Return the four gradients that `batch_norm_backward` does."""
    if not use_input_stats:
        return batch_norm_backward(
            grad_output, input, running_mean, running_var, weight, bias, eps=eps, **epilogue
        )
    return group_norm_backward(grad_output, input, as_array(input).shape[1], weight, bias, eps, **epilogue)


def _normalize(x: Array, groups: int, eps: float) -> _Normalized:
    rows = x.reshape(len(x), groups, -1)
    std = np.sqrt(rows.var(-1, keepdims=True) + eps)
    return _Normalized((rows - rows.mean(-1, keepdims=True)) / std, std)


def _already_normalized(x: Array) -> dict[str, Any]:
    """With these arguments, a batch norm applies only its weight, its bias and its epilogue."""
    return {"running_mean": np.zeros(x.shape[1]), "running_var": np.ones(x.shape[1]), "eps": 0.0}
