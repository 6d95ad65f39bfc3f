"""Local response normalisation over axis 1."""

import numpy as np
from numpy.typing import ArrayLike

from ._array import Array, as_array


def local_response_norm(
    input: ArrayLike, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Array:
    x = as_array(input)
    return x * _scale(x, _textbook_windows(x.shape[1], size), alpha / size, k) ** -beta


def local_response_norm_backward(
    grad_output: ArrayLike,
    input: ArrayLike,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
) -> Array:
    x = as_array(input)
    return _backward(as_array(grad_output), x, _textbook_windows(x.shape[1], size), alpha / size, beta, k)


def cross_map_lrn2d(
    input: ArrayLike, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Array:
    x = as_array(input)
    return x * _scale(x, _cross_map_windows(x.shape[1], size), alpha / size, k) ** -beta


def cross_map_lrn2d_backward(
    grad_output: ArrayLike,
    input: ArrayLike,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
) -> Array:
    x = as_array(input)
    return _backward(as_array(grad_output), x, _cross_map_windows(x.shape[1], size), alpha / size, beta, k)


def _window(channel: int, before: int, after: int, channels: int) -> list[int]:
    return list(range(max(channel - before, 0), min(channel + after + 1, channels)))


def _textbook_windows(channels: int, size: int) -> list[list[int]]:
    return [_window(c, size // 2, (size - 1) // 2, channels) for c in range(channels)]


def _cross_map_windows(channels: int, size: int) -> list[list[int]]:
    radius = (size - 1) // 2
    return [sorted({0, *_window(c, radius, radius, channels)}) for c in range(channels)]


def _scale(x: Array, windows: list[list[int]], coefficient: float, k: float) -> Array:
    scale = np.empty_like(x)
    for c, window in enumerate(windows):
        scale[:, c] = k + coefficient * (x[:, window] ** 2).sum(1)
    return scale


def _backward(
    grad: Array, x: Array, windows: list[list[int]], coefficient: float, beta: float, k: float
) -> Array:
    scale = _scale(x, windows, coefficient, k)
    grad_scale = -beta * grad * x * scale ** (-beta - 1)
    grad_input = grad * scale**-beta
    for c, window in enumerate(windows):
        grad_input[:, window] += grad_scale[:, [c]] * 2 * coefficient * x[:, window]
    return grad_input
