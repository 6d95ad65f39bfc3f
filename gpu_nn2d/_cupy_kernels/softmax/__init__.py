"""Softmax over channels on CuPy."""

from .launch import softmax_backward, softmax_forward

__all__ = ["softmax_backward", "softmax_forward"]
