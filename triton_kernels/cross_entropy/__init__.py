"""Cross-entropy with a label at each pixel. It runs on softmax's tiles and plans: read those first."""

from .launch import cross_entropy_backward, cross_entropy_forward

__all__ = ["cross_entropy_backward", "cross_entropy_forward"]
