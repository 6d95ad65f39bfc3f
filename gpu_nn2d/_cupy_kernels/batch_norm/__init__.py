"""Batch norm on CuPy, fused with an optional residual add and activation.

Read `plan.py` first (which launches a pass makes), then `kernels/walk.cuh` (what a block and a thread own),
`tiling.py` (how large a tile is) and the kernels. `launch.py` hands each launch its tensors.
"""

from .launch import batch_norm_backward, batch_norm_forward

__all__ = ["batch_norm_backward", "batch_norm_forward"]
