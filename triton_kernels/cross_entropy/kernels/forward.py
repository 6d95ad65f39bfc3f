"""Cross-entropy's forward. It reads the logits once, however many classes there are.

With `peak` and `total` as in softmax, `-log(p[c]) = (peak - x[c]) + log(total)`. The loss is computed in that
form, and never from `peak + log(total)`, which would lose digits where the logits are far from zero.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ... import tiles, unspecialized
from ...annotations import Int, Pointer, Tile
from ...division import Divisor
from ...matrix import Strides
from ...softmax.arguments import SoftmaxSizes
from ...softmax.kernels import sweeps
from ...softmax.kernels.grid import program_tiles
from ...softmax.kernels.operands import PixelTile, SoftmaxOperand, load, operand
from ...tiles import Channels
from . import targets
from .targets import pixel_offsets

_LN_2 = tl.constexpr(math.log(2))
_MAX_FLOAT32, _MAX_FLOAT64 = tl.constexpr(3.4028234663852886e38), tl.constexpr(1.7976931348623157e308)


class _Sweep(NamedTuple):
    """What a sweep has found in the channels so far. The sums have a row for each of a tile's channels."""

    peak: Tile  # `[1, pixels]`
    total: Tile
    # These two are for label smoothing.
    gaps: Tile  # `sum(weight[c] * (peak - x[c]))`
    weights: Tile  # `sum(weight[c])`, as a column


@triton.jit
def _step(
    sweep: _Sweep,
    x: SoftmaxOperand,
    weight_pointer: Pointer,
    first_channel: Int,
    channel_count: Int,
    TILE: tl.constexpr,
    ALGORITHM: tl.constexpr,
    X: tl.constexpr,
    STEP_TILES: tl.constexpr,
    SMOOTHS: tl.constexpr,
) -> _Sweep:
    """Load `STEP_TILES` tiles together, and add them to the sweep."""
    old_peak, total, gaps, weights = sweep
    channel_tiles = sweeps.channel_tiles(first_channel, channel_count, TILE, STEP_TILES)
    if SMOOTHS:
        step_weights = [targets.class_weights(weight_pointer, each, total.dtype) for each in channel_tiles]
    scores = [load(x, channels, TILE, ALGORITHM, X, other=float("-inf")) for channels in channel_tiles]
    peak = sweeps.pixel_max(scores)
    if ALGORITHM.register_tiles == 0:
        # Earlier steps measured from their own peak. If it rises, so does the gap of each of their classes.
        peak = tl.maximum(peak, old_peak)
        total *= targets.exponentials(old_peak, peak)
        gaps += tl.where(first_channel > 0, weights * (peak - old_peak), 0.0)

    exponentials = [targets.exponentials(score, peak) for score in scores]
    exponentials = sweeps.skip_flat_padding(exponentials, channel_tiles[0], ALGORITHM)
    for i in tl.static_range(STEP_TILES):
        total = exponentials[0] if i == 0 and ALGORITHM.register_tiles > 0 else total + exponentials[i]
        if SMOOTHS:
            channels = Channels(*channel_tiles[i])
            gaps += step_weights[i] * tl.where(channels.mask[:, None], peak - scores[i], 0.0)
            weights += step_weights[i]
    return _Sweep(peak, total, gaps, weights)


@triton.jit
def _sweep(
    x: SoftmaxOperand,
    weight_pointer: Pointer,
    channel_count: Int,
    TILE: tl.constexpr,
    ALGORITHM: tl.constexpr,
    X: tl.constexpr,
    STEP_TILES: tl.constexpr,
    SMOOTHS: tl.constexpr,
) -> _Sweep:
    """Take all channels: in one step if they fit in registers, and otherwise in a loop."""
    zeros = tiles.zeros(x.pointer, TILE.channels, TILE.pixels)
    # The peak starts finite. If a whole step is -inf, `score - peak` is then -inf and not NaN.
    lowest = tiles.zeros(x.pointer, 1, TILE.pixels) - (
        _MAX_FLOAT64 if zeros.dtype == tl.float64 else _MAX_FLOAT32
    )
    sweep = _Sweep(peak=lowest, total=zeros, gaps=zeros, weights=tiles.zeros(x.pointer, TILE.channels, 1))
    if ALGORITHM.register_tiles > 0:
        sweep = _step(sweep, x, weight_pointer, 0, channel_count, TILE, ALGORITHM, X, STEP_TILES, SMOOTHS)
    else:
        for first in range(0, channel_count, STEP_TILES * TILE.channels):
            sweep = _step(
                sweep, x, weight_pointer, first, channel_count, TILE, ALGORITHM, X, STEP_TILES, SMOOTHS
            )
    return sweep


@triton.jit
def _log(total: Tile, x_pointer: Pointer) -> Tile:
    """`tl.log` takes 25 instructions. The hardware's is off by up to 2e-7, too little for half to notice."""
    if x_pointer.dtype.element_ty.primitive_bitwidth == 16 and not tiles.INTERPRETED:
        ptx: tl.constexpr = "lg2.approx.ftz.f32 $0, $1;"
        result = tl.inline_asm_elementwise(ptx, "=f,f", [total], tl.float32, is_pure=True, pack=1) * _LN_2
    else:
        result = tl.log(total)
    return result


# Without `debug`, Triton drops assertions.
@triton.jit(debug=True, do_not_specialize=["ignore_index"])
def forward_kernel(
    x_pointer: Pointer,
    labels_pointer: Pointer,
    weight_pointer: Pointer,
    loss_pointer: Pointer,
    partials_pointer: Pointer,
    ignore_index: tl.int64,
    smoothing: tl.float64,
    sizes: SoftmaxSizes,
    plane_size: Divisor,
    x_strides: Strides,
    label_strides: Strides,
    TILE: tl.constexpr,
    ALGORITHM: tl.constexpr,
    X: tl.constexpr,
    STEP_TILES: tl.constexpr,
    SMOOTHS: tl.constexpr,
) -> None:
    """A program owns all channels of some pixels, and reads them and their labels once.

    It stores each pixel's loss, or else one partial: the sum of the losses, and that of the labels' weights.
    """
    ACCUMULATOR: tl.constexpr = tl.float64 if x_pointer.dtype.element_ty == tl.float64 else tl.float32
    program = program_tiles(sizes, TILE, ALGORITHM)
    channel_count = program.channel_count
    plane_size = unspecialized.decode_divisor(plane_size, TILE.int64_offsets)
    shares = targets.smoothing_shares(smoothing, weight_pointer, channel_count, ACCUMULATOR, SMOOTHS)
    losses = tl.arange(0, TILE.pixels).to(ACCUMULATOR) * 0
    weights, saw_invalid = losses, losses != 0
    for iteration in tl.range(0, program.iterations, disable_licm=True):  # as in softmax
        tile_index = program.first_tile + iteration
        pixels, _ = tiles.pixels_at(tile_index, program.pixel_count, plane_size, TILE)
        x = operand(x_pointer, x_strides, PixelTile(pixels, tile_index, program.pixel_count), TILE)
        label_pointers = labels_pointer + pixel_offsets(label_strides, pixels, plane_size, TILE)
        # The labels travel with a single step's logits. Through a loop they would only occupy registers.
        if ALGORITHM.register_tiles > 0:
            label = tl.load(label_pointers, pixels.mask, other=0)
        sweep = _sweep(x, weight_pointer, channel_count, TILE, ALGORITHM, X, STEP_TILES, SMOOTHS)
        if ALGORITHM.register_tiles == 0:
            label = tl.load(label_pointers, pixels.mask, other=0)
        labels = targets.check_labels(label, pixels, ignore_index, weight_pointer, channel_count, ACCUMULATOR)
        # The label's logit comes from the cache. Finding it in the tiles would take two instructions a logit.
        where = pixel_offsets(x_strides, pixels, plane_size, TILE) + labels.number * x.strides.channel
        label_score = tl.load(x_pointer + where, labels.counts & ~labels.is_invalid, other=0.0).to(
            ACCUMULATOR
        )

        log_total = _log(tl.sum(sweep.total, 0), x_pointer)
        loss = labels.weight * (tl.ravel(sweep.peak) - label_score + log_total)
        if SMOOTHS:
            of_all = tl.sum(sweep.gaps, 0) + shares.class_weights * log_total
            loss = shares.of_label * loss + shares.of_each * of_all
        loss = tl.where(labels.counts, loss, 0.0)
        if loss_pointer is not None:
            tl.store(loss_pointer + pixels.number, loss.to(loss_pointer.dtype.element_ty), pixels.mask)
        losses += loss
        weights += labels.weight
        saw_invalid |= labels.is_invalid

    if partials_pointer is not None:
        partial = partials_pointer + 2 * tl.program_id(0)
        tl.store(partial, tl.sum(losses))
        tl.store(partial + 1, tl.sum(weights))
    # A failure calls a function. Here at the end, no register has to be saved across that call.
    tl.device_assert(~saw_invalid, "cross_entropy: a label is outside 0..C-1 and is not ignore_index")
