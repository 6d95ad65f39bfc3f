"""A program's strip of the matrix, and the tiles in it. `plan` describes the matrix."""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import tiles
from ..tiles import Value
from . import plan

ROWS = tl.constexpr(plan.ROWS)
PLANES = tl.constexpr(plan.PLANES)
ROUNDED = tl.constexpr(plan.ROUNDED)


class Strip(NamedTuple):
    channels: Value
    plane: Value
    numel: Value
    columns: Value
    rows: Value
    image_rows: Value  # a divisor
    inner: Value
    first_column: Value
    start: Value  # its range of rows
    stop: Value
    channel: Value  # of each column; a valid one even beyond the matrix
    slot: Value  # which of its channel's partial sums each column gives
    exists: Value


class Place(NamedTuple):
    """Where one tile lies. Tile-shaped fields are `[columns, rows]`."""

    column: Value
    row: Value
    image: Value
    offsets: Value  # in x
    readable: Value  # in whole vectors
    writable: Value
    own: Value  # the elements that belong to their column's channel
    in_range: Value  # the elements that lie inside the tensor
    at_end: Value  # whether the tile may hold the incomplete last vector


@triton.jit
def strip_of(sizes: Value, VIEW: tl.constexpr, REVERSE: tl.constexpr) -> Value:
    plane, numel, columns, rows, span, split_slots = tiles.reveal(sizes[0], VIEW.wide)
    blocks, channels, inner, image_rows = tiles.reveal_divisors(sizes[1], VIEW.wide)
    columns = columns // VIEW.column_vector * VIEW.column_vector
    split, block = tiles.divide(
        tl.num_programs(0) - 1 - tl.program_id(0) if REVERSE else tl.program_id(0), blocks
    )
    first_column = block * VIEW.columns
    column = first_column + tl.arange(0, VIEW.columns)
    start = split * span * VIEW.rows
    stop = start + tl.minimum(span * VIEW.rows, rows - start)
    if VIEW.kind == ROWS:
        plane_index, within = tiles.divide(column, inner)
        period, channel = tiles.divide(plane_index, channels)
        slot = split * split_slots + period * inner.size + within
    else:
        channel = tl.minimum(column, columns - 1)
        slot = split + tl.zeros_like(column)
    return Strip(
        channels.size, plane, numel, columns, rows, image_rows, inner.size,
        first_column, start, stop, channel, slot, column < columns,
    )  # fmt: skip


@triton.jit
def place(strip: Value, first_row: Value, VIEW: tl.constexpr, STEP: tl.constexpr) -> Value:
    """Locate the tile at `first_row`. With STEP 8 it has one element for each byte of bit mask."""
    COLUMN_STEP: tl.constexpr = STEP if VIEW.kind == ROWS else 1
    ROW_STEP: tl.constexpr = STEP // COLUMN_STEP
    V: tl.constexpr = VIEW.row_vector
    column = strip.first_column + tl.arange(0, VIEW.columns // COLUMN_STEP) * COLUMN_STEP
    row = first_row // VIEW.rows * VIEW.rows + tl.arange(0, VIEW.rows // ROW_STEP) * ROW_STEP
    readable = (column < strip.columns)[:, None] & (row < strip.stop // V * V)[None, :]
    at_end = strip.rows - first_row <= VIEW.rows

    image, within = tiles.divide_runs(row, strip.image_rows, V if STEP == 1 else 1)

    if VIEW.kind == ROWS:
        offsets = column[:, None] + (row * strip.columns)[None, :]
        if V == 1:  # The last row may be short.
            last = strip.numel - (strip.rows - 1) * strip.columns
            last = (last + VIEW.column_vector - 1) // VIEW.column_vector * VIEW.column_vector
            readable &= (column < last)[:, None] | (row < strip.rows - 1)[None, :]
        writable = readable
        own = readable
    else:
        within = within[None, :]
        plane = strip.plane if VIEW.kind == ROUNDED else strip.plane // V * V
        first = (column[:, None] + (image * strip.channels)[None, :]) * plane
        if VIEW.kind == PLANES:
            offsets = first + within
            if V == 1:  # as in `tiles.offsets`
                offsets = tl.max_contiguous(tl.multiple_of(offsets, (1, 1)), (1, 2))
            writable = readable
            own = readable
        else:
            lead = first & 7
            offsets = tl.multiple_of(first - lead, (8, 8)) + within
            vector_start = (row // 8 * 8 - image * strip.image_rows.size)[None, :] - lead
            own = readable & (within >= lead) & (within < lead + strip.plane)
            readable &= vector_start < strip.plane
            writable = readable & (vector_start >= 0)
            # Up to one whole vector of widening may follow the last element.
            at_end = (strip.rows - first_row <= VIEW.rows + 8) & (
                strip.columns - strip.first_column <= VIEW.columns
            )

    in_range = offsets < strip.numel
    if VIEW.ragged and VIEW.kind == ROWS:
        own &= in_range
    return Place(column, row, image, offsets, readable, writable, own, in_range, at_end)


@triton.jit
def count(strip: Value, stop: Value, VIEW: tl.constexpr) -> Value:
    """Return how many elements of its channel each column has in the rows before `stop`."""
    column = strip.first_column + tl.arange(0, VIEW.columns)
    if VIEW.kind == ROWS:
        total = tl.minimum(stop, strip.rows - (column >= strip.numel - (strip.rows - 1) * strip.columns))
    elif VIEW.kind == PLANES:
        total = stop + tl.zeros_like(column)
    else:
        image, within = tiles.divide(stop, strip.image_rows)
        lead = (column + image * strip.channels) * strip.plane & 7
        total = image * strip.plane + tl.minimum(tl.maximum(within - lead, 0), strip.plane)
    return total


@triton.jit
def load(pointer: Value, at: Value, VIEW: tl.constexpr) -> Value:
    """Load a tile of a tensor that is laid out like x, in the accumulator type."""
    if VIEW.ragged:
        tile = tiles.load_to_end(pointer + at.offsets, at.readable, at.in_range, at.at_end)
    else:
        tile = tl.load(pointer + at.offsets, at.readable, other=0.0)
    return tiles.widen(tile)


@triton.jit
def load_other(pointer: Value, strides: Value, at: Value, VIEW: tl.constexpr, ACCESS: tl.constexpr) -> Value:
    """Load a tile of a tensor that may have strides of its own."""
    if ACCESS is None:
        tile = load(pointer, at, VIEW)
    else:
        where = tiles.offsets(tiles.reveal(strides, VIEW.wide), at.column, at.row, at.image, ACCESS)
        mask = at.readable & at.in_range if VIEW.ragged else at.readable
        tile = tiles.widen(tl.load(pointer + where, mask, other=0.0))
    return tile


@triton.jit
def store(pointer: Value, at: Value, tile: Value, VIEW: tl.constexpr) -> None:
    tile = tile.to(pointer.dtype.element_ty)
    if VIEW.ragged:
        tiles.store_to_end(pointer + at.offsets, tile, at.writable, at.in_range, at.at_end)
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
    if VIEW.kind == ROWS:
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
    if (VIEW.column_vector if VIEW.kind == ROWS else VIEW.row_vector) == 8:
        index, readable, _ = _mask_bytes(strip, first_row, VIEW)
        packed = tl.load(mask + index, readable, other=0).to(tl.int32)
        bit = 1 << tl.arange(0, 8)
        if VIEW.kind == ROWS:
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
def next_channel(strip: Value) -> Value:
    return tl.where(strip.channel + 1 == strip.channels, 0, strip.channel + 1)


@triton.jit
def per_element(factors: Value, next_factors: Value, at: Value, VIEW: tl.constexpr) -> Value:
    """Spread per-column factors over a tile. What ROUNDED writes beyond its plane is the next channel's."""
    if VIEW.kind == ROUNDED:
        spread = ()
        for i in tl.static_range(len(factors)):
            spread += (tl.where(at.own, factors[i][:, None], next_factors[i][:, None]),)
    else:
        spread = [factor[:, None] for factor in factors]
    return spread


@triton.jit
def store_partials(partials: Value, slots: Value, strip: Value, fields: Value, VIEW: tl.constexpr) -> None:
    """Write each column's sums to `partials[fields, C, slots]`."""
    (slot_count,) = tiles.reveal(slots, VIEW.wide)
    for field in tl.static_range(len(fields)):
        index = (field * strip.channels + strip.channel) * slot_count + strip.slot
        tl.store(partials + index, fields[field], strip.exists)


@triton.jit
def affine(weight: Value, bias: Value, channel: Value, mean: Value, invstd: Value) -> Value:
    """Return the factors of `(x - mean) * scale + shift`."""
    scale = invstd if weight is None else invstd * tl.load(weight + channel).to(invstd.dtype)
    shift = tl.zeros_like(mean) if bias is None else tl.load(bias + channel).to(mean.dtype)
    return mean, scale, shift
