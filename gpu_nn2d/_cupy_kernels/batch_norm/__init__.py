"""Batch norm on CuPy, fused with its epilogue: a scale for each image, a residual add and an activation.

| File, in the order to read them | Job |
|---|---|
| `plan.py` | Chooses the launches of a pass |
| `kernels/walk.cuh` | What a block and a thread own, with diagrams |
| `traversal.py`, `tiling.py` | Choose the walk, and then the size of a tile |
| `variants.py` | Chooses the instantiation of each launch |
| `kernels/epilogue.cuh`, `epilogue.py` | The epilogue, and what only the extended kernels have of it |
| `kernels/forward.cu`, `kernels/backward.cu` | The kernels |
| `launch.py`, `structs.py` | Give each launch its tensors, in the order of the kernel's struct |

The Triton backend's batch norm has a similar design, with different names:

| Here | In `triton_kernels/batch_norm` |
|---|---|
| column walk | the ROW_MAJOR view. A thread walks down a column of a row-major matrix |
| plane walk | the COLUMN_MAJOR and PADDED_COLUMN_MAJOR views |
| tile: all that a block owns | strip. A tile there is only what one iteration loads |
| `column_tiles` | `strips_across` |
| `segment_width` | `channel_width` |
| coefficients | factors |
"""

from .launch import batch_norm_backward, batch_norm_forward

__all__ = ["batch_norm_backward", "batch_norm_forward"]
