"""Batch norm's kernels. `../views.py` and `../tiling.py` define views, padding, strips, splits and partials.

The kernels:

    moments.py         moments_kernel: forward's first sweep
    merge_moments.py   merge_moments_kernel and finish_moments_kernel, which merge its partials
    forward.py         normalize_kernel, which is forward's second sweep, and single_launch_forward_kernel
    backward.py        gradient_kernel, which is either sweep of backward, and single_launch_backward_kernel
    merge_sums.py      merge_sums_kernel, which merges backward's partials

Their parts. The first seven hide the four views, so that the kernels can almost ignore them.

    strip.py           which strip a program owns, and the channels in it
    addressing.py      where a tile of that strip lies in memory
    memory.py          loading and storing a tile
    bit_mask.py        ReLU's one bit for each element
    factors.py         spreading each channel's mean, scale and shift over a tile
    image_scale.py     spreading each image's scale over a tile
    column_sums.py     summing a tile's columns, without the padding
    backward_strip.py  the loop of both backward kernels
    partials.py        the layout of the partials
    statistics.py      the final statistics, and the running averages
    activation.py      the activations and their derivatives

A tile in registers is always indexed `[column, row]`, which is the transpose of the pictures in `views.py`.
So sums run along axis 1. `n // V * V` tells the compiler that V divides `n`, as `../../tiles.py` explains.
"""

from .backward import gradient_kernel, single_launch_backward_kernel
from .forward import normalize_kernel, single_launch_forward_kernel
from .merge_moments import finish_moments_kernel, merge_moments_kernel
from .merge_sums import merge_sums_kernel
from .moments import moments_kernel

__all__ = [
    "finish_moments_kernel",
    "gradient_kernel",
    "merge_moments_kernel",
    "merge_sums_kernel",
    "moments_kernel",
    "normalize_kernel",
    "single_launch_backward_kernel",
    "single_launch_forward_kernel",
]
