"""Batch norm, ReLU and max-pool as one op: the stem of a ResNet.

forward.py      the function: finds or prepares the call, and runs it
window.py       the sizes of a pool's output, and its backward as torch ops
protocol.py     what a backend must offer to take the op
schedules.py    what each pass allocates, saves and returns
autograd.py     the `autograd.Function`
"""

from .forward import relu_max_pool

__all__ = ["relu_max_pool"]
