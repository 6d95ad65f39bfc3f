"""LRN's kernels. Three modules each have a `forward_kernel` and a `backward_kernel`, for the same arithmetic.

    sliding_window.py   NCHW. A thread moves along the channels, and carries the window in registers.
    halo.py             channels_last. A thread loads 8 channels, and their neighbours on both sides.
    long_window.py      Windows too long for registers, which are summed in a run-time loop.

`formulas.py` has that arithmetic, and `columns.py` what the last two share for loading.

In every kernel, `grad` is the gradient of the output. `X`, `Y`, `GRAD` and `GRAD_INPUT` are the `Access` of
the tensor of that name, `TILE` is a `TileSpec`, and `WINDOW` is an `LrnWindow`.
"""
