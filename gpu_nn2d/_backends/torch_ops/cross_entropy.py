"""Cross-entropy as torch ops that are deterministic on every device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .precision import to_accumulator


def forward(
    x: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, reduction: str, smoothing: float
) -> Tensor:
    """`F.cross_entropy`, but the losses of a map of labels are summed in a fixed order, in float32 or more.

    Stock adds those up with atomics on CUDA, and in the input's dtype. Its other forms need no help.
    """
    reduces_map = reduction in ("mean", "sum") and x.dim() > 2 and not target.is_floating_point()
    losses = F.cross_entropy(
        x,
        target,
        weight,
        ignore_index=ignore_index,
        reduction="none" if reduces_map else reduction,
        label_smoothing=smoothing,
    )
    if not reduces_map:
        return losses
    total = to_accumulator(losses).sum()
    if reduction == "mean":
        total = total / _total_weight(target.long(), weight, ignore_index, total.dtype)
    return total.to(losses.dtype)


def _total_weight(labels: Tensor, weight: Tensor | None, ignore_index: int, dtype: torch.dtype) -> Tensor:
    """Return the mean's divisor, with NaN in place of 0. Smoothing would otherwise make the mean infinite."""
    counts = labels != ignore_index
    if weight is None:
        return counts.sum().to(dtype)
    total = torch.where(counts, weight.flatten().to(dtype)[labels * counts], 0.0).sum()
    return torch.where(total == 0, float("nan"), total)


def backward(
    grad_output: Tensor,
    x: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
) -> Tensor:
    """Return the gradient of `[N, C, H, W]` logits, in the accumulator dtype."""
    x, grad = to_accumulator(x), to_accumulator(grad_output)
    if reduction == "mean":
        grad = grad / _total_weight(labels, weight, ignore_index, x.dtype)
    grad = torch.where(labels != ignore_index, grad, 0.0).unsqueeze(1)
    classes = x.shape[1]
    is_label = labels.unsqueeze(1) == torch.arange(classes, device=x.device).view(-1, 1, 1)
    share = is_label.to(x.dtype) * (1 - smoothing) + smoothing / classes
    if weight is not None:
        share = share * weight.reshape(-1, 1, 1)
    return grad * (x.softmax(1) * share.sum(1, keepdim=True) - share)
