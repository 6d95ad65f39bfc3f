"""The geometry of a `PoolWindow`, and the pool's backward as torch ops."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._norm_arguments import PoolWindow
from ..._plan_tools import cdiv
from ..._schedule import Shape

STRIDE = 2


def pooled_shape(shape: Shape, window: PoolWindow) -> Shape:
    """Return the shape of stock's output. Stock raises where its height or width is below 1."""
    images, channels, height, width = shape
    return images, channels, _pooled_size(height, window), _pooled_size(width, window)


def fits(window: PoolWindow, shape: Shape) -> bool:
    """Whether pooling this shape gives an image that is not empty."""
    return len(shape) == 4 and min(pooled_shape(shape, window)) > 0


def _pooled_size(size: int, window: PoolWindow) -> int:
    travel = size + 2 * window.padding - window.size  # from the first window to the last that fits
    if not window.ceil_mode:
        return travel // STRIDE + 1
    # One more window may stick out of the padding, but none starts beyond the input.
    return min(cdiv(travel, STRIDE) + 1, cdiv(size + window.padding, STRIDE))


def unpool(grad_output: Tensor, winners: Tensor, shape: Shape, window: PoolWindow) -> Tensor:
    """Give each window's gradient to its winner, in a tensor of the input's `shape`.

    `winners` has grad_output's shape. Unlike a scatter, `fold` adds up overlapping windows in a fixed order.
    """
    images, channels, height, width = shape
    size, padding = window.size, window.padding
    taps = torch.arange(size * size, dtype=winners.dtype, device=winners.device)[:, None, None]
    by_tap = torch.where(winners[:, :, None] == taps, grad_output.unsqueeze(2), 0)
    rows, columns = ((count - 1) * STRIDE + size for count in winners.shape[2:])
    covered = F.fold(by_tap.reshape(images, channels * size * size, -1), (rows, columns), size, stride=STRIDE)
    # Crop the padding away, and add zeros for a last row or column that is in no window.
    return F.pad(covered, (-padding, width + padding - columns, -padding, height + padding - rows))
