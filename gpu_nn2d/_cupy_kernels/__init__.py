"""The CuPy backend: CUDA C++ kernels (in `cuda/`), their launch plans and their launchers."""

from .batch_norm import batch_norm_backward, batch_norm_forward
from .lrn import lrn_backward, lrn_forward
from .pad import pad_backward, pad_forward
from .pool import pool_backward, pool_forward
from .runtime import bind
from .softmax import softmax_backward, softmax_forward

__all__ = [
    "batch_norm_backward",
    "batch_norm_forward",
    "bind",
    "lrn_backward",
    "lrn_forward",
    "pad_backward",
    "pad_forward",
    "pool_backward",
    "pool_forward",
    "softmax_backward",
    "softmax_forward",
]
