"""Batch norm on CuPy, fused with an optional residual add and activation.

| File, in the order to read them | Job |
|---|---|
| `plan.py` | Chooses the launches of a pass |
| `kernels/walk.cuh` | What a block and a thread own, with diagrams |
| `traversal.py`, `tiling.py` | Choose the walk, and then the size of a tile |
| `kernels/forward.cu`, `kernels/backward.cu` | The kernels |
| `launch.py`, `structs.py` | Give each launch its tensors, in the order of the kernel's struct |
"""

from .launch import batch_norm_backward, batch_norm_forward

__all__ = ["batch_norm_backward", "batch_norm_forward"]
