"""Local response normalisation's plan and launchers."""

from ..._gpu import Gpu
from ..._plan_tools import cdiv
from ..._schedule import Buffer, Schedule
from ..common import imagewise
from ..common.per_pixel_plan import tiling
from ..planning import INT32_LIMIT, PACK_BYTES, Launch

# Channels for each thread. It also reads up to eight around its own, and has no upper limit.
_SHARES = 8, INT32_LIMIT
_BANK_BYTES = 4


def lrn_forward(
    schedule: Schedule,
    x: Buffer,
    y: Buffer,
    before: int,
    after: int,
    keep_first: bool,
    coefficient: float,
    beta: float,
    k: float,
) -> None:
    imagewise.launch(schedule, _plan, (x, y), (before, after, keep_first), (coefficient, beta, k))


def lrn_backward(
    schedule: Schedule,
    grad_output: Buffer,
    x: Buffer,
    grad_input: Buffer,
    before: int,
    after: int,
    keep_first: bool,
    coefficient: float,
    beta: float,
    k: float,
) -> None:
    imagewise.launch(
        schedule, _plan, (grad_output, x, grad_input), (before, after, keep_first), (coefficient, beta, k)
    )


def _plan(tensors: tuple[Buffer, ...], before: int, after: int, keep_first: bool, gpu: Gpu) -> Launch:
    tiles = tiling("lrn", tensors, _SHARES, gpu)
    x = tensors[-2]
    stretch = cdiv(x.shape[1], tiles.team)
    if tiles.by_pixel and tiles.team > 1 and stretch * x.itemsize % PACK_BYTES == 0:
        stretch += cdiv(_BANK_BYTES, x.itemsize)  # or a team's members would meet in the same banks
    window = before, after, keep_first, stretch
    return Launch.of(tiles.kernel, tiles.grid, tiles.shared_bytes, window, tiles.fields, block=tiles.block)
