"""Memory layouts: which one a tensor has, and which one a result gets."""

import functools
from itertools import pairwise

import torch
from torch import Tensor

from .._torch_private import are_functorch_transforms_active, is_jit_tracing, is_legacy_batched_tensor

NCHW = torch.contiguous_format
CHANNELS_LAST = torch.channels_last


def layout_of(x: Tensor) -> torch.memory_format:
    """Return the layout that stock torch gives to an output made from `x`, dense or not."""
    if torch.compiler.is_compiling() or type(x) is not Tensor:  # symbolic sizes cannot be cached
        return layout_of_strides(x.shape, x.stride())
    if is_jit_tracing():  # `jit.trace` gives sizes as tensors, and warns when they are compared
        return (
            CHANNELS_LAST if x.is_contiguous(memory_format=CHANNELS_LAST) and not x.is_contiguous() else NCHW
        )
    return _cached_layout_of(x.shape, x.stride())


def layout_of_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.memory_format:
    if len(shape) not in (4, 5) or strides[1] == 0:
        return NCHW
    # channels_last means that strides grow along C, W, H, N. Ties go to NCHW.
    extent = strides[1]
    for dim in (1, *range(len(shape) - 1, 1, -1), 0):
        if shape[dim] == 0 or strides[dim] < extent or (dim == 0 and extent == strides[1]):
            return NCHW
        extent = strides[dim] * shape[dim]
    return CHANNELS_LAST if len(shape) == 4 else torch.channels_last_3d


_cached_layout_of = functools.lru_cache(maxsize=1024)(layout_of_strides)


def channels_layout(x: Tensor) -> torch.memory_format:
    """`layout_of`, for `[N, C, ...]`. In 3D, CHANNELS_LAST means a transposed `[N, L, C]`."""
    if x.dim() == 3 and x.stride(1) == 1 and x.shape[1] > 1 and x.shape[2] > 1 and x.stride(2) >= x.shape[1]:
        return CHANNELS_LAST
    return layout_of(x)


def norm_layout(x: Tensor) -> torch.memory_format:
    """Return the layout of a batch norm's output.

    Stock keeps a 3D input's strides in bfloat16, for which it never uses cuDNN. cuDNN's result is contiguous.
    """
    if x.dim() == 3 and x.dtype is torch.bfloat16 and not x.is_contiguous() and is_ordered(x, CHANNELS_LAST):
        return CHANNELS_LAST
    return layout_of(x)


def is_ordered(x: Tensor, layout: torch.memory_format) -> bool:
    """Whether x's axes lie in the order of this layout, if perhaps with gaps, as those of a slice do."""
    return _is_ordered(x.shape, x.stride(), layout)


@functools.lru_cache(maxsize=1024)
def _is_ordered(shape: tuple[int, ...], strides: tuple[int, ...], layout: torch.memory_format) -> bool:
    outermost_first = range(len(shape)) if layout == NCHW else (0, *range(2, len(shape)), 1)
    ordered = [strides[dim] for dim in outermost_first if shape[dim] > 1]
    return all(outer > inner for outer, inner in pairwise([*ordered, 0]))


def layout_for(channels_last: bool) -> torch.memory_format:
    return CHANNELS_LAST if channels_last else NCHW


def empty(
    like: Tensor, shape: tuple[int, ...], layout: torch.memory_format, dtype: torch.dtype | None = None
) -> Tensor:
    return torch.empty(shape, dtype=dtype or like.dtype, device=like.device, memory_format=layout)


def to_layout(y: Tensor, layout: torch.memory_format) -> Tensor:
    """Return the result of torch ops in `layout`. A batched tensor has no layout of its own to change."""
    if are_functorch_transforms_active():
        return y
    if not torch.compiler.is_compiling() and is_legacy_batched_tensor(y):
        return y
    if layout == CHANNELS_LAST and y.dim() == 3:  # See `channels_layout`.
        return y.transpose(1, 2).contiguous().transpose(1, 2)
    return y.contiguous(memory_format=layout)
