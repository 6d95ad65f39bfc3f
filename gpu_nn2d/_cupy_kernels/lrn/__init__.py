"""Local response normalisation on CuPy."""

from .launch import lrn_backward, lrn_forward

__all__ = ["lrn_backward", "lrn_forward"]
