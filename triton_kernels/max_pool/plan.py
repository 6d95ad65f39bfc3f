"""Chooses the patch, the tile and the grid. `arguments.py` explains patches.

A program owns a tile's channels and a range of patches, and loops over that range a tile at a time.

    channels_last   A thread takes a vector of channels. Neighbouring threads take the next channels, and then
                    the next patch.
    NCHW            A warp takes 32 consecutive patches of one channel. A patch is as wide as a vector of the
                    output, so that each thread loads and stores whole vectors where the rows allow it.
"""

import math
from typing import Any, NamedTuple

import torch

from ..._gpu import Gpu
from ..._norm_arguments import PoolWindow
from ..._plan_tools import cdiv, iterations_per_program
from ..._schedule import ALIGNMENT, Buffer, Shape, dense_strides
from .. import unspecialized
from ..division import Divisor
from ..matrix import CHANNELS, PixelMatrix
from ..planning import Launch, channels_last_tile_width, needs_int64
from . import kernels
from .arguments import Geometry, PatchDivisors, PatchSizes, PatchTile, Vectors

_WARPS, _LANES = 4, 32
_THREADS = _WARPS * _LANES
_CHANNEL_AXIS, _COLUMN_AXIS = 1, 3


class _Patch(NamedTuple):
    """A patch's shape, in windows."""

    rows: int
    columns: int


class GradientPlan(NamedTuple):
    launch: Launch  # It serves both sweeps.
    partial_count: int  # of each channel, if the launch sums


def plan_forward(x: Buffer, y: Buffer, window: PoolWindow, gpu: Gpu) -> Launch:
    tile = _tile(x, y, window, forward=True)
    launch, _ = _launch(kernels.forward_kernel, tile, y.shape, gpu, x=x, y=y)
    return launch


def plan_gradient(like_x: Buffer, grad_output: Buffer, window: PoolWindow, gpu: Gpu) -> GradientPlan:
    layout = torch.channels_last if _is_channels_last(like_x) else torch.contiguous_format
    like_y = grad_output._replace(strides=dense_strides(grad_output.shape, layout))
    tile = _tile(like_x, like_y, window, forward=False)
    if needs_int64(_max_offset(grad_output)):
        tile = tile._replace(int64_offsets=True)
    images, channels, height, width = like_x.shape
    covered = images, channels, cdiv(height, 2), cdiv(width, 2)
    return GradientPlan(
        *_launch(kernels.gradient_kernel, tile, covered, gpu, x=like_x, y=like_y, grad=grad_output)
    )


def _tile(x: Buffer, y: Buffer, window: PoolWindow, *, forward: bool) -> PatchTile:
    channels_last = _is_channels_last(x)
    if channels_last:
        channel_vector = _vector(x, _CHANNEL_AXIS, ALIGNMENT // x.itemsize)
        channels = channels_last_tile_width(x.shape[1])
        patch = _Patch(2, 2) if forward and window.size == 3 else _Patch(1, 1)
    else:
        channel_vector, channels = 1, _WARPS
        columns = max(
            _vector(y, _COLUMN_AXIS, ALIGNMENT // y.itemsize),
            _vector(x, _COLUMN_AXIS, ALIGNMENT // x.itemsize) // 2,
        )
        patch = _Patch(max(1, 4 // columns), columns)
    return PatchTile(
        size=window.size,
        padding=window.padding,
        overhang=max(window.size - window.padding - 2, 0),
        rows=patch.rows,
        columns=patch.columns,
        channels_last=channels_last,
        channel_vector=channel_vector,
        channels=channels,
        patches=_THREADS * channel_vector // channels,
        threads=_THREADS,
        int64_offsets=needs_int64(_max_offset(x), _max_offset(y)),
    )


def _is_channels_last(x: Buffer) -> bool:
    return PixelMatrix.of(x.shape, x.strides).access.contiguous_axis == CHANNELS


def _max_offset(tensor: Buffer) -> int:
    return PixelMatrix.of(tensor.shape, tensor.strides).max_offset


def _vector(tensor: Buffer, axis: int, longest: int) -> int:
    """Return the longest vector along `axis` that is aligned everywhere in the tensor."""
    if tensor.strides[axis] != 1:
        return 1
    other_strides = (tensor.strides[other] for other in range(4) if other != axis and tensor.shape[other] > 1)
    return math.gcd(longest, tensor.shape[axis], *other_strides)


def _vectors(tensor: Buffer, tile: PatchTile, patch_width: int) -> Vectors:
    if tile.channels_last:
        return Vectors(_vector(tensor, _CHANNEL_AXIS, tile.channel_vector), columns=1, adjacent_columns=False)
    columns = _vector(tensor, _COLUMN_AXIS, min(patch_width, ALIGNMENT // tensor.itemsize))
    return Vectors(channels=1, columns=columns, adjacent_columns=tensor.strides[_COLUMN_AXIS] == 1)


def _launch(kernel: Any, tile: PatchTile, covered: Shape, gpu: Gpu, **tensors: Buffer) -> tuple[Launch, int]:
    images, channels, height, width = covered
    down, across = cdiv(height, tile.rows), cdiv(width, tile.columns)
    patch_count, channel_tiles = images * down * across, cdiv(channels, tile.channels)
    tile_count = cdiv(patch_count, tile.patches)
    iterations = iterations_per_program(
        tile_count, channel_tiles, sm_count=gpu.sm_count, resident=range(3, 13)
    )
    partial_count = cdiv(tile_count, iterations)
    arguments: dict[str, Any] = dict(
        sizes=unspecialized.encode(
            PatchSizes(channels, patch_count, iterations * tile.patches, partial_count)
        ),
        divisors=unspecialized.encode(PatchDivisors(*map(Divisor.of, (channel_tiles, across, down)))),
        TILE=tile,
    )
    for name, tensor in tensors.items():
        arguments[f"{name}_geometry"] = unspecialized.encode(Geometry(*tensor.shape[2:], *tensor.strides))
        arguments[name.upper()] = _vectors(tensor, tile, tile.columns * (2 if name == "x" else 1))
    launch = Launch.of(kernel, programs=partial_count * channel_tiles, warps=_WARPS, arguments=arguments)
    return launch, partial_count
