"""Softmax over the channels of each pixel.

First read the shared files, in the order that `../__init__.py` gives. Then start with `plan.py`, which says
which algorithm runs when.
"""

from .launch import softmax_backward, softmax_forward

__all__ = ["softmax_backward", "softmax_forward"]
