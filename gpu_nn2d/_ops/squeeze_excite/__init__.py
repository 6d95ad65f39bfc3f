"""Batch norm fused with squeeze-excite. It has two halves, since the caller computes the gate between them:

    squeezed = squeeze(norm, activation, slope)      a = activation(batch_norm(x)), which is never stored
    gate = network(squeezed.means)                   the means are a's, as `[N, C, 1, 1]`
    y = excite(squeezed, gate, epilogue)             y = last_activation(a * gate * image_scale + residual)

forward.py              the two functions, and their caches of prepared calls
autograd.py             the two `autograd.Function`s, and how one's backward hands its sums to the other's
schedules.py            what each half allocates and returns in forward
backward_schedules.py   and in backward
contexts.py             what backward knows of forward
protocol.py             what a backend has to offer
"""

from .forward import Squeezed, excite, squeeze

__all__ = ["Squeezed", "excite", "squeeze"]
