"""The gradient of adaptive average pooling as torch ops. Its forward pass is stock's.

Stock's gradient adds atomically on CUDA. This one gathers, so it is deterministic.
"""

import torch
from torch import Tensor

from .precision import to_accumulator


def backward(grad_output: Tensor, height: int, width: int) -> Tensor:
    if not grad_output.numel():
        return grad_output.new_zeros((*grad_output.shape[:-2], height, width))
    return _spread(_spread(to_accumulator(grad_output), -1, width), -2, height)


def _spread(grad: Tensor, dim: int, size: int) -> Tensor:
    """Give each of `size` inputs along `dim` its share of every output that averages it."""
    outputs = grad.shape[dim]
    along = (-1,) if dim == -1 else (-1, 1)
    window_start, window_stop = _windows(outputs, size, grad.device)
    shares = grad / (window_stop - window_start).view(along)

    start, stop = _windows(size, outputs, grad.device)
    total = shares.index_select(dim, start)
    longest = 1 if size % outputs == 0 else -(-outputs // size) + 1
    for step in range(1, longest):
        share = shares.index_select(dim, (start + step).clamp(max=outputs - 1))
        total = total + torch.where((start + step < stop).view(along), share, 0)
    return total


def _windows(count: int, length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return where each of `count` windows over `length` positions starts and stops."""
    index = torch.arange(count, device=device)
    return index * length // count, ((index + 1) * length + count - 1) // count
