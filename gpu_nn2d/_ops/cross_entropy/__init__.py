"""Cross-entropy, with kernels for `[N, C, H, W]` logits that have a label at each pixel.

forward.py     the public function, and which calls have kernels
schedules.py   the allocations and launches of both passes
autograd.py    what backward keeps
"""

from .forward import cross_entropy

__all__ = ["cross_entropy"]
