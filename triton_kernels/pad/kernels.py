"""The kernels of padding. Both follow the outline in `resampling.py`.

Each pixel of `y` is a *copy* of a pixel of `x`: the nearest one in replication, and its mirror image in
reflection. With 2 columns of padding on the left, 1 on the right and 1 row on top:

       x           replication         reflection
                  a a a b c d d       g f e f g h g
    a b c d       a a a b c d d       c b a b c d c
    e f g h       e e e f g h h       g f e f g h g
    i j k l       i i i j k l l       k j i j k l k

Forward folds each position into `x` to find its source. Backward gives each pixel of `x` the sum of the
gradients of its copies: in replication 6 for `a`, 2 for `b`, 3 for `e` and 1 for `f`. Each pixel loads those
itself, so there are no atomics. Negative padding crops `y`, and a pixel with no copy left gets 0.

A pixel's copies form a grid: the replicated `a` has 2 *down* and 3 *across*, and so has the reflected `g`. In
a name, `padded` means "of `y`", so `padded_row` is any row of `y`. In NCHW, "channel" and "image" are those
of `resampling.py`'s merged planes.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import tiles, unspecialized
from ..annotations import Fields, Int, Pointer
from ..channel_loop import GridDivisors, GridSizes, program_region
from ..division import Divisor, divide, divide_vectors
from ..matrix import Strides
from ..resampling import deinterleave, look_up, table_indices
from ..tiles import Pixels
from .border import InputDivisors, PadBackwardSizes, table_slots, tile_extent
from .index_rules import axis_copies, copy_offset, fold


class PadForwardSizes(NamedTuple):
    height: Int
    width: Int
    padded_height: Int
    top: Int
    left: Int


@triton.jit
def forward_kernel(
    x: Pointer,
    y: Pointer,
    REFLECT: tl.constexpr,
    sizes: PadForwardSizes,
    padded_width: Divisor,
    interleaved_channels: Fields,
    grid_sizes: GridSizes,
    grid_divisors: GridDivisors,
    source_strides: Strides,
    result_strides: Strides,
    TILE: tl.constexpr,
    SOURCE: tl.constexpr,
    RESULT: tl.constexpr,
) -> None:
    """A program writes a tile of `y`'s pixels in a range of channels, with one load for each element."""
    sizes = PadForwardSizes(*unspecialized.decode_ints(sizes, TILE.int64_offsets))
    padded_width = unspecialized.decode_divisor(padded_width, TILE.int64_offsets)
    source_strides = tiles.decode_strides(source_strides, TILE.int64_offsets)
    result_strides = tiles.decode_strides(result_strides, TILE.int64_offsets)
    region = program_region(grid_sizes, grid_divisors, TILE)
    pixels = region.pixels

    V: tl.constexpr = SOURCE.vector if SOURCE.contiguous_axis == tiles.PIXELS else 1
    if V > 1:
        # Rows are copied whole, in vectors. Triton sees that a vector stays in one row only if the dividend
        # is a range of consecutive numbers. So divide the pixels' numbers, not their positions in the plane.
        padded_batch_row, column = divide_vectors(pixels.number, padded_width, V)
        padded_row = padded_batch_row - pixels.image * sizes.padded_height
        batch_row = pixels.image * sizes.height + fold(padded_row - sizes.top, sizes.height, REFLECT)
        source = batch_row * (sizes.width // V * V) + column
    else:
        position = deinterleave(region.in_plane, interleaved_channels, TILE.int64_offsets)
        padded_row, padded_column = divide(position.pixel, padded_width)
        batch_row = pixels.image * sizes.height + fold(padded_row - sizes.top, sizes.height, REFLECT)
        source_pixel = batch_row * sizes.width + fold(padded_column - sizes.left, sizes.width, REFLECT)
        source = source_pixel * position.channel_count + position.channel

    for first_channel in range(region.channel_start, region.channel_stop, TILE.channels):
        channels = tiles.channels_at(first_channel, region.channel_count, TILE)
        tile = tiles.load_raw(x, source_strides, channels, Pixels(source, pixels.image, pixels.mask), SOURCE)
        tiles.store(y, result_strides, channels, pixels, tile, RESULT)


@triton.jit
def backward_kernel(
    grad_output: Pointer,
    grad_input: Pointer,
    REFLECT: tl.constexpr,
    MIRRORS_ACROSS: tl.constexpr,
    TABLE: tl.constexpr,
    sizes: PadBackwardSizes,
    divisors: InputDivisors,
    grid_sizes: GridSizes,
    grid_divisors: GridDivisors,
    source_strides: Strides,
    result_strides: Strides,
    TILE: tl.constexpr,
    SOURCE: tl.constexpr,
    RESULT: tl.constexpr,
) -> None:
    """A program writes a tile of `grad_input`'s pixels in a range of channels, and reads each copy once.

    The exception is an `x` of width 1. Both of a row's entries are then the same pixel, and both read it.

    Replication sums a pixel's copies across in the `TABLE`. Reflection loads the first, and `MIRRORS_ACROSS`
    more. With neither, rows are copied whole.
    """
    sizes = PadBackwardSizes(*unspecialized.decode_ints(sizes, TILE.int64_offsets))
    divisors = InputDivisors(*unspecialized.decode_divisors(divisors, TILE.int64_offsets))
    source_strides = tiles.decode_strides(source_strides, TILE.int64_offsets)
    result_strides = tiles.decode_strides(result_strides, TILE.int64_offsets)
    region = program_region(grid_sizes, grid_divisors, TILE)
    pixels = region.pixels
    HAS_TABLE: tl.constexpr = TABLE.rows > 0
    ENTRIES: tl.constexpr = 2 * TABLE.rows
    V: tl.constexpr = SOURCE.vector if SOURCE.contiguous_axis == tiles.PIXELS else 1  # for whole rows

    # Find each interior pixel's topmost copy. Without a table, every pixel counts as interior.
    batch_row, column = divide_vectors(pixels.number, divisors.width, V)
    row = batch_row - pixels.image * divisors.height.size
    copies_down = axis_copies(row, divisors.height.size, sizes.top, sizes.padded_height, REFLECT)
    padded_column, loads_itself = column, pixels.mask
    if HAS_TABLE:
        is_border = (column == 0) | (column == divisors.width.size - 1)
        padded_column += sizes.left
        loads_itself &= ~is_border & (padded_column >= 0) & (padded_column < sizes.padded_width)
    if MIRRORS_ACROSS > 0:
        copies_across = axis_copies(column, divisors.width.size, sizes.left, sizes.padded_width, REFLECT)
        padded_column = copies_across.first
        loads_itself &= copies_across.length > 0
    padded_width = sizes.padded_width // V * V
    first_copy = (pixels.image * sizes.padded_height + copies_down.first) * padded_width + padded_column

    # Find what the table's slots load, and the entry that each border pixel takes.
    extent = tile_extent(grid_sizes, grid_divisors, divisors, sizes.mirrored_rows if REFLECT else None, TILE)
    if HAS_TABLE:
        slots = table_slots(extent, sizes, divisors, TABLE)
        entry = tl.where(is_border & pixels.mask, 2 * (batch_row - extent.first_row) + (column != 0), 0)
        indices = table_indices(entry.to(tl.int32), ENTRIES, TILE)

    for first_channel in range(region.channel_start, region.channel_stop, TILE.channels):
        channels = tiles.channels_at(first_channel, region.channel_count, TILE)
        clamped = tiles.clamp_channels(channels, region.channel_count, SOURCE)
        total = tiles.zeros(grad_output, TILE.channels, TILE.pixels)
        if HAS_TABLE:
            table = tiles.zeros(grad_output, TILE.channels, TABLE.slots * ENTRIES)

        for copy in range(tl.where(extent.has_copied_row, sizes.max_copies_down, 1)):
            down = copy_offset(copies_down, copy, REFLECT)
            row_offset = down * padded_width
            copies = Pixels(first_copy + row_offset, pixels.image, loads_itself & (down < copies_down.length))
            interior = tiles.load(grad_output, source_strides, clamped, copies, SOURCE)
            for mirror in tl.static_range(1, MIRRORS_ACROSS + 1):
                offset = copy_offset(copies_across, mirror, REFLECT)
                mirrors = Pixels(
                    copies.number + offset, pixels.image, copies.mask & (offset < copies_across.length)
                )
                interior += tiles.load(grad_output, source_strides, clamped, mirrors, SOURCE)
            if HAS_TABLE:
                for across in range(0, sizes.table_iterations * TABLE.slots, TABLE.slots):
                    border_copies = Pixels(
                        number=slots.first_copy + row_offset + across,
                        image=slots.image,
                        mask=(down < slots.copies_down) & (across < slots.remaining_across),
                    )
                    table += tiles.load(grad_output, source_strides, clamped, border_copies, SOURCE)
            total += interior  # Its first use comes last, so that the table's loads do not wait for it.

        if HAS_TABLE:
            entry_sums = tl.sum(table.reshape(TILE.channels * ENTRIES, TABLE.slots), 1)
            total = tl.where(is_border[None, :], look_up(entry_sums, indices, TILE), total)
        tiles.store(grad_input, result_strides, channels, pixels, total, RESULT)
