"""Adaptive average pooling of the last two axes."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from ._array import Array, as_array

_Size = int | Sequence[int | None]


def adaptive_avg_pool2d(input: ArrayLike, output_size: _Size) -> Array:
    x = as_array(input)
    size = _resolve(x.shape, output_size)
    y = np.empty((*x.shape[:-2], *size))
    for i, j, rows, columns in _windows(x.shape, size):
        y[..., i, j] = x[..., rows, columns].mean((-2, -1))
    return y


def adaptive_avg_pool2d_backward(grad_output: ArrayLike, input: ArrayLike, output_size: _Size) -> Array:
    grad, grad_input = as_array(grad_output), np.zeros(np.shape(input))
    for i, j, rows, columns in _windows(grad_input.shape, _resolve(grad_input.shape, output_size)):
        area = (rows.stop - rows.start) * (columns.stop - columns.start)
        grad_input[..., rows, columns] += grad[..., i, j, None, None] / area
    return grad_input


def _resolve(shape: Sequence[int], output_size: _Size) -> tuple[int, int]:
    height, width = (output_size,) * 2 if isinstance(output_size, int) else output_size
    return shape[-2] if height is None else height, shape[-1] if width is None else width


def _windows(shape: Sequence[int], size: tuple[int, int]) -> Iterator[tuple[int, int, slice, slice]]:
    def window(index: int, inputs: int, outputs: int) -> slice:
        return slice(index * inputs // outputs, -(-(index + 1) * inputs // outputs))

    for i, j in np.ndindex(size):
        yield i, j, window(i, shape[-2], size[0]), window(j, shape[-1], size[1])
