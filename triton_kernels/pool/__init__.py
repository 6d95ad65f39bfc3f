"""Adaptive average pooling.

Read `windows.py` first: it says what both passes compute. `plan.py` opens with a table of which kernel runs
when, `kernels/` has a file for each, and `launch.py` adds the launches to a schedule.
"""

from .launch import pool_backward, pool_forward

__all__ = ["pool_backward", "pool_forward"]
