"""The array type of the references."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]


def as_array(value: ArrayLike) -> Array:
    return np.asarray(value, dtype=np.float64)
