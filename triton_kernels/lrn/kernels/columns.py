"""One tensor as a program of `grouped.py` or `long_window.py` sees it: all channels of its pixels."""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import tiles
from ...annotations import Int, Pointer, Tile
from ...channel_loop import Region
from ...matrix import Strides
from ...tiles import Channels, Pixels


class PixelColumns(NamedTuple):
    """Some columns of a tensor's `[channels, pixels]` matrix. A column is one pixel.

    They hold every channel, because windows extend beyond the range of channels that the program writes.
    """

    pointer: Pointer
    strides: Strides  # decoded
    channel_count: Int
    pixels: Pixels


@triton.jit
def columns_of(pointer: Pointer, strides: Strides, region: Region, TILE: tl.constexpr) -> PixelColumns:
    strides = tiles.decode_strides(strides, TILE.int64_offsets)
    return PixelColumns(pointer, strides, region.channel_count, region.pixels)


@triton.jit
def load_first_channel(columns: PixelColumns, ACCESS: tl.constexpr) -> Tile:
    """Return channel 0 as `[1, pixels]`, for `keep_first`."""
    channel = tl.arange(0, 1)
    only_first = Channels(number=channel, mask=channel == 0)
    return tiles.load(columns.pointer, columns.strides, only_first, columns.pixels, ACCESS)
