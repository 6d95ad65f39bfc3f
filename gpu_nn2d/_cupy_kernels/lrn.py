"""Local response normalisation's plan and launchers."""

from torch import Tensor

from .._plan_tools import cached, cdiv
from . import imagewise
from .pixels_plan import tiling
from .plan import INT32_LIMIT, PACK_BYTES, Device, Launch, Signature

# Channels for each thread. It also reads up to eight around its own, and has no upper limit.
_SHARES = 8, INT32_LIMIT
_BANK_BYTES = 4


def lrn_forward(
    x: Tensor, y: Tensor, before: int, after: int, keep_first: bool, coefficient: float, beta: float, k: float
) -> None:
    imagewise.launch(_plan, (x, y), (before, after, keep_first), (coefficient, beta, k))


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
    imagewise.launch(_plan, (grad_output, x, grad_input), (before, after, keep_first), (coefficient, beta, k))


@cached
def _plan(
    tensors: tuple[Signature, ...], before: int, after: int, keep_first: bool, device: Device
) -> Launch:
    tiles = tiling("lrn", tensors, _SHARES, device)
    shape, _, dtype, _ = tensors[-2]
    stretch = cdiv(shape[1], tiles.team)
    if tiles.by_pixel and tiles.team > 1 and stretch * dtype.itemsize % PACK_BYTES == 0:
        stretch += cdiv(_BANK_BYTES, dtype.itemsize)  # or a team's members would meet in the same banks
    window = before, after, keep_first, stretch
    return Launch.of(tiles.kernel, tiles.grid, tiles.shared_bytes, window, tiles.fields, block=tiles.block)
