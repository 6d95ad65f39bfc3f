"""Softmax's two kernels. A program owns all channels of its pixels, so programs never communicate.

    forward.py, backward.py   Each has one kernel with two algorithms: in registers, and in two passes.
    grid.py                   Which tiles of pixels a program takes.
    operands.py               Loads and stores tiles, in the usual way or by the flat path.
    flat.py                   The flat path, for channels_last with a few channels that do not vectorize.

`grad` is the gradient of the output. `X`, `Y`, `GRAD` and `GRAD_INPUT` are the `Access` of the tensor of that
name, `TILE` is a `TileSpec`, and `VARIANT` is a `SoftmaxVariant`.
"""

from .backward import backward_kernel
from .forward import forward_kernel

__all__ = ["backward_kernel", "forward_kernel"]
