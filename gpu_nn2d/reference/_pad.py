"""Replication padding of the last two axes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._array import Array, as_array


def replication_pad2d(input: ArrayLike, padding: int | Sequence[int]) -> Array:
    x = as_array(input)
    rows, columns = _sources(x.shape, padding)
    return x[..., rows, columns]


def replication_pad2d_backward(
    grad_output: ArrayLike, input: ArrayLike, padding: int | Sequence[int]
) -> Array:
    grad_input = np.zeros(np.shape(input))
    rows, columns = _sources(grad_input.shape, padding)
    np.add.at(grad_input, (..., rows, columns), as_array(grad_output))  # type: ignore[arg-type]
    return grad_input


def _sources(shape: Sequence[int], padding: int | Sequence[int]) -> tuple[NDArray[np.int_], NDArray[np.int_]]:
    """Return the input row and column of each output pixel."""
    left, right, top, bottom = (padding,) * 4 if isinstance(padding, int) else padding
    height, width = shape[-2:]
    rows = np.clip(np.arange(-top, height + bottom), 0, height - 1)
    columns = np.clip(np.arange(-left, width + right), 0, width - 1)
    return rows[:, None], columns[None, :]


def reflection_pad2d(*arguments, **keywords):
    raise NotImplementedError


def reflection_pad2d_backward(*arguments, **keywords):
    raise NotImplementedError
