"""Cross-entropy's backward: `grad_input = grad * (softmax(x) * sum(share) - share)`.

An ignored pixel takes the same arithmetic with `grad = 0`. So a NaN in its softmax stays, as in torch.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import tiles, unspecialized
from ...annotations import Float, Indices, Pointer, Tile
from ...division import Divisor
from ...matrix import Strides
from ...softmax.arguments import SoftmaxSizes
from ...softmax.kernels import sweeps
from ...softmax.kernels.grid import program_tiles
from ...softmax.kernels.operands import PixelTile, load, operand, store
from ...tiles import Channels
from . import targets
from .targets import Labels, Smoothing, pixel_offsets


class _Shares(NamedTuple):
    """Each pixel's shares, times its `grad`. The shapes are `[1, pixels]`."""

    label: Indices
    of_label: Tile
    of_each: Tile  # before the class's weight
    scale: Tile  # all shares, over the softmax's total


@triton.jit
def _pixel_shares(
    grad: Tile, total_weight: Float, total: Tile, labels: Labels, smoothing: Smoothing, SMOOTHS: tl.constexpr
) -> _Shares:
    # One division serves the mean and the softmax. It also keeps ptxas from waiting early for its operands.
    unit = tl.where(labels.counts, grad / (total_weight * total), 0.0)
    of_label, of_each = unit * labels.weight, unit * smoothing.of_each
    scale = of_label
    if SMOOTHS:
        of_label *= smoothing.of_label
        scale = of_label + of_each * smoothing.class_weights
    scale += 0 * total  # It keeps a NaN, also in an ignored pixel.
    return _Shares(
        labels.number[None, :], (of_label * total)[None, :], (of_each * total)[None, :], scale[None, :]
    )


@triton.jit
def _gradient(
    exponentials: Tile, channels: Channels, shares: _Shares, weight_pointer: Pointer, SMOOTHS: tl.constexpr
) -> Tile:
    channels = Channels(*channels)
    share = tl.where(channels.number[:, None] == shares.label, shares.of_label, 0.0)
    if SMOOTHS:
        share += shares.of_each * targets.class_weights(weight_pointer, channels, share.dtype)
    return exponentials * shares.scale - share


@triton.jit(do_not_specialize=["ignore_index"])
def backward_kernel(
    grad_pointer: Pointer,
    x_pointer: Pointer,
    labels_pointer: Pointer,
    weight_pointer: Pointer,
    total_weight_pointer: Pointer,
    grad_input_pointer: Pointer,
    ignore_index: tl.int64,
    smoothing: tl.float64,
    sizes: SoftmaxSizes,
    plane_size: Divisor,
    grad_strides: Strides,
    x_strides: Strides,
    label_strides: Strides,
    grad_input_strides: Strides,
    TILE: tl.constexpr,
    ALGORITHM: tl.constexpr,
    X: tl.constexpr,
    GRAD_INPUT: tl.constexpr,
    SMOOTHS: tl.constexpr,
) -> None:
    """A program owns all channels of some pixels. It reads them once if they fit in registers, else twice.

    `grad_strides` is None if one `grad` serves all pixels. `total_weight` is given for a mean.
    """
    ACCUMULATOR: tl.constexpr = tl.float64 if x_pointer.dtype.element_ty == tl.float64 else tl.float32
    TILE_COUNT: tl.constexpr = ALGORITHM.register_tiles
    program = program_tiles(sizes, TILE, ALGORITHM)
    channel_count = program.channel_count
    plane_size = unspecialized.decode_divisor(plane_size, TILE.int64_offsets)
    smoothed = targets.smoothing_shares(smoothing, weight_pointer, channel_count, ACCUMULATOR, SMOOTHS)
    for iteration in tl.range(0, program.iterations, disable_licm=True):  # as in softmax
        tile_index = program.first_tile + iteration
        pixels, _ = tiles.pixels_at(tile_index, program.pixel_count, plane_size, TILE)
        at = PixelTile(pixels, tile_index, program.pixel_count)
        x = operand(x_pointer, x_strides, at, TILE)
        grad_input = operand(grad_input_pointer, grad_input_strides, at, TILE, default_strides=x_strides)

        # All loads come before the first use of any, so that they are in flight together.
        if TILE_COUNT > 0:
            channel_tiles = sweeps.channel_tiles(0, channel_count, TILE, TILE_COUNT)
            scores = [load(x, each, TILE, ALGORITHM, X, other=float("-inf")) for each in channel_tiles]
        label = tl.load(
            labels_pointer + pixel_offsets(label_strides, pixels, plane_size, TILE), pixels.mask, other=0
        )
        if grad_strides is None:
            grad = tl.load(grad_pointer).to(ACCUMULATOR)
        else:
            where = pixel_offsets(grad_strides, pixels, plane_size, TILE)
            grad = tl.load(grad_pointer + where, pixels.mask, other=0.0).to(ACCUMULATOR)
        total_weight = 1.0 if total_weight_pointer is None else tl.load(total_weight_pointer)
        # ptxas would otherwise wait for the labels, and then for their weights, before it loads the logits.
        if weight_pointer is not None:
            tl.debug_barrier()
        if TILE_COUNT > 0:
            peak = sweeps.pixel_max(scores)
            exponentials = [targets.exponentials(score, peak) for score in scores]
            exponentials = sweeps.skip_flat_padding(exponentials, channel_tiles[0], ALGORITHM)
            total = sweeps.pixel_sum(exponentials)
        else:
            peak, total = sweeps.peak_and_total(x, channel_count, TILE, ALGORITHM, X)

        labels = targets.check_labels(label, pixels, ignore_index, weight_pointer, channel_count, ACCUMULATOR)
        shares = _pixel_shares(grad, total_weight, tl.ravel(total), labels, smoothed, SMOOTHS)
        if TILE_COUNT > 0:
            for i in tl.static_range(TILE_COUNT):
                tile = _gradient(exponentials[i], channel_tiles[i], shares, weight_pointer, SMOOTHS)
                store(grad_input, channel_tiles[i], tile, TILE, ALGORITHM, GRAD_INPUT)
        else:
            for tile_start in range(0, channel_count, TILE.channels):
                channels = tiles.channels_at(tile_start, channel_count, TILE)
                exponential = targets.exponentials(load(x, channels, TILE, ALGORITHM, X), peak)
                tile = _gradient(exponential, channels, shares, weight_pointer, SMOOTHS)
                store(grad_input, channels, tile, TILE, ALGORITHM, GRAD_INPUT)
