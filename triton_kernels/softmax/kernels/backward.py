"""Softmax's backward: `grad_input = y * (grad - dot)`, where `dot` is the pixel's `sum(grad * y)`.

Channels beyond the last are loaded as zero, so that they add nothing to `dot`.
"""

import triton
import triton.language as tl

from ... import tiles, unspecialized
from ...annotations import Int, Pointer
from ...division import Divisor
from ...matrix import Strides
from ..arguments import SoftmaxSizes
from . import sweeps
from .grid import program_tiles
from .operands import PixelTile, SoftmaxOperand, load, operand, store


@triton.jit
def _gradient_in_registers(
    grad: SoftmaxOperand,
    y: SoftmaxOperand,
    grad_input: SoftmaxOperand,
    channel_count: Int,
    TILE: tl.constexpr,
    ALGORITHM: tl.constexpr,
    GRAD: tl.constexpr,
    Y: tl.constexpr,
    GRAD_INPUT: tl.constexpr,
) -> None:
    """Load all channels of both inputs, as tuples of tiles, and keep them until the result is stored."""
    TILE_COUNT: tl.constexpr = ALGORITHM.register_tiles
    products = tiles.zeros(y.pointer, TILE.channels, TILE.pixels)
    channel_tiles = sweeps.channel_tiles(0, channel_count, TILE, TILE_COUNT)
    grads = [load(grad, channels, TILE, ALGORITHM, GRAD) for channels in channel_tiles]
    ys = [load(y, channels, TILE, ALGORITHM, Y) for channels in channel_tiles]

    for i in tl.static_range(TILE_COUNT):
        products += grads[i] * ys[i]
    dot = tl.sum(products, 0)[None, :]

    for i in tl.static_range(TILE_COUNT):
        store(grad_input, channel_tiles[i], ys[i] * (grads[i] - dot), TILE, ALGORITHM, GRAD_INPUT)


@triton.jit
def _gradient_in_two_sweeps(
    grad: SoftmaxOperand,
    y: SoftmaxOperand,
    grad_input: SoftmaxOperand,
    channel_count: Int,
    TILE: tl.constexpr,
    ALGORITHM: tl.constexpr,
    GRAD: tl.constexpr,
    Y: tl.constexpr,
    GRAD_INPUT: tl.constexpr,
) -> None:
    """Find `dot` in one sweep over both inputs, and write the result in a second."""
    products = tiles.zeros(y.pointer, TILE.channels, TILE.pixels)
    for tile_start in range(0, channel_count, TILE.channels):
        channels = tiles.channels_at(tile_start, channel_count, TILE)
        products += load(grad, channels, TILE, ALGORITHM, GRAD) * load(y, channels, TILE, ALGORITHM, Y)
    dot = tl.sum(products, 0)[None, :]

    for tile_start in range(0, channel_count, TILE.channels):
        channels = tiles.channels_at(tile_start, channel_count, TILE)
        centred = load(grad, channels, TILE, ALGORITHM, GRAD) - dot
        result = load(y, channels, TILE, ALGORITHM, Y) * centred
        store(grad_input, channels, result, TILE, ALGORITHM, GRAD_INPUT)


@triton.jit
def backward_kernel(
    grad_pointer: Pointer,
    y_pointer: Pointer,
    grad_input_pointer: Pointer,
    sizes: SoftmaxSizes,
    plane_size: Divisor,
    grad_strides: Strides,
    y_strides: Strides,
    grad_input_strides: Strides,
    TILE: tl.constexpr,
    ALGORITHM: tl.constexpr,
    GRAD: tl.constexpr,
    Y: tl.constexpr,
    GRAD_INPUT: tl.constexpr,
) -> None:
    """A program owns all channels of some pixels. It reads them once if they fit in registers, else twice."""
    program = program_tiles(sizes, TILE, ALGORITHM)
    channel_count = program.channel_count
    plane_size = unspecialized.decode_divisor(plane_size, TILE.int64_offsets)
    # `disable_licm`: values that the compiler hoisted out of the loop would occupy registers throughout.
    for iteration in tl.range(0, program.iterations, disable_licm=True):
        tile_index = program.first_tile + iteration
        pixels, _ = tiles.pixels_at(tile_index, program.pixel_count, plane_size, TILE)
        at = PixelTile(pixels, tile_index, program.pixel_count)
        grad = operand(grad_pointer, grad_strides, at, TILE)
        y = operand(y_pointer, y_strides, at, TILE, default_strides=grad_strides)
        grad_input = operand(grad_input_pointer, grad_input_strides, at, TILE, default_strides=grad_strides)
        if ALGORITHM.register_tiles > 0:
            _gradient_in_registers(grad, y, grad_input, channel_count, TILE, ALGORITHM, GRAD, Y, GRAD_INPUT)
        else:
            _gradient_in_two_sweeps(grad, y, grad_input, channel_count, TILE, ALGORITHM, GRAD, Y, GRAD_INPUT)
