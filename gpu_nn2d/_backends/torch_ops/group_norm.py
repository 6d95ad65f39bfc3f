"""Group norm's backward pass as torch ops. Its forward pass is stock's."""

import torch
from torch import Tensor

from ..._norm_arguments import Affine, Epilogue, Gradients, Saved
from .batch_norm import along_channels, epilogue_backward, other_axes
from .precision import to_accumulator


def backward(
    grad_output: Tensor,
    saved: Saved[Tensor],
    affine: Affine[Tensor],
    epilogue: Epilogue[Tensor],
    *,
    training: bool,
    eps: float,
) -> Gradients[Tensor]:
    """As `batch_norm.backward`. Each group of each image is a row of an `[N, groups, values]` view."""
    assert saved.x is not None
    shape, rows = saved.x.shape, (*saved.stats.shape[1:], -1)
    mean, invstd = saved.stats.unsqueeze(-1)

    def average(values: Tensor) -> Tensor:
        return values.mean(-1, keepdim=True)

    centred = to_accumulator(saved.x).reshape(rows) - mean
    if training and torch.is_grad_enabled():  # The statistics depend on x, which the graph has to show.
        centred = centred - average(centred)
        invstd = torch.rsqrt(average(centred.square()) + eps)
    xhat_rows = centred * invstd
    xhat = xhat_rows.reshape(shape)

    grads = epilogue_backward(grad_output, xhat, saved.passed, affine, epilogue)
    grad = grads.input
    assert grad is not None
    grads.bias, grads.weight = grad.sum(other_axes(grad)), (grad * xhat).sum(other_axes(grad))
    if affine.weight is not None:  # It differs within a group, so it goes inside the averages.
        grad = grad * along_channels(affine.weight, grad)
    grad = grad.reshape(rows)
    if training:
        grad = grad - average(grad) - xhat_rows * average(grad * xhat_rows)
    grads.input = (grad * invstd).reshape(shape)
    return grads
