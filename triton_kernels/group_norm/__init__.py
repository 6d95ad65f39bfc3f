"""Group norm and instance norm on Triton. An instance norm is a group norm with one channel in each group.

The sweeps are built from `../planes/`, which divides planes among programs, and from batch norm's statistics
and activations. Read `plan.py` first, which lists the launches, then `launch.py`, and then `kernels/`.
"""

from .launch import group_norm_backward, group_norm_forward

__all__ = ["group_norm_backward", "group_norm_forward"]
