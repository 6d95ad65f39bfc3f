"""The Triton kernels and their launch plans. Private: use them through `gpu_nn2d`.

This folder is imported as `gpu_nn2d.triton_kernels`. That is why an op's `from ..._schedule import` finds
`gpu_nn2d/_schedule.py`.

The exports implement the `Kernels` protocol in `gpu_nn2d/_backends/protocol.py`, which documents their
arguments. Each op has a folder with the same three parts: `launch` adds its launches to a schedule, `plan`
chooses the kernel, tile and grid, and `kernels` is the code that runs on the GPU. Arguments in capitals are
fixed at compile time.

The other files are shared. Read them in this order, with the glossary in docs/architecture.md at hand:

    matrix.py           how a plan describes a tensor: as a matrix of `[channels, pixels]`
    planning.py         the `Launch` that a plan returns, and rules for tiles and registers
    annotations.py      the types of a kernel's arguments
    unspecialized.py    how sizes reach a kernel without recompiling it; division.py divides by them
    tiles.py            how a kernel loads and stores a tile of the matrix
    coalescing.py       how it lays a warp's lanes along adjacent elements
    channel_loop.py     the grid of LRN, padding and pooling; resampling.py plans it for the last two
    runtime.py          compiling and launching
"""

from .batch_norm import batch_norm_backward, batch_norm_forward
from .cross_entropy import cross_entropy_backward, cross_entropy_forward
from .group_norm import group_norm_backward, group_norm_forward
from .lrn import lrn_backward, lrn_forward
from .max_pool import relu_max_pool_backward, relu_max_pool_forward
from .pad import pad_backward, pad_forward
from .pool import pool_backward, pool_forward
from .runtime import bind, settle_cache_keys
from .softmax import softmax_backward, softmax_forward
from .squeeze_excite import excite_backward, excite_forward, squeeze_backward, squeeze_forward

__all__ = [
    "batch_norm_backward",
    "batch_norm_forward",
    "bind",
    "cross_entropy_backward",
    "cross_entropy_forward",
    "excite_backward",
    "excite_forward",
    "group_norm_backward",
    "group_norm_forward",
    "lrn_backward",
    "lrn_forward",
    "pad_backward",
    "pad_forward",
    "pool_backward",
    "pool_forward",
    "relu_max_pool_backward",
    "relu_max_pool_forward",
    "softmax_backward",
    "softmax_forward",
    "squeeze_backward",
    "squeeze_forward",
]

settle_cache_keys()
