"""Adaptive average pooling on CuPy."""

from .launch import pool_backward, pool_forward

__all__ = ["pool_backward", "pool_forward"]
