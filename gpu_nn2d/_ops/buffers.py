"""Brings a schedule's inputs into the forms that kernels take: as views where possible, or else as copies."""

import math
from itertools import pairwise

import torch

from .._schedule import Buffer, Schedule, Shape, dense_strides
from .layout import NCHW, layout_of_strides


def dense(schedule: Schedule, x: Buffer, layout: torch.memory_format = NCHW) -> Buffer:
    """As `x.contiguous(memory_format=layout)`."""
    dims = zip(x.shape, x.strides, dense_strides(x.shape, layout), strict=True)
    if all(size == 1 or stride == wanted for size, stride, wanted in dims):
        return x
    return schedule.copy(x, x.dtype, layout)


def as_image(schedule: Schedule, x: Buffer) -> Buffer:
    """Return `[N, C, *pixels]` as 4D with evenly spaced pixels.

    That is a view for the dense layouts, for slices of them along N or C and for expanded scalars.
    Anything else, such as a crop or a transpose, is copied.
    """
    axes = [(size, stride) for size, stride in zip(x.shape[2:], x.strides[2:], strict=True) if size > 1]
    if any(outer != size * inner for (_, outer), (size, inner) in pairwise(axes)):
        return as_image(schedule, schedule.copy(x, x.dtype, layout_of_strides(x.shape, x.strides)))
    if len(x.shape) == 4:
        return x
    pixels, stride = math.prod(x.shape[2:]), axes[-1][1] if axes else 1
    return x.view((*x.shape[:2], 1, pixels), (*x.strides[:2], pixels * stride, stride))


def as_batch(schedule: Schedule, x: Buffer) -> Buffer:
    """`as_image`, for the ops that take a 3D tensor as one image, `[C, H, W]`."""
    if len(x.shape) == 3:
        x = x.view((1, *x.shape), (x.shape[0] * x.strides[0], *x.strides))
    return as_image(schedule, x)


def as_saved(schedule: Schedule, x: Buffer, shape: Shape, dtype: torch.dtype) -> Buffer:
    """Return a saved tensor in the dtype that it had. Saved-tensor hooks and `x.data = ...` can change it."""
    if x.shape != shape:
        raise RuntimeError(f"a tensor of shape {shape} was saved for backward, but now has shape {x.shape}")
    return x if x.dtype is dtype else schedule.copy(x, dtype, layout_of_strides(x.shape, x.strides))
