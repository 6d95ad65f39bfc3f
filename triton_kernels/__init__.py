"""The Triton kernels and their launch plans. Private: use them through `gpu_nn2d`.

The functions below make this package a `Kernels` backend, and that protocol documents their arguments.
Kernel arguments in capitals are fixed at compile time. Tensors are seen as `[channels, pixels]` tiles,
where "pixels" runs over all images: `tiles` addresses them, and `planning` describes them.
"""

from .batch_norm import batch_norm_backward, batch_norm_forward
from .lrn import lrn_backward, lrn_forward
from .pad import pad_backward, pad_forward
from .pool import pool_backward, pool_forward
from .runtime import bind, settle_cache_keys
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

settle_cache_keys()
