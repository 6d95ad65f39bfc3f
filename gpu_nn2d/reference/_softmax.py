"""Softmax over the channels of `[C, H, W]` or `[N, C, H, W]`."""

import numpy as np
from numpy.typing import ArrayLike

from ._array import Array, as_array


def softmax2d(input: ArrayLike) -> Array:
    x = as_array(input)
    weights = np.exp(x - x.max(-3, keepdims=True, initial=-np.inf))
    return weights / weights.sum(-3, keepdims=True)


def softmax2d_backward(grad_output: ArrayLike, input: ArrayLike) -> Array:
    grad, y = as_array(grad_output), softmax2d(input)
    return y * (grad - (grad * y).sum(-3, keepdims=True))
