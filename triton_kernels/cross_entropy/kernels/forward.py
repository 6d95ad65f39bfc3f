"""Cross-entropy's forward. It reads the logits once, however many classes there are.

With `peak` and `total` as in softmax, `-log(p[c]) = (peak - x[c]) + log(total)`. The loss is computed in that
form, and never from `peak + log(total)`, which would lose digits where the logits are far from zero.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import tiles, unspecialized
from ...annotations import Indices, Int, Pointer, Tile
from ...division import Divisor
from ...matrix import Strides
from ...softmax.arguments import SoftmaxSizes
from ...softmax.kernels import sweeps
from ...softmax.kernels.grid import program_tiles
from ...softmax.kernels.operands import PixelTile, SoftmaxOperand, load, operand
from ...tiles import Channels
from . import targets


class _Terms(NamedTuple):
    """What a sweep finds for each pixel, with the shape `[1, pixels]`."""

    total: Tile
    label_gap: Tile  # `peak - x[label]`
    all_gaps: Tile  # `sum(weight[c] * (peak - x[c]))`, with label smoothing


@triton.jit
def _terms_in_registers(
    x: SoftmaxOperand,
    label: Indices,
    weight_pointer: Pointer,
    channel_count: Int,
    TILE: tl.constexpr,
    ALGORITHM: tl.constexpr,
    X: tl.constexpr,
    SMOOTHS: tl.constexpr,
) -> _Terms:
    TILE_COUNT: tl.constexpr = ALGORITHM.register_tiles
    channel_tiles = sweeps.all_channels(channel_count, TILE, ALGORITHM)
    scores = [load(x, channels, TILE, ALGORITHM, X, other=float("-inf")) for channels in channel_tiles]
    peak = sweeps.pixel_max(scores)
    exponentials = [targets.exponentials(score, peak) for score in scores]
    total = sweeps.pixel_sum(sweeps.skip_flat_padding(exponentials, channel_tiles, ALGORITHM))

    of_label = tiles.zeros(x.pointer, TILE.channels, TILE.pixels)
    gaps = of_label
    for i in tl.static_range(TILE_COUNT):
        channels = Channels(*channel_tiles[i])
        is_label = (channels.number[:, None] == label[None, :]) & channels.mask[:, None]
        of_label = tl.where(is_label, scores[i], of_label)
        if SMOOTHS:
            weight = targets.class_weights(weight_pointer, channels, peak.dtype)
            gaps += tl.where(channels.mask[:, None], weight * (peak - scores[i]), 0.0)
    return _Terms(total, label_gap=peak - tl.sum(of_label, 0)[None, :], all_gaps=tl.sum(gaps, 0)[None, :])


@triton.jit
def _terms_online(
    x: SoftmaxOperand,
    label: Indices,
    weight_pointer: Pointer,
    channel_count: Int,
    TILE: tl.constexpr,
    ALGORITHM: tl.constexpr,
    X: tl.constexpr,
    SMOOTHS: tl.constexpr,
) -> _Terms:
    """Take a tile at a time. The first one is full, since the channels did not fit in registers.

    The peak is not known until the end. So each element of the tile measures its `gaps` from the highest
    score that it has seen. When that rises, so does the gap of each class before, whose weights are `seen`.
    """
    state = sweeps.start_online(x.pointer, TILE)
    of_label = tiles.zeros(x.pointer, TILE.channels, TILE.pixels)
    gaps, seen = of_label, tiles.zeros(x.pointer, TILE.channels, 1)
    for tile_start in range(0, channel_count, TILE.channels):
        channels = tiles.channels_at(tile_start, channel_count, TILE)
        score = load(x, channels, TILE, ALGORITHM, X, other=float("-inf"))
        of_label = tl.where(channels.number[:, None] == label[None, :], score, of_label)
        if SMOOTHS:
            weight = targets.class_weights(weight_pointer, channels, score.dtype)
            rise = tl.where(tile_start > 0, seen * (score - state.highest), 0.0)
            gap = tl.where(score == float("-inf"), float("inf"), state.highest - score)
            gaps += tl.where(score > state.highest, rise, tl.where(channels.mask[:, None], weight * gap, 0.0))
            seen += weight
        state = sweeps.add_online(state, score)
    peak, total = sweeps.finish_online(state)
    gaps += seen * (peak - state.highest)
    return _Terms(total, label_gap=peak - tl.sum(of_label, 0)[None, :], all_gaps=tl.sum(gaps, 0)[None, :])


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
    LABELS: tl.constexpr,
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
        label = targets.load_map(labels_pointer, label_strides, pixels, TILE, LABELS)
        number = label.to(channel_count.dtype)
        if ALGORITHM.register_tiles > 0:
            terms = _terms_in_registers(x, number, weight_pointer, channel_count, TILE, ALGORITHM, X, SMOOTHS)
        else:
            terms = _terms_online(x, number, weight_pointer, channel_count, TILE, ALGORITHM, X, SMOOTHS)
        labels = targets.check_labels(label, pixels, ignore_index, weight_pointer, channel_count, ACCUMULATOR)

        log_total = tl.log(tl.ravel(terms.total))
        loss = labels.weight * (tl.ravel(terms.label_gap) + log_total)
        if SMOOTHS:
            of_all = tl.ravel(terms.all_gaps) + shares.class_weights * log_total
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
