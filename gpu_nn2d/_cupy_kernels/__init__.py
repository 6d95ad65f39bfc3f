"""The CuPy backend: CUDA C++ kernels, which CuPy compiles with NVRTC at their first use.

Each op has a folder. Its `launch.py` has the op's two functions of the `Kernels` protocol, `plan.py` chooses
the kernel, the tile and the grid, and `kernels.cu` (or `kernels/`) is the CUDA source.

`common/` holds the CUDA headers and plans that several ops use. `planning.py` has the types that all plans
are made of, `source.py` reads the CUDA source, and `runtime.py` compiles and launches. The conventions of the
kernels are at the top of `common/numeric.cuh`.
"""

from .batch_norm import batch_norm_backward, batch_norm_forward
from .cross_entropy import cross_entropy_backward, cross_entropy_forward
from .group_norm import group_norm_backward, group_norm_forward
from .lrn import lrn_backward, lrn_forward
from .pad import pad_backward, pad_forward
from .pool import pool_backward, pool_forward
from .runtime import bind
from .softmax import softmax_backward, softmax_forward

__all__ = [
    "batch_norm_backward",
    "batch_norm_forward",
    "bind",
    "cross_entropy_backward",
    "cross_entropy_forward",
    "group_norm_backward",
    "group_norm_forward",
    "lrn_backward",
    "lrn_forward",
    "pad_backward",
    "pad_forward",
    "pool_backward",
    "pool_forward",
    "softmax_backward",
    "softmax_forward",
]
