"""Cross-entropy with a label at each pixel, on CuPy."""

from .launch import cross_entropy_backward, cross_entropy_forward

__all__ = ["cross_entropy_backward", "cross_entropy_forward"]
