"""Batch norm and squeeze-excite on Triton. `gpu_nn2d/_ops/squeeze_excite/protocol.py` documents the exports.

The sweeps are built from `../planes/`, which divides planes among programs, and from batch norm's statistics
and activations. Read `plan.py` first, which lists the launches, then `launch.py`, and then `kernels/`.
"""

from .launch import excite_backward, excite_forward, squeeze_backward, squeeze_forward

__all__ = ["excite_backward", "excite_forward", "squeeze_backward", "squeeze_forward"]
