"""Batch norm on Triton, fused with an optional scale for each image, residual add and activation.

Start with `../__init__.py`, which explains how every op is laid out, and `../matrix.py`, which describes
tensors. A *plane* is one channel of one image: H x W elements. A *pass* is forward or backward, and a *sweep*
is one trip over x, of which training makes two in each pass.

Then read the files in this order:

    views.py       the four ways to see a tensor as a matrix in which each column belongs to one channel
    tiling.py      how that matrix is divided into tiles and among programs
    plan.py        which launches forward and backward make
    launch.py      which tensors each launch gets
    arguments.py   the named tuples that carry a plan to its kernel
    kernels/       the kernels; its `__init__.py` lists them
"""

from .launch import add_statistics, batch_norm_backward, batch_norm_forward

__all__ = ["add_statistics", "batch_norm_backward", "batch_norm_forward"]
