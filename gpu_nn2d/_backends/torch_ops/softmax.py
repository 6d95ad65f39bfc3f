"""The gradient of Softmax2d as torch ops. Its forward pass is stock's."""

from torch import Tensor

from .precision import widen


def backward(grad_output: Tensor, y: Tensor) -> Tensor:
    y = widen(y)
    return y * (grad_output - (grad_output * y).sum(-3, keepdim=True))
