"""Loads what the logits are compared with: each pixel's label, and each class's weight."""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import tiles
from ...annotations import Float, Indices, Int, Mask, Pointer, Tile
from ...division import Divisor, divide
from ...matrix import Strides
from ...tiles import Channels, Pixels


class Labels(NamedTuple):
    """The labels of a tile's pixels. Each field has one entry for each."""

    number: Indices  # It may be anything if the pixel is ignored or the label is invalid.
    counts: Mask  # whether the pixel is inside the tensor, and not ignored
    is_invalid: Mask  # whether it counts, although its label is no class
    weight: Tile  # of the label's class: 0 if the pixel does not count, and NaN if the label is invalid


class Smoothing(NamedTuple):
    """The shares, before the classes' weights."""

    of_label: Float  # `1 - smoothing`
    of_each: Float  # `smoothing / C`
    class_weights: Float  # their sum, or C


@triton.jit
def pixel_offsets(strides: Strides, pixels: Pixels, plane_size: Divisor, TILE: tl.constexpr) -> Indices:
    """Return the offset of each pixel's channel 0, for an access of one element a pixel.

    Such an access is not vectorized, so one variant serves all strides. A warp's 32 labels still fill two
    whole cache lines.
    """
    strides = tiles.decode_strides(strides, TILE.int64_offsets)
    image, _ = divide(pixels.number, plane_size)
    return pixels.number * strides.pixel + image * strides.image_gap


@triton.jit
def check_labels(
    label: Indices,
    pixels: Pixels,
    ignore_index: Int,
    weight_pointer: Pointer,
    channel_count: Int,
    ACCUMULATOR: tl.constexpr,
) -> Labels:
    """The labels are compared in all their 64 bits, and only a valid one is ever used in an address."""
    counts = pixels.mask & (label != ignore_index)
    is_class = label.to(tl.uint64) < channel_count.to(tl.uint64)  # A negative label becomes huge.
    number = label.to(channel_count.dtype)
    if weight_pointer is None:
        weight = tl.where(counts, 1.0, 0.0).to(ACCUMULATOR)
    else:
        weight = tl.load(weight_pointer + number, counts & is_class, other=0.0).to(ACCUMULATOR)
    is_invalid = counts & ~is_class
    return Labels(number, counts, is_invalid, weight=tl.where(is_invalid, float("nan"), weight))


@triton.jit
def class_weights(weight_pointer: Pointer, channels: Channels, ACCUMULATOR: tl.constexpr) -> Tile:
    """Return the weights of a tile's classes as a column, with 0 beyond the last class."""
    channels = Channels(*channels)
    if weight_pointer is None:
        weight = tl.where(channels.mask, 1.0, 0.0)
    else:
        weight = tl.load(weight_pointer + channels.number, channels.mask, other=0.0)
    return weight.to(ACCUMULATOR)[:, None]


@triton.jit
def smoothing_shares(
    smoothing: Float,
    weight_pointer: Pointer,
    channel_count: Int,
    ACCUMULATOR: tl.constexpr,
    SMOOTHS: tl.constexpr,
) -> Smoothing:
    total = channel_count.to(ACCUMULATOR)
    if SMOOTHS and weight_pointer is not None:
        STEP: tl.constexpr = 256  # one load for most models, and at most two for each thread
        sums = tl.zeros((STEP,), ACCUMULATOR)
        for start in range(0, channel_count, STEP):
            channel = start + tl.arange(0, STEP)
            sums += tl.load(weight_pointer + channel, channel < channel_count, other=0.0).to(ACCUMULATOR)
        total = tl.sum(sums)
    amount = tl.full((), smoothing, ACCUMULATOR)
    return Smoothing(of_label=1 - amount, of_each=amount / channel_count, class_weights=total)


@triton.jit
def exponentials(scores: Tile, peak: Tile) -> Tile:
    """Return `exp(scores - peak)` in three instructions. Results below 2^-126 are 0 in float32."""
    return tl.exp2((scores - peak) * tiles.LOG2_E)
