"""Softmax's plan and launchers."""

from torch import Tensor

from . import runtime
from .pixels_plan import tiling
from .plan import Device, Launch, Signature, cached, signature

_LEAST_SHARE = 4  # channels for each thread; with fewer, its shuffles outweigh its work


def softmax_forward(x: Tensor, y: Tensor) -> None:
    device = x.device
    runtime.launch(device, _plan((signature(x), signature(y)), runtime.describe(device)), (x, y))


def softmax_backward(grad_output: Tensor, y: Tensor, grad_input: Tensor) -> None:
    device = y.device
    plan = _plan((signature(grad_output), signature(y), signature(grad_input)), runtime.describe(device))
    runtime.launch(device, plan, (grad_output, y, grad_input))


@cached
def _plan(tensors: tuple[Signature, ...], device: Device) -> Launch:
    tiles = tiling("softmax", tensors, _LEAST_SHARE, device)
    return Launch.of(tiles.kernel, tiles.grid, tiles.shared_bytes, tiles.fields)
