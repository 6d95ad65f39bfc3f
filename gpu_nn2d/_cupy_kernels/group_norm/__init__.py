"""Group norm and instance norm on CuPy, fused with their epilogue: a residual add and an activation.

Every tensor goes through shared memory, where threads can take its elements in any order. So one kernel for
each pass serves all layouts, and all mixes of them, with 16-byte accesses.

| File, in the order to read them | Job |
|---|---|
| `plan.py` | Chooses the launches of a pass |
| `kernels/sweep.cuh`, `tiling.py` | What a block and a thread own, with diagrams, and how much |
| `kernels/operand.cuh`, `operands.py` | Move a tensor through shared memory |
| `kernels/epilogue.cuh` | The epilogue's parameters, and ReLU's bit mask |
| `kernels/forward.cu`, `kernels/backward.cu` | The kernels |
| `launch.py`, `structs.py` | Give each launch its tensors, in the order of the kernel's struct |

`common/` has what batch norm uses too: the activations, the centred moments and the fixed-order reductions.
"""

from .launch import group_norm_backward, group_norm_forward

__all__ = ["group_norm_backward", "group_norm_forward"]
