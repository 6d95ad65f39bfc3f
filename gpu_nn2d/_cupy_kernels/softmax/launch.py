"""Softmax's plan and launchers."""

from ..._gpu import Gpu
from ..._schedule import Buffer, Schedule
from ..common import imagewise
from ..common.per_pixel_plan import tiling
from ..planning import Launch

# Channels for each thread. With fewer, shuffles outweigh its work; the most is HELD in softmax.cu.
_SHARES = 4, 40


def softmax_forward(schedule: Schedule, x: Buffer, y: Buffer) -> None:
    imagewise.launch(schedule, _plan, (x, y))


def softmax_backward(schedule: Schedule, grad_output: Buffer, y: Buffer, grad_input: Buffer) -> None:
    imagewise.launch(schedule, _plan, (grad_output, y, grad_input))


def _plan(tensors: tuple[Buffer, ...], gpu: Gpu) -> Launch:
    tiles = tiling("softmax", tensors, _SHARES, gpu)
    return Launch.of(tiles.kernel, tiles.grid, tiles.shared_bytes, tiles.fields, block=tiles.block)
