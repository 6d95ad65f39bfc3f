"""The gradient of Softmax2d as torch ops. Its forward pass is stock's."""

from torch import Tensor

from .precision import to_accumulator


def backward(grad_output: Tensor, y: Tensor) -> Tensor:
    y = to_accumulator(y)
    return y * (grad_output - (grad_output * y).sum(-3, keepdim=True))
