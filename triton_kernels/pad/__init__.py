"""Replication padding. With no padding it is a copy, which pooling also uses.

`kernels.py` draws both passes, `plan.py` sizes their launches, and `launch.py` adds those to a schedule.
"""

from .launch import pad_backward, pad_forward

__all__ = ["pad_backward", "pad_forward"]
