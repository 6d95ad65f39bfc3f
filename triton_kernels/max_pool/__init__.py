"""Batch norm, ReLU and a max-pool of stride 2 in one op, which never stores the activated tensor.

Forward writes the pooled output and, for each window, a byte that names its *winner*: the *tap*, or position
within the window, that held the maximum. Backward needs only those bytes to route the gradient.

    arguments.py   the named tuples that carry a plan to its kernel, and a picture of a thread's *patch*
    plan.py        the patch, the tile and the grid
    launch.py      which launches each pass makes, and which tensors they get
    kernels/       the kernels; its `__init__.py` lists them
"""

from .launch import relu_max_pool_backward, relu_max_pool_forward

__all__ = ["relu_max_pool_backward", "relu_max_pool_forward"]
