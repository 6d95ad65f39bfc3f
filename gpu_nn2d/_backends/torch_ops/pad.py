"""The gradient of replication padding as torch ops. Its forward pass is stock's.

Stock's gradient adds atomically on CUDA and sums in half precision. This one does neither.
"""

import torch
from torch import Tensor

from .precision import to_accumulator


def backward(grad_output: Tensor, height: int, width: int, top: int, left: int) -> Tensor:
    return _fold(_fold(to_accumulator(grad_output), -2, height, top), -1, width, left)


def _fold(grad: Tensor, dim: int, size: int, before: int) -> Tensor:
    """Sum the copies of each of `size` positions along `dim`, where position 0 lands on `before`.

    For size 4, padded by 2 and 1, the gradients `a b c d e f g` give `a+b+c, d, e, f+g`. Inner positions
    that negative padding cropped away get zeros.
    """
    if size == 1:
        return grad.sum(dim, keepdim=True)
    padded = grad.shape[dim]
    start, stop = (min(max(edge, 0), padded) for edge in (before + 1, before + size - 1))
    cropped = min(max(-before - 1, 0), size - 2)

    def zeros(count: int) -> Tensor:
        shape = list(grad.shape)
        shape[dim] = count
        return grad.new_zeros(shape)

    parts = [
        grad.narrow(dim, 0, start).sum(dim, keepdim=True),
        zeros(cropped),
        grad.narrow(dim, start, stop - start),
        zeros(size - 2 - cropped - (stop - start)),
        grad.narrow(dim, stop, padded - stop).sum(dim, keepdim=True),
    ]
    return torch.cat(parts, dim)
