"""Softmax's two kernels. A program owns all channels of its pixels, so programs never communicate.

    forward.py, backward.py   Each has one kernel with two algorithms: in registers, and in two sweeps.
    sweeps.py                 Finds each pixel's maximum and sum, in either algorithm.
    grid.py                   Which tiles of pixels a program takes.
    operands.py               Loads and stores tiles, in the usual way or by the flat path.
    flat.py                   The flat path, for dense channels_last tensors of up to 32 channels, where
                              the count is no multiple of 8.

Cross-entropy's kernels are built from the last four files too.

`grad` is the gradient of the output. `X`, `Y`, `GRAD` and `GRAD_INPUT` are the `Access` of the tensor of that
name, `TILE` is a `TileSpec`, and `ALGORITHM` is a `SoftmaxAlgorithm`.
"""

from .backward import backward_kernel
from .forward import forward_kernel

__all__ = ["backward_kernel", "forward_kernel"]
