"""Chooses the patch, the tile and the grid. `arguments.py` explains patches.

A program owns a tile's channels and a range of patches, and loops over that range a tile at a time.

    channels_last   A thread takes a vector of channels, and its patch is one window wide. Neighbouring
                    threads take the next channels, and then the next patch.
    NCHW            A warp takes 32 consecutive patches of one channel. A patch is as wide as a vector, so
                    that each thread loads and stores whole vectors wherever the rows are aligned.

For half tensors the patches are, in rows by columns of windows:

                                  forward, size 3   otherwise
    channels_last                 4 x 1             1 x 1
    NCHW, rows of 112 inputs      2 x 8             1 x 8
    NCHW, rows of 56              4 x 4             1 x 4
    NCHW, rows of 28              4 x 1             4 x 1, or 2 x 2 for size 2
    NCHW, rows of 147             4 x 1             4 x 1
"""

import math
from typing import Any, NamedTuple

import torch

from ..._gpu import Gpu
from ..._norm_arguments import PoolWindow
from ..._plan_tools import cdiv, iterations_per_program
from ..._schedule import ALIGNMENT, Buffer, dense_strides
from .. import unspecialized
from ..division import Divisor
from ..matrix import CHANNELS, VECTOR, PixelMatrix
from ..planning import RESIDENT_WARPS, Launch, channels_last_tile_width, needs_int64
from . import kernels
from .arguments import Geometry, PatchAccess, PatchDivisors, PatchSizes, PatchTile

_WARPS = 4
_THREADS = 32 * _WARPS
_RESIDENT = RESIDENT_WARPS // _WARPS  # the programs on an SM
_CHANNEL_AXIS, _COLUMN_AXIS = 1, 3
# A thread loads the inputs of at least this many outputs together. That keeps enough bytes in flight, and
# spreads the cost of finding a patch and its addresses, which is about 60 instructions.
_MIN_OUTPUTS = 4
# Forward normalises the halo too. With windows of size 3, a patch of one window does that to 9 inputs for
# each output. A column of this many does it to 6.75, which leaves a half output under 7 instructions a byte.
_SHARING_ROWS = 4
_MAX_WINDOWS = 16  # in a patch. Its code is unrolled, and one of this size takes seconds to compile.


class _Grid(NamedTuple):
    """The tiles of a launch."""

    channel_count: int
    channel_tiles: int
    patches_down: int  # an image
    patches_across: int
    patch_count: int  # in each channel
    patch_tiles: int


class Sweep(NamedTuple):
    launch: Launch
    partial_count: int  # how many programs share a channel


def plan_forward(x: Buffer, y: Buffer, window: PoolWindow, gpu: Gpu) -> Launch:
    tile = _smallest_tile(x, y, window, int64_offsets=_needs_int64(x, y))
    if window.size == 3:
        tile = tile._replace(rows=min(_SHARING_ROWS, _MAX_WINDOWS // tile.columns))
        grid = _grid(tile, *y.shape)
        if 2 * grid.patch_tiles * grid.channel_tiles < gpu.sm_count:  # Over half of the SMs would be idle.
            tile = tile._replace(rows=max(_SHARING_ROWS // 2, tile.rows_per_step))
    operands = _operand("x", x, tile, scale=2, halo=(tile.padding, tile.overhang)) | _operand(
        "y", y, tile, scale=1
    )
    return _sweep(
        kernels.forward_kernel, tile, _grid(tile, *y.shape), gpu, operands, resident=_RESIDENT
    ).launch


def plan_gradient(like_x: Buffer, grad_output: Buffer, window: PoolWindow, gpu: Gpu) -> Sweep:
    """Plan the launch of either sweep. Both divide the work alike, so that the second can start in L2."""
    layout = torch.channels_last if _is_channels_last(like_x) else torch.contiguous_format
    like_y = grad_output._replace(strides=dense_strides(grad_output.shape, layout))  # for the winners
    tile = _smallest_tile(like_x, like_y, window, int64_offsets=_needs_int64(like_x, like_y, grad_output))
    # The patches must cover every input, even a last row that is in no window.
    images, channels, height, width = like_x.shape
    grid = _grid(tile, images, channels, rows=cdiv(height, 2), columns=cdiv(width, 2))
    # If windows reach down and to the right, those that reach into a patch lie above it and to its left.
    halo = tile.overhang, tile.padding
    operands = (
        _operand("x", like_x, tile, scale=2)
        | _operand("y", like_y, tile, scale=1, halo=halo)
        | _operand("grad", grad_output, tile, scale=1, halo=halo)
    )
    # Four windows and four factors for each of 8 channels take up to 168 registers, which is a program fewer.
    resident = _RESIDENT - 1 if any(halo) and tile.channel_vector == VECTOR else _RESIDENT
    return _sweep(kernels.gradient_kernel, tile, grid, gpu, operands, resident=resident)


def _is_channels_last(x: Buffer) -> bool:
    return PixelMatrix.of(x.shape, x.strides).access.contiguous_axis == CHANNELS


def _needs_int64(*tensors: Buffer) -> bool:
    """A patch's corner may lie one column beyond the tensor."""
    return needs_int64(
        *(
            PixelMatrix.of(each.shape, each.strides).max_offset + each.strides[_COLUMN_AXIS]
            for each in tensors
        )
    )


def _smallest_tile(x: Buffer, y: Buffer, window: PoolWindow, *, int64_offsets: bool) -> PatchTile:
    """Give each thread the smallest patch that has whole vectors and `_MIN_OUTPUTS`."""
    channels_last = _is_channels_last(x)
    if channels_last:
        channel_vector = _aligned_vector(x, _CHANNEL_AXIS, longest=ALIGNMENT // x.itemsize)
        channels, columns = channels_last_tile_width(x.shape[1]), 1
    else:
        channel_vector, channels = 1, _WARPS
        columns = max(
            _aligned_vector(x, _COLUMN_AXIS, longest=ALIGNMENT // x.itemsize) // 2,
            _aligned_vector(y, _COLUMN_AXIS, longest=ALIGNMENT // y.itemsize),
        )
        # Windows of size 3 take seconds to compile, and a stem sees every image size. So all rows that are
        # not whole vectors share one variant, which gives up accesses of 4 and 8 bytes.
        if window.size == 3 and x.shape[_COLUMN_AXIS] * x.itemsize % ALIGNMENT:
            columns = 1
    rows = cdiv(_MIN_OUTPUTS, columns * channel_vector)
    return PatchTile(
        size=window.size,
        padding=window.padding,
        overhang=max(window.size - window.padding - 2, 0),
        rows=rows,
        columns=columns,
        rows_per_step=rows,
        channels_last=channels_last,
        channel_vector=channel_vector,
        channels=channels,
        patches=_THREADS * channel_vector // channels,
        threads=_THREADS,
        int64_offsets=int64_offsets,
    )


def _aligned_vector(tensor: Buffer, axis: int, *, longest: int) -> int:
    """Return the elements of the longest vector along `axis` that is aligned everywhere in the tensor."""
    if tensor.strides[axis] != 1:
        return 1
    other_strides = (tensor.strides[other] for other in range(4) if other != axis and tensor.shape[other] > 1)
    return math.gcd(longest, tensor.shape[axis], *other_strides)


def _operand(
    name: str, tensor: Buffer, tile: PatchTile, *, scale: int, halo: tuple[int, int] = (0, 0)
) -> dict[str, Any]:
    """Return the two arguments that describe a tensor, which has `scale` rows and columns for each window."""
    rows, columns = scale * tile.rows, scale * tile.columns
    is_narrow = tile.channels_last or (tile.size == 3 and tile.columns == 1)
    longest_in_row = 1 if is_narrow else min(columns, ALIGNMENT // tensor.itemsize)
    access = PatchAccess(
        rows,
        columns,
        *halo,
        channel_vector=_aligned_vector(tensor, _CHANNEL_AXIS, longest=tile.channel_vector),
        column_vector=_aligned_vector(tensor, _COLUMN_AXIS, longest=longest_in_row),
        adjacent_columns=not tile.channels_last and tensor.strides[_COLUMN_AXIS] == 1,
    )
    geometry = Geometry(*tensor.shape[2:], *tensor.strides)
    return {f"{name}_geometry": unspecialized.encode(geometry), f"{name.upper()}_ACCESS": access}


def _grid(tile: PatchTile, images: int, channels: int, rows: int, columns: int) -> _Grid:
    """Cover planes that have this many rows and columns of windows."""
    down, across = cdiv(rows, tile.rows), cdiv(columns, tile.columns)
    return _Grid(
        channel_count=channels,
        channel_tiles=cdiv(channels, tile.channels),
        patches_down=down,
        patches_across=across,
        patch_count=images * down * across,
        patch_tiles=cdiv(images * down * across, tile.patches),
    )


def _sweep(
    kernel: Any, tile: PatchTile, grid: _Grid, gpu: Gpu, operands: dict[str, Any], *, resident: int
) -> Sweep:
    """Split each tile of channels over programs, so as to fill the GPU."""
    iterations = iterations_per_program(
        grid.patch_tiles,
        loops=grid.channel_tiles,
        sm_count=gpu.sm_count,
        resident=range(resident, 3 * resident + 1),  # More fit if the compiled kernel takes few registers.
    )
    sizes = PatchSizes(
        channel_count=grid.channel_count,
        patch_count=grid.patch_count,
        patches_per_program=iterations * tile.patches,
        partial_count=cdiv(grid.patch_tiles, iterations),
    )
    divisors = PatchDivisors(
        channel_tiles=Divisor.of(grid.channel_tiles),
        patches_across=Divisor.of(grid.patches_across),
        patches_down=Divisor.of(grid.patches_down),
    )
    arguments = dict(
        operands, sizes=unspecialized.encode(sizes), divisors=unspecialized.encode(divisors), TILE=tile
    )
    launch = Launch.of(
        kernel,
        programs=sizes.partial_count * grid.channel_tiles,
        warps=_WARPS,
        arguments=arguments,
    )
    return Sweep(launch, sizes.partial_count)
