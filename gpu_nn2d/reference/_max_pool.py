"""Max pooling of the last two axes, with square windows.

The first maximum of a window, in row-major order, receives the gradient. A NaN beats every number, and the
last NaN receives it. Those are torch's rules.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from ._array import Array, as_array


def max_pool2d(
    input: ArrayLike,
    kernel_size: int,
    stride: int | None = None,
    padding: int = 0,
    *,
    ceil_mode: bool = False,
) -> Array:
    x = as_array(input)
    rows, columns = (list(_windows(size, kernel_size, stride, padding, ceil_mode)) for size in x.shape[-2:])
    y = np.empty((*x.shape[:-2], len(rows), len(columns)))
    for i, j in np.ndindex(len(rows), len(columns)):
        y[..., i, j] = x[..., rows[i], columns[j]].max((-2, -1))
    return y


def max_pool2d_backward(
    grad_output: ArrayLike,
    input: ArrayLike,
    kernel_size: int,
    stride: int | None = None,
    padding: int = 0,
    *,
    ceil_mode: bool = False,
) -> Array:
    grad, x = as_array(grad_output), as_array(input)
    rows, columns = (list(_windows(size, kernel_size, stride, padding, ceil_mode)) for size in x.shape[-2:])
    grad_input = np.zeros(x.shape)
    for i, j in np.ndindex(len(rows), len(columns)):
        window = x[..., rows[i], columns[j]]
        taps = window.reshape(*x.shape[:-2], window.shape[-2] * window.shape[-1])
        numbers = np.arange(taps.shape[-1])
        last_nan = np.where(np.isnan(taps), numbers, -1).max(-1)
        winner = np.where(last_nan >= 0, last_nan, taps.argmax(-1))
        has_won = (numbers == winner[..., None]).reshape(window.shape)
        grad_input[..., rows[i], columns[j]] += np.where(has_won, grad[..., i, j, None, None], 0)
    return grad_input


def _windows(
    size: int, kernel_size: int, stride: int | None, padding: int, ceil_mode: bool
) -> Iterator[slice]:
    """Yield the windows along one axis, without their padding.

    With `ceil_mode` the last one may reach beyond the padding, by less than a stride.
    """
    stride = stride or kernel_size
    last_start = size + padding - kernel_size + (stride - 1 if ceil_mode else 0)
    for start in range(-padding, min(last_start + 1, size), stride):
        yield slice(max(start, 0), start + kernel_size)
