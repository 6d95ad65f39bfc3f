"""LRN's kernels. Three modules each have a `forward_kernel` and a `backward_kernel`, for the same arithmetic.

    sliding_window.py   NCHW only. A thread moves along the channels, and carries the window in registers.
    grouped.py          Any layout. A thread loads a group of 8 channels, and their halo.
    long_window.py      Any layout. Windows too long for registers are summed in a run-time loop.

`../plan.py` says which one runs when. `formulas.py` has the arithmetic, and `columns.py` what the last two
share for loading.

Triton cannot index into a tile. So the first two hold a Python tuple of *slices*, one for each of several
consecutive channels. A slice is an array with one channel's value for each pixel that a thread works on. The
code then reads as if it were written for one thread and one pixel, with `xs[i]` for a register.

In every kernel, `grad` is the gradient of the output. `X`, `Y`, `GRAD` and `GRAD_INPUT` are the `Access` of
the tensor of that name, `TILE` is a `TileSpec`, and `WINDOW` is an `LrnWindow`.
"""
