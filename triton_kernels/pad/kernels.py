"""The kernels of replication padding. Both follow the outline in `resampling.py`.

Each pixel of `y` is a *copy* of the nearest pixel of `x`. With 2 columns of padding on the left, 1 on the
right and 1 row on top:

       x                y
                  a a a b c d d
    a b c d       a a a b c d d
    e f g h       e e e f g h h
    i j k l       i i i j k l l

Forward clamps each position to find its source. Backward gives each pixel of `x` the sum of the gradients of
its copies: 6 for `a`, 2 for `b`, 3 for `e` and 1 for `f`. Each pixel loads those itself, so there are no
atomics. Negative padding crops, and a pixel that is cropped away has no copies and a gradient of 0.

A pixel's copies form a rectangle: `a` has 2 *down* and 3 *across*. In a name, `padded` means "of `y`", so
`padded_row` is any row of `y`. In NCHW, "channel" and "image" are those of `resampling.py`'s merged planes.

The border table
----------------
A loop over a tile runs as long as its slowest pixel needs. The loop over the copies down costs little, since
only the tiles that hold a top or bottom row loop at all. But nearly every tile holds *border pixels*, which
are those in the first and last column. If the tile looped over their copies across, all its other pixels, the
*interior* ones, would pay for that loop.

So border pixels are summed apart, in a small table for each channel. It has an *entry* for each end of each
row that the tile touches, and an entry has a *slot* for each copy across. For a tile that holds the pixels
`c` to `j`, with 4 slots:

    entry   pixel   slots       (a dot is masked, and stays 0)
      0       a     . . . .     It belongs to the tile before.
      1       d     d d . .     `d` has 2 copies down, so each of its slots adds up two.
      2       e     e e e .
      3       h     h h . .
      4       i     i i i .
      5       l     . . . .     It belongs to the next tile.

One load gives every slot its topmost copy. Further loads add the copies below those, and any copies across
that outnumber the slots. At the end each entry's slots are summed, and the border pixels look up their sums:

    the tile's pixel    c  d  e  f  g  h  i  j
    takes entry         -  1  2  -  -  3  4  -      (a dash is an interior pixel, which loads its own copies)

The drawing is not to scale: the plan's tiles are far longer, and its tables have a power of two of entries.
For NCHW `[32, 256, 56, 56]` padded by 3, a tile has 256 pixels and touches up to 6 rows. Its table has room
for 8 rows, which is 16 entries of 4 slots.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import tiles, unspecialized
from ..annotations import Fields, Indices, Int, Mask, Pointer
from ..channel_loop import GridDivisors, GridSizes, program_region
from ..division import Divisor, divide, divide_vectors
from ..matrix import Strides
from ..resampling import deinterleave, look_up, table_indices
from ..tiles import Pixels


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
        batch_row = pixels.image * sizes.height + _clamp(padded_row - sizes.top, sizes.height)
        source = batch_row * (sizes.width // V * V) + column
    else:
        position = deinterleave(region.in_plane, interleaved_channels, TILE.int64_offsets)
        padded_row, padded_column = divide(position.pixel, padded_width)
        batch_row = pixels.image * sizes.height + _clamp(padded_row - sizes.top, sizes.height)
        source_pixel = batch_row * sizes.width + _clamp(padded_column - sizes.left, sizes.width)
        source = source_pixel * position.channel_count + position.channel

    for first_channel in range(region.channel_start, region.channel_stop, TILE.channels):
        channels = tiles.channels_at(first_channel, region.channel_count, TILE)
        tile = tiles.load_raw(x, source_strides, channels, Pixels(source, pixels.image, pixels.mask), SOURCE)
        tiles.store(y, result_strides, channels, pixels, tile, RESULT)


@triton.jit
def _clamp(index: Indices, size: Int) -> Indices:
    return tl.minimum(tl.maximum(index, 0), size - 1)


class BorderTable(NamedTuple):
    """The table's shape is `[rows, 2, slots]`. If rows are copied whole there is none: both fields are 0."""

    rows: int  # at least as many as any tile touches
    slots: int


class PadBackwardSizes(NamedTuple):
    padded_height: Int
    padded_width: Int
    top: Int
    left: Int
    max_copies_down: Int  # of a pixel in the top or the bottom row, whichever has more
    table_iterations: Int  # how many loads of the table it takes to cover a border pixel's copies across


class InputDivisors(NamedTuple):
    height: Divisor
    width: Divisor


class _AxisCopies(NamedTuple):
    """The padded positions along one axis that are copies of an input position. They are consecutive."""

    first: Indices
    length: Indices  # 0 or less where the position is cropped away


class _TileExtent(NamedTuple):
    """Where a tile lies in `grad_input`. Pixels and rows are counted through the whole batch."""

    first_pixel: Int
    last_pixel: Int
    first_row: Int
    has_top_or_bottom_row: Mask


class _TableSlots(NamedTuple):
    """What each slot of the flattened border table adds up."""

    first_copy: Indices  # a pixel of `grad_output`
    image: Indices
    copies_down: Indices  # The slot adds up this many pixels, from that one down.
    remaining_across: Indices  # The copies across from that pixel on. The slot is masked if 0 or less.


@triton.jit
def backward_kernel(
    grad_output: Pointer,
    grad_input: Pointer,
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
    """
    sizes = PadBackwardSizes(*unspecialized.decode_ints(sizes, TILE.int64_offsets))
    divisors = InputDivisors(*unspecialized.decode_divisors(divisors, TILE.int64_offsets))
    source_strides = tiles.decode_strides(source_strides, TILE.int64_offsets)
    result_strides = tiles.decode_strides(result_strides, TILE.int64_offsets)
    region = program_region(grid_sizes, grid_divisors, TILE)
    pixels = region.pixels
    HAS_TABLE: tl.constexpr = TABLE.rows > 0
    ENTRIES: tl.constexpr = 2 * TABLE.rows
    V: tl.constexpr = SOURCE.vector if SOURCE.contiguous_axis == tiles.PIXELS else 1  # 1 if there is a table

    # Find each interior pixel's topmost copy. Without a table, every pixel counts as interior.
    batch_row, column = divide_vectors(pixels.number, divisors.width, V)
    row = batch_row - pixels.image * divisors.height.size
    copies_down = _axis_copies(row, divisors.height.size, sizes.top, sizes.padded_height)
    padded_column, loads_itself = column, pixels.mask
    if HAS_TABLE:
        is_border = (column == 0) | (column == divisors.width.size - 1)
        padded_column += sizes.left
        loads_itself &= ~is_border & (padded_column >= 0) & (padded_column < sizes.padded_width)
    padded_width = sizes.padded_width // V * V
    first_copy = (pixels.image * sizes.padded_height + copies_down.first) * padded_width + padded_column

    # Find what the table's slots load, and the entry that each border pixel takes.
    extent = _tile_extent(grid_sizes, grid_divisors, divisors, TILE)
    if HAS_TABLE:
        slots = _table_slots(extent, sizes, divisors, TABLE)
        entry = tl.where(is_border & pixels.mask, 2 * (batch_row - extent.first_row) + (column != 0), 0)
        indices = table_indices(entry.to(tl.int32), ENTRIES, TILE)

    for first_channel in range(region.channel_start, region.channel_stop, TILE.channels):
        channels = tiles.channels_at(first_channel, region.channel_count, TILE)
        clamped = tiles.clamp_channels(channels, region.channel_count, SOURCE)
        total = tiles.zeros(grad_output, TILE.channels, TILE.pixels)
        if HAS_TABLE:
            table = tiles.zeros(grad_output, TILE.channels, TABLE.slots * ENTRIES)

        for down in range(tl.where(extent.has_top_or_bottom_row, sizes.max_copies_down, 1)):
            row_offset = down * padded_width
            copies = Pixels(first_copy + row_offset, pixels.image, loads_itself & (down < copies_down.length))
            interior = tiles.load(grad_output, source_strides, clamped, copies, SOURCE)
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


@triton.jit
def _axis_copies(index: Indices, size: Int, before: Int, padded_size: Int) -> _AxisCopies:
    """Return the copies of positions on an axis that has `before` positions of padding at its start.

    For the columns in the drawing above, those of 0 are 0 to 2, that of 1 is 3, and those of 3 are 5 and 6.
    """
    first = tl.where(index == 0, 0, tl.minimum(tl.maximum(index + before, 0), padded_size))
    stop = tl.where(index == size - 1, padded_size, tl.minimum(index + before + 1, padded_size))
    return _AxisCopies(first, stop - first)


@triton.jit
def _tile_extent(
    grid_sizes: GridSizes, grid_divisors: GridDivisors, divisors: InputDivisors, TILE: tl.constexpr
) -> _TileExtent:
    """Locate this program's tile, from the grid's encoded arguments. The results are scalars."""
    grid_sizes = GridSizes(*unspecialized.decode_ints(grid_sizes, TILE.int64_offsets))
    grid_divisors = GridDivisors(*unspecialized.decode_divisors(grid_divisors, TILE.int64_offsets))
    first_pixel = divide(tl.program_id(0), grid_divisors.pixel_tiles).remainder * TILE.pixels
    first_row = divide(first_pixel, divisors.width).quotient
    last_pixel = first_pixel + tl.minimum(TILE.pixels, grid_sizes.pixel_count - first_pixel) - 1
    last_row = divide(last_pixel, divisors.width).quotient

    # A tile that runs on into the next image passes a bottom row on the way.
    first_in_image = divide(first_row, divisors.height).remainder
    starts_in_top_row = first_in_image == 0
    has_bottom_row = first_in_image + last_row - first_row >= divisors.height.size - 1
    return _TileExtent(
        first_pixel=first_pixel,
        last_pixel=last_pixel,
        first_row=first_row,
        has_top_or_bottom_row=starts_in_top_row | has_bottom_row,
    )


@triton.jit
def _table_slots(
    extent: _TileExtent, sizes: PadBackwardSizes, divisors: InputDivisors, TABLE: tl.constexpr
) -> _TableSlots:
    """Assign the copies of the tile's border pixels to the slots of the table."""
    index = tl.arange(0, TABLE.rows * 2 * TABLE.slots)
    entry = index // TABLE.slots
    batch_row = extent.first_row + entry // 2
    slot = index % TABLE.slots

    image, row = divide(batch_row, divisors.height)
    copies_down = _axis_copies(row, divisors.height.size, sizes.top, sizes.padded_height)
    column = tl.where(entry % 2 == 0, 0, divisors.width.size - 1)
    copies_across = _axis_copies(column, divisors.width.size, sizes.left, sizes.padded_width)
    padded_batch_row = image * sizes.padded_height + copies_down.first
    first_copy = padded_batch_row * sizes.padded_width + copies_across.first + slot

    pixel = batch_row * divisors.width.size + column
    in_tile = (pixel >= extent.first_pixel) & (pixel <= extent.last_pixel)
    return _TableSlots(
        first_copy=first_copy,
        image=image,
        copies_down=copies_down.length,
        remaining_across=tl.where(in_tile, copies_across.length - slot, 0),
    )
