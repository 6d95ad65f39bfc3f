"""Adaptive average pooling.

The op is built on the shared files, and `../__init__.py` gives the order in which to read those. Here, start
with `windows.py`, which says what both passes compute. `plan.py` opens with a list of which kernel runs when,
`kernels/` has a file for each, and `launch.py` adds the launches to a schedule.
"""

from .launch import pool_backward, pool_forward

__all__ = ["pool_backward", "pool_forward"]
