"""Softmax's forward: `y = exp(x - peak) / sum(exp(x - peak))`, where `peak` is the pixel's largest value.

Channels beyond the last are loaded as -inf, so that they add nothing to the sum. Normally the masked load
itself supplies that value, because a `tl.where` on each load's result would make ptxas wait for one load
before it issues the next. The flat path has only one tile, and does use `tl.where`, after rearranging it.

NaN needs no care. Whatever the maximum makes of it, it gets into the sum, as does the NaN of `inf - inf`. The
whole pixel is then NaN, as in torch.
"""

import triton
import triton.language as tl

from ... import tiles, unspecialized
from ...annotations import Int, Pointer, Tile
from ...division import Divisor
from ...matrix import Strides
from ..arguments import SoftmaxSizes
from . import sweeps
from .grid import program_tiles
from .operands import PixelTile, SoftmaxOperand, load, operand, store


@triton.jit
def _weight(score: Tile, peak: Tile, y_pointer: Pointer) -> Tile:
    """Return `exp(score - peak)`, or 256 times that for a half output. The sum then cancels the 256."""
    if y_pointer.dtype.element_ty.primitive_bitwidth == 16:
        # This is two instructions, a multiply-add and `tl.exp2`, where `tl.exp` is five. But `tl.exp2` gives
        # 0 for results below 2^-126. bfloat16 goes down to 2^-133, and adding 8 to the exponent keeps all of
        # that range.
        weight = tl.exp2((score - peak) * tiles.LOG2_E + 8)
    else:
        weight = tl.exp(score - peak)
    return weight


@triton.jit
def _softmax_in_registers(
    x: SoftmaxOperand,
    y: SoftmaxOperand,
    channel_count: Int,
    TILE: tl.constexpr,
    ALGORITHM: tl.constexpr,
    X: tl.constexpr,
    Y: tl.constexpr,
) -> None:
    """Load all channels, as a tuple of tiles, and keep them until the result is stored."""
    TILE_COUNT: tl.constexpr = ALGORITHM.register_tiles
    channel_tiles = sweeps.channel_tiles(0, channel_count, TILE, TILE_COUNT)
    scores = [load(x, channels, TILE, ALGORITHM, X, other=float("-inf")) for channels in channel_tiles]
    peak = sweeps.pixel_max(scores)

    weights = [_weight(score, peak, y.pointer) for score in scores]
    weights = sweeps.skip_flat_padding(weights, channel_tiles[0], ALGORITHM)
    scale = 1 / sweeps.pixel_sum(weights)

    for i in tl.static_range(TILE_COUNT):
        store(y, channel_tiles[i], weights[i] * scale, TILE, ALGORITHM, Y)


@triton.jit
def _softmax_in_two_sweeps(
    x: SoftmaxOperand,
    y: SoftmaxOperand,
    channel_count: Int,
    TILE: tl.constexpr,
    ALGORITHM: tl.constexpr,
    X: tl.constexpr,
    Y: tl.constexpr,
) -> None:
    """Find the maximum and the sum together in one sweep over x, and write the result in a second."""
    peak, total = sweeps.peak_and_total(x, channel_count, TILE, ALGORITHM, X)
    scale = 1 / total

    for tile_start in range(0, channel_count, TILE.channels):
        channels = tiles.channels_at(tile_start, channel_count, TILE)
        weight = tl.exp(load(x, channels, TILE, ALGORITHM, X) - peak)
        store(y, channels, weight * scale, TILE, ALGORITHM, Y)


@triton.jit
def forward_kernel(
    x_pointer: Pointer,
    y_pointer: Pointer,
    sizes: SoftmaxSizes,
    plane_size: Divisor,
    x_strides: Strides,
    y_strides: Strides,
    TILE: tl.constexpr,
    ALGORITHM: tl.constexpr,
    X: tl.constexpr,
    Y: tl.constexpr,
) -> None:
    """A program owns all channels of some pixels. It reads them once if they fit in registers, else twice."""
    program = program_tiles(sizes, TILE, ALGORITHM)
    plane_size = unspecialized.decode_divisor(plane_size, TILE.int64_offsets)
    # `disable_licm`: values that the compiler hoisted out of the loop would occupy registers throughout.
    for iteration in tl.range(0, program.iterations, disable_licm=True):
        tile_index = program.first_tile + iteration
        pixels, _ = tiles.pixels_at(tile_index, program.pixel_count, plane_size, TILE)
        at = PixelTile(pixels, tile_index, program.pixel_count)
        x = operand(x_pointer, x_strides, at, TILE)
        y = operand(y_pointer, y_strides, at, TILE, default_strides=x_strides)
        if ALGORITHM.register_tiles > 0:
            _softmax_in_registers(x, y, program.channel_count, TILE, ALGORITHM, X, Y)
        else:
            _softmax_in_two_sweeps(x, y, program.channel_count, TILE, ALGORITHM, X, Y)
