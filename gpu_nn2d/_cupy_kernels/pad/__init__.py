"""Replication and reflection padding on CuPy."""

from .launch import pad_backward, pad_forward

__all__ = ["pad_backward", "pad_forward"]
