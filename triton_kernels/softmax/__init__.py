"""Softmax over the channels of each pixel. Start with `plan.py`, which says which variant runs when."""

from .launch import softmax_backward, softmax_forward

__all__ = ["softmax_backward", "softmax_forward"]
