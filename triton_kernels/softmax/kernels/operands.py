"""Loads and stores for softmax's algorithms, which need not know whether a tensor takes the flat path.

Only channels_last tensors ever take it. An NCHW tensor in the same launch is accessed as usual.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import tiles
from ...annotations import Fields, Int, Pointer, Tile
from ...matrix import Strides
from ...tiles import Channels, Pixels
from . import flat


class PixelTile(NamedTuple):
    """The pixels of one iteration."""

    pixels: Pixels
    # The flat path finds the same pixels from these two.
    tile_index: Int
    pixel_count: Int  # of the whole tensor


class SoftmaxOperand(NamedTuple):
    """One tensor, at the pixels of one iteration."""

    pointer: Pointer
    strides: Strides  # decoded
    at: PixelTile


@triton.jit
def operand(
    pointer: Pointer, strides: Strides, at: PixelTile, TILE: tl.constexpr, default_strides: Fields = None
) -> SoftmaxOperand:
    """`strides` is None for a tensor that is laid out like the kernel's first, and so shares its offsets."""
    decoded = tiles.decode_strides(default_strides if strides is None else strides, TILE.int64_offsets)
    return SoftmaxOperand(pointer, decoded, at)


@triton.jit
def load(
    tensor: SoftmaxOperand,
    channels: Channels,
    TILE: tl.constexpr,
    ALGORITHM: tl.constexpr,
    ACCESS: tl.constexpr,
    other: Tile = 0.0,
) -> Tile:
    """Load a tile in the accumulator type, with `other` beyond the last channel."""
    pointer, strides, at = tensor
    channels = Channels(
        *channels
    )  # Triton 3.6 drops the fields' names inside a tuple that was grown with `+=`.
    if ALGORITHM.flat_channels > 0 and ACCESS.contiguous_axis == tiles.CHANNELS:
        tile = flat.load(pointer, at.tile_index, at.pixel_count, other, TILE, ALGORITHM)
    else:
        tile = tiles.to_accumulator(tiles.load_raw(pointer, strides, channels, at.pixels, ACCESS, other))
    return tile


@triton.jit
def store(
    tensor: SoftmaxOperand,
    channels: Channels,
    tile: Tile,
    TILE: tl.constexpr,
    ALGORITHM: tl.constexpr,
    ACCESS: tl.constexpr,
) -> None:
    pointer, strides, at = tensor
    channels = Channels(*channels)
    if ALGORITHM.flat_channels > 0 and ACCESS.contiguous_axis == tiles.CHANNELS:
        flat.store(pointer, at.tile_index, at.pixel_count, tile, TILE, C=ALGORITHM.flat_channels)
    else:
        tiles.store(pointer, strides, channels, at.pixels, tile, ACCESS)
