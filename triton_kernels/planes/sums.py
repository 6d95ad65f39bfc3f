"""Sums each plane of a strip, and adds up the small tables that such sums fill.

Each thread of a sweep keeps its own sums, so that threads exchange nothing until after the loop. The program
then writes a row of a *table*, `[field, split, plane]`. With one split that is the result. With several, a
second launch adds up the rows, in a fixed order. The same code adds up a `[field, image, channel]` table.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import tiles, unspecialized
from ..annotations import Indices, Int, Mask, Pointer, Tile, Tiles
from .arguments import TableSizes
from .strip import PlaneStrip

# A thread first adds up its elements of a tile, which keeps rounding errors small. Up to this many are not
# worth the extra addition, and go straight into its sum.
_SHORT_RUN = tl.constexpr(2)


@triton.jit
def zero_sum(x: Pointer, TILE: tl.constexpr) -> Tile:
    """Return `[planes, threads on each plane]` zeros. In NCHW, a thread's 16 bytes are of one plane."""
    ADJACENT: tl.constexpr = min(TILE.pixel_vector, 128 // x.dtype.element_ty.primitive_bitwidth)
    return tiles.zeros(x, TILE.planes, TILE.pixels // ADJACENT)


@triton.jit
def add_products(total: Tile, tile: Tile, factor: Tile, mask: Mask) -> Tile:
    """Add `tile * factor` to a sum where `mask` is set. Elsewhere they may hold anything, even NaN.

    Each element takes one instruction, a predicated multiply-add. `tl.sum(tl.where(...))` takes two and a
    half: a select, and three instructions for each pair of products.
    """
    PLANES: tl.constexpr = total.shape[0]
    THREADS: tl.constexpr = total.shape[1]
    RUN: tl.constexpr = tile.numel // total.numel  # a thread's elements of each plane
    # Joined, the three keep the tile's layout through the reshapes, so no value leaves its thread. On its
    # own, the mask may be computed by other threads, and then be shuffled over.
    factor = tl.cast(factor, tile.dtype).broadcast_to(tile.shape)
    flag = mask.to(tile.dtype).broadcast_to(tile.shape)
    terms = tl.join(tl.join(tile, factor), tl.join(flag, flag))
    terms = terms.reshape(tile.shape[0], PLANES, THREADS, RUN // tile.shape[0], 4).permute(1, 2, 4, 3, 0)
    terms = terms.reshape(PLANES, THREADS, 4, RUN)
    if RUN <= _SHORT_RUN:
        total = _add_in_turn(total, terms)
    else:
        total += _add_in_turn(tl.zeros_like(total), terms)
    return total


@triton.jit
def _add_in_turn(total: Tile, terms: Tile) -> Tile:
    """Add the terms along the last axis one by one. Triton cannot index a tile, so this keeps halving it."""
    if terms.shape[3] > 1:
        even, odd = terms.reshape(total.shape[0], total.shape[1], 4, terms.shape[3] // 2, 2).split()
        total = _add_in_turn(_add_in_turn(total, even), odd)
    else:
        values, flags = terms.reshape(total.shape[0], total.shape[1], 2, 2).split()
        value, factor = values.split()
        mask = flags.split()[0] != 0
        if total.dtype == tl.float64 or tiles.INTERPRETED:
            total = tl.where(mask, total + value * factor, total)
        else:
            ptx: tl.constexpr = "@$4 fma.rn.f32 $0, $2, $3, $0;"  # The constraint "0" starts $0 as `total`.
            operands = total, value, factor, mask
            total = tl.inline_asm_elementwise(ptx, "=f,0,f,f,b", operands, tl.float32, is_pure=True, pack=1)
    return total


@triton.jit
def sum_of_planes(total: Tile) -> Tile:
    """Finish a sum, and return one value for each plane."""
    return tl.sum(total, 1)


@triton.jit
def store_sums(table: Pointer, strip: PlaneStrip, fields: Tiles) -> None:
    """Write this strip's part of `table[field, split, plane]`."""
    pointers = table + (strip.split * strip.plane_count + strip.planes.number)
    for field in tl.static_range(len(fields)):
        tl.store(pointers, fields[field].to(table.dtype.element_ty), strip.planes.exists)
        pointers += strip.split_count * strip.plane_count


class Columns(NamedTuple):
    """The columns of a table that one program adds up."""

    column_count: Int
    row_count: Int
    number: Indices
    exists: Mask


class Rows(NamedTuple):
    """A tile of a table, as `[columns, rows]`."""

    offsets: Indices  # within one field
    mask: Mask


@triton.jit
def locate_columns(sizes: TableSizes, TILE: tl.constexpr, index: Int = None) -> Columns:
    """Locate the tile of columns that has this index, by default the program's own."""
    column_count, row_count = unspecialized.decode_ints(sizes, TILE.int64_offsets)
    first = tl.cast(tl.program_id(0) if index is None else index, column_count.dtype) * TILE.columns
    number = first + tl.arange(0, TILE.columns)
    return Columns(column_count, row_count, number, exists=number < column_count)


@triton.jit
def locate_rows(columns: Columns, first_row: Int, TILE: tl.constexpr) -> Rows:
    row = first_row + tl.arange(0, TILE.rows)
    return Rows(
        offsets=columns.number[:, None] + (row * columns.column_count)[None, :],
        mask=columns.exists[:, None] & (row < columns.row_count)[None, :],
    )


@triton.jit
def load_rows(table: Pointer, columns: Columns, rows: Rows, FIELDS: tl.constexpr) -> Tiles:
    """Load a tile of each field, in the accumulator type, with zeros outside the table."""
    fields = ()
    for field in tl.static_range(FIELDS):
        start = table + field * columns.row_count * columns.column_count
        fields += (tiles.to_accumulator(tl.load(start + rows.offsets, rows.mask, other=0.0)),)
    return fields


@triton.jit
def add_up_rows(table: Pointer, columns: Columns, TILE: tl.constexpr, FIELDS: tl.constexpr) -> Tiles:
    """Read these columns of `table[FIELDS, rows, columns]` once, and return each field's sums."""
    totals = (tiles.zeros(table, TILE.columns, TILE.rows),) * FIELDS
    for first_row in range(0, columns.row_count, TILE.rows):
        loaded = load_rows(table, columns, locate_rows(columns, first_row, TILE), FIELDS)
        added = ()
        for field in tl.static_range(FIELDS):
            added += (totals[field] + loaded[field],)
        totals = added
    return [tl.sum(total, 1) for total in totals]


@triton.jit
def store_columns(results: Pointer, columns: Columns, fields: Tiles) -> None:
    """Write these columns of `results[field, column]`."""
    for field in tl.static_range(len(fields)):
        tl.store(results + field * columns.column_count + columns.number, fields[field], columns.exists)
