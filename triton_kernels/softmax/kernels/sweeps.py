"""Finds each pixel's `peak`, its largest score, and its `total`, the sum of `exp(score - peak)`.

Results for each pixel have the shape `[1, pixels]`, so that they broadcast over a tile.

Where all channels fit in registers, they are a tuple of tiles. `pixel_max` and `pixel_sum` first combine the
tiles element by element, so each needs only one reduction.
"""

import triton
import triton.language as tl

from ... import tiles
from ...annotations import Fields, Int, Tile, Tiles
from ...tiles import Channels
from .operands import SoftmaxOperand, load


@triton.jit
def channel_tiles(first: Int, channel_count: Int, TILE: tl.constexpr, TILE_COUNT: tl.constexpr) -> Fields:
    """Return the `Channels` of consecutive tiles."""
    result = ()
    for i in tl.static_range(TILE_COUNT):
        channels = tiles.channels_at(first + i * TILE.channels, channel_count, TILE)
        result += (channels,)  # type: ignore[assignment]
    return result


@triton.jit
def pixel_max(values: Tiles) -> Tile:
    highest = values[0]
    for i in tl.static_range(1, len(values)):
        highest = tl.maximum(highest, values[i])
    return tl.max(highest, 0)[None, :]


@triton.jit
def pixel_sum(values: Tiles) -> Tile:
    total = values[0]
    for i in tl.static_range(1, len(values)):
        total += values[i]
    return tl.sum(total, 0)[None, :]


@triton.jit
def skip_flat_padding(exponentials: Tiles, channels: Channels, ALGORITHM: tl.constexpr) -> Tiles:
    """The flat path has one tile, padded to a power of two of channels, whose padding is `exp(-inf)`.

    That is zero already. Setting it to a constant zero lets the compiler skip the `exp`.
    """
    if ALGORITHM.flat_channels > 0:
        channels = Channels(*channels)
        exponentials = [tl.where(channels.mask[:, None], exponentials[0], 0.0)]
    return exponentials


@triton.jit
def peak_and_total(
    x: SoftmaxOperand, channel_count: Int, TILE: tl.constexpr, ALGORITHM: tl.constexpr, X: tl.constexpr
) -> "tuple[Tile, Tile]":
    """Find both in one sweep over x, a tile at a time.

    This is "online" softmax. Each element of the tile keeps the `highest` score that it has seen, and the
    `total` of `exp(score - highest)` so far. A new highest score rescales the total, and adds its `exp(0)`:

        score     highest   total
        1         1         1
        0         1         1 + exp(-1)
        3         3         (1 + exp(-1)) * exp(-2) + 1

    Either way the exponent is `-abs(score - highest)`, so each score takes a single `exp`.
    """
    total = tiles.zeros(x.pointer, TILE.channels, TILE.pixels)
    highest = total - float("inf")
    for tile_start in range(0, channel_count, TILE.channels):
        channels = tiles.channels_at(tile_start, channel_count, TILE)
        score = load(x, channels, TILE, ALGORITHM, X, other=float("-inf"))
        is_new_highest = score > highest
        # A score of -inf adds nothing. If `highest` is -inf too, their difference would be NaN.
        decay = tl.where(score == float("-inf"), 0.0, tl.exp(-tl.abs(score - highest)))
        total = tl.where(is_new_highest, total * decay + 1, total + decay)
        highest = tl.where(is_new_highest, score, highest)

    # Merge each pixel's totals, rescaled to their common maximum.
    peak = tl.max(highest, 0)[None, :]
    # Without the `where`, the product and the sum's first addition would become one fused multiply-add. Lanes
    # that hold copies of the result would then round differently, and store those to one address.
    rescaled = tl.where(total == 0, 0.0, total * tl.exp(highest - peak))
    return peak, tl.sum(rescaled, 0)[None, :]
