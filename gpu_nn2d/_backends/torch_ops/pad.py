"""The gradients of replication and reflection padding as torch ops. Their forward passes are stock's.

Stock's gradients add atomically on CUDA and sum in half precision. These do neither.
"""

import torch
from torch import Tensor

from .precision import to_accumulator


def backward(grad_output: Tensor, height: int, width: int, top: int, left: int, reflect: bool) -> Tensor:
    sum_copies = _sum_reflected if reflect else _sum_replicated
    return sum_copies(sum_copies(to_accumulator(grad_output), -2, height, top), -1, width, left)


def _sum_replicated(grad: Tensor, dim: int, size: int, before: int) -> Tensor:
    """Sum the copies of each of `size` positions along `dim`, where position 0 lands on `before`.

    For size 4, padded by 2 and 1, the gradients `a b c d e f g` give `a+b+c, d, e, f+g`. Inner positions
    that negative padding cropped away get zeros.
    """
    if size == 1:
        return grad.sum(dim, keepdim=True)
    padded = grad.shape[dim]
    start, stop = (min(max(edge, 0), padded) for edge in (before + 1, before + size - 1))
    cropped = min(max(-before - 1, 0), size - 2)
    parts = [
        grad.narrow(dim, 0, start).sum(dim, keepdim=True),
        _zeros(grad, dim, cropped),
        grad.narrow(dim, start, stop - start),
        _zeros(grad, dim, size - 2 - cropped - (stop - start)),
        grad.narrow(dim, stop, padded - stop).sum(dim, keepdim=True),
    ]
    return torch.cat(parts, dim)


def _sum_reflected(grad: Tensor, dim: int, size: int, before: int) -> Tensor:
    """As `_sum_replicated`, but here `a b c d e f g` give `c, d+b, e+a+g, f`."""
    padded = grad.shape[dim]
    start, stop = (min(max(edge, 0), padded) for edge in (before, before + size))
    total = _zeros(grad, dim, size)
    if stop > start:
        total.narrow(dim, start - before, stop - start).add_(grad.narrow(dim, start, stop - start))
    if start > 0:
        total.narrow(dim, before - (start - 1), start).add_(grad.narrow(dim, 0, start).flip(dim))
    if stop < padded:
        source_of_last = 2 * (size - 1) - (padded - 1 - before)
        total.narrow(dim, source_of_last, padded - stop).add_(grad.narrow(dim, stop, padded - stop).flip(dim))
    return total


def _zeros(like: Tensor, dim: int, count: int) -> Tensor:
    shape = list(like.shape)
    shape[dim] = count
    return like.new_zeros(shape)
