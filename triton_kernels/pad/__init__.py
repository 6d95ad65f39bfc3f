"""Replication padding. With no padding it is a copy, which pooling also uses.

The op is built on the shared files, and `../__init__.py` gives the order in which to read those. Here,
`kernels.py` draws both passes, `plan.py` sizes their launches, and `launch.py` adds those to a schedule.
"""

from .launch import pad_backward, pad_forward

__all__ = ["pad_backward", "pad_forward"]
