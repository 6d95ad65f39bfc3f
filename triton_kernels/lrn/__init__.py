"""Local response normalisation (LRN), for both `LocalResponseNorm` and `CrossMapLRN2d`.

Each element is scaled by a power of the sum of squares of its neighbouring channels. First read the shared
files, in the order that `../__init__.py` gives. Then start with `window.py`, which says what those neighbours
are, and `kernels/formulas.py`. `plan.py` chooses the kernel.
"""

from .launch import lrn_backward, lrn_forward

__all__ = ["lrn_backward", "lrn_forward"]
