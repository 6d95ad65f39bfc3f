"""Replication and reflection padding of the last two axes."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._array import Array, as_array

_Indices = NDArray[np.int_]
_Fold = Callable[[_Indices, int], _Indices]  # Given an axis's size, it brings indices into that axis.


def replication_pad2d(input: ArrayLike, padding: int | Sequence[int]) -> Array:
    return _forward(input, padding, _clamp)


def replication_pad2d_backward(
    grad_output: ArrayLike, input: ArrayLike, padding: int | Sequence[int]
) -> Array:
    return _backward(grad_output, input, padding, _clamp)


def reflection_pad2d(input: ArrayLike, padding: int | Sequence[int]) -> Array:
    return _forward(input, padding, _mirror)


def reflection_pad2d_backward(
    grad_output: ArrayLike, input: ArrayLike, padding: int | Sequence[int]
) -> Array:
    return _backward(grad_output, input, padding, _mirror)


def _clamp(indices: _Indices, size: int) -> _Indices:
    return np.clip(indices, 0, size - 1)


def _mirror(indices: _Indices, size: int) -> _Indices:
    last = size - 1
    if np.any(indices < -last) or np.any(indices > 2 * last):
        raise ValueError(f"reflection padding must be less than the size of its axis, which is {size}")
    return np.where(indices > last, 2 * last - indices, np.abs(indices))


def _forward(input: ArrayLike, padding: int | Sequence[int], fold: _Fold) -> Array:
    x = as_array(input)
    rows, columns = _sources(x.shape, padding, fold)
    return x[..., rows, columns]


def _backward(grad_output: ArrayLike, input: ArrayLike, padding: int | Sequence[int], fold: _Fold) -> Array:
    grad_input = np.zeros(np.shape(input))
    rows, columns = _sources(grad_input.shape, padding, fold)
    np.add.at(grad_input, (..., rows, columns), as_array(grad_output))  # type: ignore[arg-type]
    return grad_input


def _sources(shape: Sequence[int], padding: int | Sequence[int], fold: _Fold) -> tuple[_Indices, _Indices]:
    """Return the input row and column of each output pixel."""
    left, right, top, bottom = (padding,) * 4 if isinstance(padding, int) else padding
    height, width = shape[-2:]
    rows = fold(np.arange(-top, height + bottom), height)
    columns = fold(np.arange(-left, width + right), width)
    return rows[:, None], columns[None, :]
