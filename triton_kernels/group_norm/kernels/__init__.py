"""Group norm's kernels.

A *group* is `group_size` consecutive planes of one image. Like planes, groups are numbered through the whole
batch, so plane `p` is in group `p // group_size`. `stats` is `[2, group]`: the mean and `invstd`, which is
the inverse standard deviation. Every sum is first taken of each plane, and then merged into its group's.

    forward.py     the sweep that writes y
    backward.py    the sweeps that read its gradient, and the formulas
    factors.py     the values that a plane's elements share
    groups.py      merging planes into groups within a program, which a single launch does
    partials.py    merging them when they come from several programs, and the sums over the images
    merge.py       the launches that only merge
"""

from .backward import group_gradient_kernel
from .forward import group_normalize_kernel
from .merge import group_statistics_kernel, group_sums_kernel, running_averages_kernel

__all__ = [
    "group_gradient_kernel",
    "group_normalize_kernel",
    "group_statistics_kernel",
    "group_sums_kernel",
    "running_averages_kernel",
]
