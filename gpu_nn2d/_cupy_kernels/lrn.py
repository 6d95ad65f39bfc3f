"""Local response normalisation's plan and launchers."""

from torch import Tensor

from . import runtime
from .pixels_plan import tiling
from .plan import PACK_BYTES, Device, Launch, Signature, cached, ceil_div, signature

_LEAST_SHARE = 8  # channels for each thread, which also reads up to eight around them
_BANK_BYTES = 4


def lrn_forward(
    x: Tensor, y: Tensor, before: int, after: int, keep_first: bool, coefficient: float, beta: float, k: float
) -> None:
    device = x.device
    plan = _plan((signature(x), signature(y)), before, after, keep_first, runtime.describe(device))
    runtime.launch(device, plan, (x, y), (coefficient, beta, k))


def lrn_backward(
    grad_output: Tensor,
    x: Tensor,
    grad_input: Tensor,
    before: int,
    after: int,
    keep_first: bool,
    coefficient: float,
    beta: float,
    k: float,
) -> None:
    device = x.device
    tensors = signature(grad_output), signature(x), signature(grad_input)
    plan = _plan(tensors, before, after, keep_first, runtime.describe(device))
    runtime.launch(device, plan, (grad_output, x, grad_input), (coefficient, beta, k))


@cached
def _plan(
    tensors: tuple[Signature, ...], before: int, after: int, keep_first: bool, device: Device
) -> Launch:
    tiles = tiling("lrn", tensors, _LEAST_SHARE, device)
    shape, _, dtype, _ = tensors[-2]
    stretch = ceil_div(shape[1], tiles.team)
    if tiles.by_pixel and tiles.team > 1 and stretch * dtype.itemsize % PACK_BYTES == 0:
        stretch += ceil_div(_BANK_BYTES, dtype.itemsize)  # or a team's members would meet in the same banks
    window = before, after, keep_first, stretch
    return Launch.of(tiles.kernel, tiles.grid, tiles.shared_bytes, window, tiles.fields)
