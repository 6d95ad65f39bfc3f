"""Local response normalisation as torch ops. The arguments are those of `Kernels.lrn_forward`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .precision import to_accumulator


def forward(
    x: Tensor, before: int, after: int, keep_first: bool, coefficient: float, beta: float, k: float
) -> Tensor:
    """Return the result unrounded: float32 for half input."""
    x = to_accumulator(x)
    return x * _scale(x, before, after, keep_first, coefficient, k).pow(-beta)


def cross_map(x: Tensor, size: int, alpha: float, beta: float, k: float) -> Tensor:
    """CrossMapLRN2d for TorchScript and fx, which know neither the dtype nor the channel count."""
    radius = (size - 1) // 2
    return forward(x, radius, radius, True, alpha / size, beta, k).to(x.dtype).contiguous()


def backward(
    grad_output: Tensor,
    x: Tensor,
    before: int,
    after: int,
    keep_first: bool,
    coefficient: float,
    beta: float,
    k: float,
) -> Tensor:
    """`triton_kernels/lrn` derives these formulas."""
    x = to_accumulator(x)
    scale = _scale(x, before, after, keep_first, coefficient, k)
    direct = grad_output * scale.pow(-beta)
    ratio = direct * x / scale
    total = _window_sum(ratio, after, before)
    if keep_first:
        first = total[:, :1] + ratio[:, before + 1 :].sum(1, keepdim=True)
        total = torch.cat([first, total[:, 1:]], 1)
    return direct - 2 * coefficient * beta * x * total


def _scale(x: Tensor, before: int, after: int, keep_first: bool, coefficient: float, k: float) -> Tensor:
    squares = x * x
    total = _window_sum(squares, before, after)
    if keep_first:
        total = torch.cat([total[:, : before + 1], total[:, before + 1 :] + squares[:, :1]], 1)
    return k + coefficient * total


def _window_sum(values: Tensor, before: int, after: int) -> Tensor:
    """Sum each window afresh: a running sum cancels, and carries one NaN through all later channels."""
    padded = F.pad(values.transpose(1, -1), [before, after]).transpose(1, -1)
    channels = values.shape[1]
    total = torch.narrow(padded, 1, 0, channels)
    for start in range(1, before + after + 1):
        total = total + torch.narrow(padded, 1, start, channels)
    return total
