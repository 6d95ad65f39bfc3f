"""Softmax's plan and launchers."""

from torch import Tensor

from .._plan_tools import cached
from . import imagewise
from .pixels_plan import tiling
from .plan import Device, Launch, Signature

# Channels for each thread. With fewer, shuffles outweigh its work; the most is HELD in softmax.cu.
_SHARES = 4, 40


def softmax_forward(x: Tensor, y: Tensor) -> None:
    imagewise.launch(_plan, (x, y))


def softmax_backward(grad_output: Tensor, y: Tensor, grad_input: Tensor) -> None:
    imagewise.launch(_plan, (grad_output, y, grad_input))


@cached
def _plan(tensors: tuple[Signature, ...], device: Device) -> Launch:
    tiles = tiling("softmax", tensors, _SHARES, device)
    return Launch.of(tiles.kernel, tiles.grid, tiles.shared_bytes, tiles.fields, block=tiles.block)
