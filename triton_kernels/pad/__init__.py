"""Replication and reflection padding. With no padding it is a copy, which pooling also uses.

The op is built on the shared files, and `../__init__.py` gives the order in which to read those. Here,
`kernels.py` draws both passes, and `index_rules.py` holds what tells the two paddings apart. `border.py` has
backward's handling of the border. `plan.py` sizes the launches, and `launch.py` adds them to a schedule.
"""

from .launch import pad_backward, pad_forward

__all__ = ["pad_backward", "pad_forward"]
