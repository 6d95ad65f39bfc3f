"""Spreads *factors*, the per-channel values in an element's formula, over a tile.

A program works them out before its loop, for the channels in `Strip.factor_channel`. `per_column` turns those
into values for each column, also before the loop, and `per_element` into values for each element of one tile.
Only the padded views make either do any work. Both take any tuple of factors, and return unnamed tuples.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import tiles, unspecialized
from ...annotations import Indices, Int, Pointer, Tile, Tiles
from .addressing import TileLocation, padded_columns
from .strip import PADDED_COLUMN_MAJOR, PADDED_ROW_MAJOR, Strip


class Factors(NamedTuple):
    """Batch norm is `(x - mean) * scale + shift`."""

    mean: Tile
    scale: Tile
    shift: Tile


class ColumnFactors(NamedTuple):
    this_channel: Tiles  # the factors of each column
    next_channel: Tiles  # only for PADDED_COLUMN_MAJOR: those of the column after it


@triton.jit
def load_factors(weight: Pointer, bias: Pointer, channel: Indices, mean: Tile, invstd: Tile) -> Factors:
    scale = invstd if weight is None else invstd * tl.load(weight + channel).to(invstd.dtype)
    shift = tl.zeros_like(mean) if bias is None else tl.load(bias + channel).to(mean.dtype)
    return Factors(mean, scale, shift)


@triton.jit
def per_column(strip: Strip, factors: Tiles, TILE: tl.constexpr) -> ColumnFactors:
    if TILE.view == PADDED_ROW_MAJOR:
        # A column of padding has the same channel in every row, so it simply gets that channel's factors.
        index = padded_columns(strip, TILE, SPACING=1).factor_index
        this_channel = [tl.gather(factor, index, 0) for factor in factors]
        next_channel = this_channel
    elif TILE.view == PADDED_COLUMN_MAJOR:
        this_channel = [tl.gather(factor, tl.arange(0, TILE.columns), 0) for factor in factors]
        next_channel = [tl.gather(factor, tl.arange(0, TILE.columns) + 1, 0) for factor in factors]
    else:
        this_channel, next_channel = factors, factors
    return ColumnFactors(this_channel, next_channel)


@triton.jit
def load_slopes(slopes: Pointer, slope_stride: Int, strip: Strip, TILE: tl.constexpr) -> ColumnFactors:
    """Load PReLU's slopes, as a tuple of one factor. The encoded stride is 0 if one slope serves all."""
    stride = unspecialized.decode_int(slope_stride, TILE.int64_offsets)
    loaded = tiles.to_accumulator(tl.load(slopes + strip.factor_channel * stride))
    return per_column(strip, (loaded,), TILE)


@triton.jit
def per_element(factors: ColumnFactors, at: TileLocation, TILE: tl.constexpr) -> Tiles:
    """Return each factor in a shape that broadcasts over the tile.

    A 65x65 plane ends partway through a 16-byte vector. The rest of that vector belongs to the next channel,
    so it takes that channel's factors.
    """
    this_channel, next_channel = factors
    if TILE.view == PADDED_COLUMN_MAJOR:
        spread = ()
        for i in tl.static_range(len(this_channel)):
            spread += (tl.where(at.before_next_plane, this_channel[i][:, None], next_channel[i][:, None]),)
    else:
        spread = [factor[:, None] for factor in this_channel]
    return spread


@triton.jit
def ignoring_padding(factors: ColumnFactors) -> Tiles:
    """A cheaper `per_element` for a sweep that writes no tile. Its sums leave the padding out anyway."""
    return [factor[:, None] for factor in factors.this_channel]
