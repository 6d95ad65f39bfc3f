"""The activations that batch norm can fuse."""

import math

import numpy as np

from ._array import Array

_erf = np.vectorize(math.erf, otypes=[np.float64])


def value_and_derivative(z: Array, name: str | None, slope: float | Array) -> tuple[Array, Array]:
    """At a kink the derivative is the one that torch picks."""
    if name is None:
        return z, np.ones_like(z)
    if name == "relu":
        return np.maximum(z, 0), np.where(z <= 0, 0.0, 1.0)
    if name == "relu6":
        return np.clip(z, 0, 6), np.where((z <= 0) | (z >= 6), 0.0, 1.0)
    if name in ("leaky_relu", "prelu"):
        return np.where(z > 0, z, slope * z), np.where(z > 0, 1.0, slope)
    if name == "silu":
        sigmoid = np.exp(-np.logaddexp(0, -z))
        return z * sigmoid, sigmoid * (1 + z * (1 - sigmoid))
    if name == "hardswish":
        return z * np.clip(z + 3, 0, 6) / 6, np.where(z <= -3, 0.0, np.where(z >= 3, 1.0, z / 3 + 0.5))
    if name == "gelu":
        cdf = (1 + _erf(z / math.sqrt(2))) / 2
        return z * cdf, cdf + z * np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    if name == "gelu_tanh":
        rate, cubic = math.sqrt(2 / math.pi), 0.044715
        tanh = np.tanh(rate * (z + cubic * z**3))
        return z * (1 + tanh) / 2, (1 + tanh + z * (1 - tanh**2) * rate * (1 + 3 * cubic * z * z)) / 2
    if name == "mish":
        tanh, sigmoid = np.tanh(np.logaddexp(0, z)), np.exp(-np.logaddexp(0, -z))
        return z * tanh, tanh + z * sigmoid * (1 - tanh**2)
    raise ValueError(f"unknown activation {name!r}")
