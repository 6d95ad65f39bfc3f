"""How backward keeps the cost of the pixels with many copies off all the others.

`kernels.py` draws the pixels that are named here, and the table is replication's.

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

Reflection has no table. None of its pixels has more than 3 copies across, and most paddings give none more
than 2. A masked load of the whole tile for each of those costs about as much as a look-up in the table.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import unspecialized
from ..annotations import Indices, Int, Mask
from ..channel_loop import GridDivisors, GridSizes
from ..division import Divisor, divide
from .index_rules import axis_copies


class BorderTable(NamedTuple):
    """The table's shape is `[rows, 2, slots]`. Where there is none, both fields are 0."""

    rows: int  # at least as many as any tile touches
    slots: int


class PadBackwardSizes(NamedTuple):
    padded_height: Int
    padded_width: Int
    top: Int
    left: Int
    max_copies_down: Int  # the most that any pixel has
    mirrored_rows: Int  # in reflection, the larger of the paddings on top and below, and at least 0
    table_iterations: Int  # how many loads of the table it takes to cover a border pixel's copies across


class InputDivisors(NamedTuple):
    height: Divisor
    width: Divisor


class TileExtent(NamedTuple):
    """Where a tile lies in `grad_input`. Pixels and rows are counted through the whole batch."""

    first_pixel: Int
    last_pixel: Int
    first_row: Int
    has_copied_row: Mask  # whether it may hold a row that has several copies down


class TableSlots(NamedTuple):
    """What each slot of the flattened border table adds up."""

    first_copy: Indices  # a pixel of `grad_output`
    image: Indices
    copies_down: Indices  # The slot adds up this many pixels, from that one down.
    remaining_across: Indices  # The copies across from that pixel on. The slot is masked if 0 or less.


@triton.jit
def tile_extent(
    grid_sizes: GridSizes,
    grid_divisors: GridDivisors,
    divisors: InputDivisors,
    mirrored_rows: Int | None,
    TILE: tl.constexpr,
) -> TileExtent:
    """Locate this program's tile, from the grid's encoded arguments. The results are scalars.

    Only the top and bottom rows have several copies, or in reflection the `mirrored_rows` next to each.
    """
    grid_sizes = GridSizes(*unspecialized.decode_ints(grid_sizes, TILE.int64_offsets))
    grid_divisors = GridDivisors(*unspecialized.decode_divisors(grid_divisors, TILE.int64_offsets))
    first_pixel = divide(tl.program_id(0), grid_divisors.pixel_tiles).remainder * TILE.pixels
    first_row = divide(first_pixel, divisors.width).quotient
    last_pixel = first_pixel + tl.minimum(TILE.pixels, grid_sizes.pixel_count - first_pixel) - 1
    last_row = divide(last_pixel, divisors.width).quotient

    # A tile that runs on into the next image passes a bottom row on the way.
    first_in_image = divide(first_row, divisors.height).remainder
    starts_at_top, first_bottom_row = first_in_image == 0, divisors.height.size - 1
    if mirrored_rows is not None:
        starts_at_top, first_bottom_row = first_in_image <= mirrored_rows, first_bottom_row - mirrored_rows
    reaches_bottom = first_in_image + last_row - first_row >= first_bottom_row
    return TileExtent(
        first_pixel=first_pixel,
        last_pixel=last_pixel,
        first_row=first_row,
        has_copied_row=starts_at_top | reaches_bottom,
    )


@triton.jit
def table_slots(
    extent: TileExtent, sizes: PadBackwardSizes, divisors: InputDivisors, TABLE: tl.constexpr
) -> TableSlots:
    """Assign the copies of the tile's border pixels to the slots of the table."""
    index = tl.arange(0, TABLE.rows * 2 * TABLE.slots)
    entry = index // TABLE.slots
    batch_row = extent.first_row + entry // 2
    slot = index % TABLE.slots

    image, row = divide(batch_row, divisors.height)
    copies_down = axis_copies(row, divisors.height.size, sizes.top, sizes.padded_height, REFLECT=False)
    column = tl.where(entry % 2 == 0, 0, divisors.width.size - 1)
    copies_across = axis_copies(column, divisors.width.size, sizes.left, sizes.padded_width, REFLECT=False)
    padded_batch_row = image * sizes.padded_height + copies_down.first
    first_copy = padded_batch_row * sizes.padded_width + copies_across.first + slot

    pixel = batch_row * divisors.width.size + column
    in_tile = (pixel >= extent.first_pixel) & (pixel <= extent.last_pixel)
    return TableSlots(
        first_copy=first_copy,
        image=image,
        copies_down=copies_down.length,
        remaining_across=tl.where(in_tile, copies_across.length - slot, 0),
    )
