"""A program's strip of the matrix, and the tiles in it. `cuts` describes the matrix."""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import tiles, unspecialized
from ..division import divide, divide_vectors
from ..positional import Value
from . import cuts

ROWS = tl.constexpr(cuts.ROWS)
GROUPED = tl.constexpr(cuts.GROUPED)
PLANES = tl.constexpr(cuts.PLANES)
ROUNDED = tl.constexpr(cuts.ROUNDED)


class Strip(NamedTuple):
    channels: Value
    plane: Value
    numel: Value
    columns: Value
    rows: Value
    image_rows: Value  # a divisor
    inner: Value
    first_column: Value
    group: Value  # for GROUPED, how many channels it has
    start: Value  # its range of rows
    stop: Value
    # One entry for each sum that the strip gives: for each column or, if GROUPED, for each channel.
    channel: Value  # a valid one even beyond the matrix
    partial: Value  # where the sum goes within a field of the partials
    exists: Value
    # The channels whose statistics it needs. Where vectors cross planes, the next channel is among them.
    table: Value
    leads: Value  # the entries that are this strip's own, with each channel of a row of strips counted once


class Place(NamedTuple):
    """Where one tile lies. TileSpec-shaped fields are `[columns, rows]`."""

    column: Value
    row: Value
    image: Value
    offsets: Value  # in x
    readable: Value  # in whole vectors
    writable: Value
    own: Value  # the elements that count in their column's sums
    before_next: Value  # for ROUNDED, the elements that do not belong to the next plane
    in_range: Value  # the elements that lie inside the tensor
    at_end: Value  # whether the tile may hold the incomplete last vector


class GroupColumns(NamedTuple):
    """Where the columns of a GROUPED strip lie in an image."""

    offsets: Value
    plane_start: Value
    readable: Value
    writable: Value
    entry: Value  # in the strip's table, of the channel that a writable element belongs to


@triton.jit
def strip_of(sizes: Value, VIEW: tl.constexpr, REVERSE: tl.constexpr) -> Value:
    plane, numel, columns, rows, span, split_slots, block_columns = unspecialized.decode_ints(
        sizes[0], VIEW.wide
    )
    blocks, channels, inner, image_rows = unspecialized.decode_divisors(sizes[1], VIEW.wide)
    V: tl.constexpr = VIEW.channel_vector
    channel_count = channels.size // V * V
    split, block = divide(tl.num_programs(0) - 1 - tl.program_id(0) if REVERSE else tl.program_id(0), blocks)
    start = split * span * VIEW.rows
    stop = start + tl.minimum(span * VIEW.rows, rows - start)
    if VIEW.kind == GROUPED:
        first_column = block * block_columns
        group = tl.minimum(block_columns, columns - first_column)
        column = first_column + tl.arange(0, VIEW.table)
        exists = column < first_column + group
    else:
        columns = columns // VIEW.column_vector * VIEW.column_vector
        first_column, group = block * VIEW.columns, block_columns
        column = first_column + tl.arange(0, VIEW.columns)
        exists = column < columns

    partial, leads = split * columns + column, exists
    if V > 1:
        channel = divide_vectors(column, channels, V)[1]
        leads = column < channel_count
    elif VIEW.kind == ROWS:
        plane_index, within = divide(column, inner)
        period, channel = divide(plane_index, channels)
        slot = period * inner.size + within
        partial, leads = (split * split_slots + slot) * channel_count + channel, slot == 0
    else:
        channel = tl.minimum(column, columns - 1)
    table = channel
    if VIEW.kind == ROUNDED:  # After the last channel comes the first of the next image.
        entry = tl.arange(0, VIEW.table)
        table = tl.where(first_column + entry < columns, first_column + entry, 0)
        leads = (entry < VIEW.columns) & (first_column + entry < columns)
    return Strip(
        channel_count, plane, numel, columns, rows, image_rows, inner.size,
        first_column, group, start, stop, channel, partial, exists, table, leads,
    )  # fmt: skip


@triton.jit
def is_last(strip: Value) -> Value:
    """Whether this is the last strip of its columns. It is the shortest, so it writes per-channel results."""
    return strip.stop == strip.rows


@triton.jit
def group_columns(strip: Value, VIEW: tl.constexpr, STEP: tl.constexpr) -> Value:
    """Each plane takes `strip.inner` vectors, from the one that holds its first element."""
    column = tl.arange(0, VIEW.columns // STEP) * STEP
    vector = column // 8
    entry = vector // strip.inner
    first = (strip.first_column + entry) * strip.plane
    vector_start = (first // 8 + vector - entry * strip.inner) * 8
    offsets = vector_start + column % 8
    readable = (entry < strip.group) & (vector_start < first + strip.plane)
    beyond = offsets >= first + strip.plane
    return GroupColumns(
        offsets=offsets,
        plane_start=first,
        readable=readable,
        writable=readable & (vector_start >= first),
        entry=tl.minimum(entry + beyond, VIEW.table - 1).to(tl.int32),
    )


@triton.jit
def place(strip: Value, first_row: Value, VIEW: tl.constexpr, STEP: tl.constexpr) -> Value:
    """Locate the tile at `first_row`. With STEP 8 it has one element for each byte of bit mask."""
    COLUMN_STEP: tl.constexpr = STEP if VIEW.row_major else 1
    ROW_STEP: tl.constexpr = STEP // COLUMN_STEP
    V: tl.constexpr = VIEW.row_vector
    column = strip.first_column + tl.arange(0, VIEW.columns // COLUMN_STEP) * COLUMN_STEP
    row_in_tile = tl.arange(0, VIEW.rows // ROW_STEP) * ROW_STEP
    row = first_row // VIEW.rows * VIEW.rows + row_in_tile
    in_strip = (row < strip.stop // V * V)[None, :]
    readable = (column < strip.columns)[:, None] & in_strip
    at_end = strip.rows - first_row <= VIEW.rows

    if VIEW.kind == GROUPED:
        image, lanes = row, group_columns(strip, VIEW, STEP)
        offsets = lanes.offsets[:, None] + (row * (strip.channels * strip.plane // 8 * 8))[None, :]
        readable, writable = lanes.readable[:, None] & in_strip, lanes.writable[:, None] & in_strip
        own, before_next = readable, readable  # Other channels' columns are dropped after the loop.
    elif VIEW.kind == ROUNDED:
        # All but the last step are the same for the elements of a vector, and are computed once for it.
        vector_row = first_row // VIEW.rows * VIEW.rows + row_in_tile // 8 * 8
        lane = (row_in_tile % 8)[None, :]
        image = vector_row // strip.image_rows.size
        first = (column[:, None] + (image * strip.channels)[None, :]) * strip.plane
        start_in_plane = (vector_row - image * strip.image_rows.size)[None, :] - (first & 7)
        offsets = (first + start_in_plane) // 8 * 8 + lane
        readable &= start_in_plane < strip.plane
        writable = readable & (start_in_plane >= 0)
        before_next = lane < strip.plane - start_in_plane
        length = tl.where(readable, strip.plane, 0)
        own = (start_in_plane + lane).to(tl.uint64 if VIEW.wide else tl.uint32) < length
        # Up to one whole vector of widening may follow the last element.
        at_end = (strip.rows - first_row <= VIEW.rows + 8) & (
            strip.columns - strip.first_column <= VIEW.columns
        )
    else:
        image, within = divide_vectors(row, strip.image_rows, V if STEP == 1 else 1)
        if VIEW.kind == ROWS:
            offsets = column[:, None] + (row * strip.columns)[None, :]
            if V == 1:  # The last row may be short.
                last = strip.numel - (strip.rows - 1) * strip.columns
                last = (last + VIEW.column_vector - 1) // VIEW.column_vector * VIEW.column_vector
                readable &= (column < last)[:, None] | (row < strip.rows - 1)[None, :]
        else:
            first = (column[:, None] + (image * strip.channels)[None, :]) * (strip.plane // V * V)
            offsets = first + within[None, :]
            if V == 1:  # as in `tiles.offsets`
                offsets = tl.max_contiguous(tl.multiple_of(offsets, (1, 1)), (1, 2))
        writable, own, before_next = readable, readable, readable

    in_range = offsets < strip.numel
    if VIEW.ragged and VIEW.kind == ROWS:
        own &= in_range
    return Place(column, row, image, offsets, readable, writable, own, before_next, in_range, at_end)


@triton.jit
def _own_lanes(strip: Value, VIEW: tl.constexpr) -> Value:
    """Return the range of each GROUPED vector's elements that belong to its plane."""
    vectors = group_columns(strip, VIEW, 8)
    begin = tl.minimum(tl.maximum(vectors.plane_start - vectors.offsets, 0), 8)
    return begin, tl.where(
        vectors.readable, tl.minimum(vectors.plane_start + strip.plane - vectors.offsets, 8), begin
    )


@triton.jit
def sum_tile(strip: Value, tile: Value, VIEW: tl.constexpr) -> Value:
    """Return a sum for each column or, if GROUPED, for each vector, less its neighbours' elements."""
    total = tl.sum(tile, 1)
    if VIEW.kind == GROUPED:
        begin, end = _own_lanes(strip, VIEW)
        lane = tl.arange(0, 8)[None, :]
        own = (lane >= begin[:, None]) & (lane < end[:, None])
        total = tl.sum(tl.where(own, total.reshape(VIEW.columns // 8, 8), 0.0), 1)
    return total


@triton.jit
def over_tile(values: Value, VIEW: tl.constexpr) -> Value:
    """Given a value for each sum of `sum_tile`, return each column's as `[columns, 1]`."""
    if VIEW.kind == GROUPED:
        values = values[:, None].broadcast_to(VIEW.columns // 8, 8).reshape(VIEW.columns)
    return values[:, None]


@triton.jit
def sample_offsets(strip: Value, VIEW: tl.constexpr) -> Value:
    """Return, for each sum of `sum_tile`, the offset in x of its channel's first element."""
    if VIEW.kind == GROUPED:
        offsets = tl.minimum(group_columns(strip, VIEW, 8).plane_start, (strip.channels - 1) * strip.plane)
    elif VIEW.channel_vector > 1:
        offsets = strip.channel
    else:
        offsets = strip.channel * (strip.inner if VIEW.kind == ROWS else strip.plane)
    return offsets


@triton.jit
def count(strip: Value, stop: Value, VIEW: tl.constexpr) -> Value:
    """Return how many elements each sum of `sum_tile` has in the rows before `stop`."""
    column = strip.first_column + tl.arange(0, VIEW.columns)
    if VIEW.kind == ROWS:
        V: tl.constexpr = VIEW.channel_vector
        last_row = (strip.numel - (strip.rows - 1) * strip.columns) // V * V
        total = tl.minimum(stop, strip.rows - (column >= last_row))
    elif VIEW.kind == GROUPED:
        begin, end = _own_lanes(strip, VIEW)
        total = stop * (end - begin)
    elif VIEW.kind == ROUNDED:
        image, within = divide(stop, strip.image_rows)
        lead = (column + image * strip.channels) * strip.plane & 7
        total = image * strip.plane + tl.minimum(tl.maximum(within - lead, 0), strip.plane)
    else:
        total = stop + tl.zeros_like(column)
    return total


@triton.jit
def by_channel(strip: Value, values: Value, VIEW: tl.constexpr) -> Value:
    """Arrange a value for each vector of a GROUPED strip as `[table, plane_vectors]`, padded with zeros."""
    index = tl.arange(0, VIEW.table * VIEW.plane_vectors)
    entry, vector = index // VIEW.plane_vectors, index % VIEW.plane_vectors
    exists = (entry < strip.group) & (vector < strip.inner)
    picked = tl.gather(values, tl.where(exists, entry * strip.inner + vector, 0).to(tl.int32), 0)
    return tl.where(exists, picked, 0.0).reshape(VIEW.table, VIEW.plane_vectors)


@triton.jit
def load(pointer: Value, at: Value, VIEW: tl.constexpr) -> Value:
    """Load a tile of a tensor that is laid out like x, in the accumulator type."""
    if VIEW.ragged:
        tile = tiles.load_ragged(pointer + at.offsets, at.readable, at.in_range, at.at_end)
    else:
        tile = tl.load(pointer + at.offsets, at.readable, other=0.0)
    return tiles.to_accumulator(tile)


@triton.jit
def load_other(pointer: Value, strides: Value, at: Value, VIEW: tl.constexpr, ACCESS: tl.constexpr) -> Value:
    """Load a tile of a tensor that may have strides of its own."""
    if ACCESS is None:
        tile = load(pointer, at, VIEW)
    elif (VIEW.kind == ROUNDED or VIEW.kind == GROUPED) and ACCESS.contiguous_axis == tiles.PIXELS:
        # It is laid out like x, but with gaps between its images.
        gap = tiles.decode_strides(strides, VIEW.wide)[2] // 8 * 8
        tile = tiles.to_accumulator(
            tl.load(pointer + at.offsets + (at.image * gap)[None, :], at.readable, other=0.0)
        )
    else:
        where = tiles.offsets(tiles.decode_strides(strides, VIEW.wide), at.column, at.row, at.image, ACCESS)
        mask = at.readable & at.in_range if VIEW.ragged else at.readable
        tile = tiles.to_accumulator(tl.load(pointer + where, mask, other=0.0))
    return tile


@triton.jit
def store(pointer: Value, at: Value, tile: Value, VIEW: tl.constexpr) -> None:
    tile = tile.to(pointer.dtype.element_ty)
    if VIEW.ragged:
        tiles.store_ragged(pointer + at.offsets, tile, at.writable, at.in_range, at.at_end)
    else:
        tl.store(pointer + at.offsets, tile, at.writable)


@triton.jit
def _mask_bytes(strip: Value, first_row: Value, VIEW: tl.constexpr) -> Value:
    at = place(strip, first_row, VIEW, 8)
    index = at.offsets >> 3
    if VIEW.kind == ROWS:
        index = tl.max_contiguous(index, (VIEW.columns // 8, 1))
    return index, at.readable, at.writable


@triton.jit
def store_mask(mask: Value, strip: Value, first_row: Value, passed: Value, VIEW: tl.constexpr) -> None:
    """Pack a boolean tile, eight elements of memory to a byte."""
    bit = 1 << tl.arange(0, 8)
    if VIEW.row_major:
        packed = tl.sum(tl.where(passed.reshape(VIEW.columns // 8, 8, VIEW.rows), bit[None, :, None], 0), 1)
    else:
        packed = tl.sum(tl.where(passed.reshape(VIEW.columns, VIEW.rows // 8, 8), bit[None, None, :], 0), 2)
    index, _, writable = _mask_bytes(strip, first_row, VIEW)
    tl.store(mask + index, packed.to(tl.uint8), writable)


@triton.jit
def apply_mask(
    mask: Value, strip: Value, first_row: Value, at: Value, grad: Value, VIEW: tl.constexpr
) -> Value:
    """Return `grad` with zeros where the mask's bits are clear."""
    if (VIEW.column_vector if VIEW.row_major else VIEW.row_vector) == 8:
        index, readable, _ = _mask_bytes(strip, first_row, VIEW)
        packed = tl.load(mask + index, readable, other=0).to(tl.int32)
        bit = 1 << tl.arange(0, 8)
        if VIEW.row_major:
            bits, groups = (
                packed[:, None, :] & bit[None, :, None],
                grad.reshape(VIEW.columns // 8, 8, VIEW.rows),
            )
        else:
            bits, groups = (
                packed[:, :, None] & bit[None, None, :],
                grad.reshape(VIEW.columns, VIEW.rows // 8, 8),
            )
        grad = tl.where(bits != 0, groups, 0.0).reshape(VIEW.columns, VIEW.rows)
    else:  # The forward pass walked another view.
        packed = tl.load(mask + (at.offsets >> 3), at.readable, other=0).to(tl.int32)
        grad = tl.where((packed >> (at.offsets & 7).to(tl.int32)) & 1 != 0, grad, 0.0)
    return grad


@triton.jit
def per_column(strip: Value, factors: Value, VIEW: tl.constexpr) -> Value:
    """Given factors for each entry of the strip's table, return each column's, and its next channel's."""
    if VIEW.kind == GROUPED:
        entry = group_columns(strip, VIEW, 1).entry
        own = [tl.gather(factor, entry, 0) for factor in factors]
        following = own
    elif VIEW.kind == ROUNDED:
        own = [tl.gather(factor, tl.arange(0, VIEW.columns), 0) for factor in factors]
        following = [tl.gather(factor, tl.arange(0, VIEW.columns) + 1, 0) for factor in factors]
    else:
        own, following = factors, factors
    return own, following


@triton.jit
def per_element(factors: Value, next_factors: Value, at: Value, VIEW: tl.constexpr) -> Value:
    """Spread per-column factors over a tile.

    A 65x65 plane ends partway through a 16-byte vector. The rest of that vector belongs to the next channel,
    so it takes that channel's factors.
    """
    if VIEW.kind == ROUNDED:
        spread = ()
        for i in tl.static_range(len(factors)):
            spread += (tl.where(at.before_next, factors[i][:, None], next_factors[i][:, None]),)
    else:
        spread = [factor[:, None] for factor in factors]
    return spread


@triton.jit
def affine(weight: Value, bias: Value, channel: Value, mean: Value, invstd: Value) -> Value:
    """Return the factors of `(x - mean) * scale + shift`."""
    scale = invstd if weight is None else invstd * tl.load(weight + channel).to(invstd.dtype)
    shift = tl.zeros_like(mean) if bias is None else tl.load(bias + channel).to(mean.dtype)
    return mean, scale, shift
