"""Finds the strip that a program owns, and the channel of each of its columns."""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import matrix, unspecialized
from ...annotations import Indices, Int, Mask
from ...division import Divisor, divide, divide_vectors
from .. import views
from ..arguments import StripDivisors, StripSizes

# A kernel can only read globals that are marked as constants.
VECTOR = tl.constexpr(matrix.VECTOR)
ROW_MAJOR = tl.constexpr(views.ROW_MAJOR)
PADDED_ROW_MAJOR = tl.constexpr(views.PADDED_ROW_MAJOR)
PADDED_COLUMN_MAJOR = tl.constexpr(views.PADDED_COLUMN_MAJOR)


class Strip(NamedTuple):
    """A program's part of the matrix. In PADDED_ROW_MAJOR, a "column" here is a whole padded plane."""

    # The whole matrix, as in `StripSizes` and `StripDivisors`.
    channel_count: Int
    plane_size: Int
    numel: Int
    columns: Int
    rows: Int
    rows_per_image: Divisor
    channel_width: Int  # only for ROW_MAJOR; in elements
    vectors_per_plane: Int  # only for PADDED_ROW_MAJOR

    # This strip.
    first_column: Int
    planes_in_strip: Int  # only for PADDED_ROW_MAJOR: `planes_per_strip`, or fewer at the matrix's edge
    start_row: Int
    stop_row: Int

    # One entry for each of its columns.
    channel: Indices  # a valid channel even beyond the matrix, so that loads by channel need no mask
    partial_offset: Indices  # where the column's partial goes, within one field of the partials
    in_matrix: Mask

    # `TILE.factor_count` entries: the channels whose statistics, scale and shift the program needs. They are
    # the columns' channels and, in a padded view, the next one, which the last plane's last vector runs into.
    factor_channel: Indices
    # True for exactly one entry of each channel among all the strips of a split. That entry writes the
    # channel's results, such as its statistics.
    writes_channel: Mask


@triton.jit
def locate_strip(
    sizes: StripSizes, divisors: StripDivisors, TILE: tl.constexpr, REVERSE: tl.constexpr
) -> Strip:
    """Decode the kernel's arguments, and return this program's strip.

    With REVERSE, the first programs take the last strips. A second sweep uses that to start with the end of
    the tensor, which the first sweep has left in L2.
    """
    sizes = StripSizes(*unspecialized.decode_ints(sizes, TILE.int64_offsets))
    divisors = StripDivisors(*unspecialized.decode_divisors(divisors, TILE.int64_offsets))
    V: tl.constexpr = TILE.channel_vector
    channel_count = divisors.channel_count.size // V * V

    strip_index = tl.num_programs(0) - 1 - tl.program_id(0) if REVERSE else tl.program_id(0)
    split, index_in_split = divide(strip_index, divisors.strips_across)
    start_row = split * sizes.tiles_per_strip * TILE.rows
    stop_row = start_row + tl.minimum(sizes.tiles_per_strip * TILE.rows, sizes.rows - start_row)

    if TILE.view == PADDED_ROW_MAJOR:
        columns = sizes.columns  # In this branch, every column is a plane.
        planes_per_strip = sizes.columns_per_strip
        first_column = index_in_split * planes_per_strip
        planes_in_strip = tl.minimum(planes_per_strip, columns - first_column)
        column = first_column + tl.arange(0, TILE.factor_count)
        in_matrix = column < first_column + planes_in_strip
    else:
        columns = sizes.columns // TILE.vector_along_row * TILE.vector_along_row
        first_column = index_in_split * TILE.columns
        planes_in_strip = sizes.columns_per_strip  # unused
        column = first_column + tl.arange(0, TILE.columns)
        in_matrix = column < columns

    partial_offset = split * columns + column
    writes_channel = in_matrix
    if V > 1:
        # channels_last with a multiple of 8 channels: the case below, in a form that vectorizes.
        channel = divide_vectors(column, divisors.channel_count, V).remainder
        writes_channel = column < channel_count
    elif TILE.view == ROW_MAJOR:
        # A channel has several columns. With 3 channels of 2x2 planes and two images in a row, column 17 is
        # element 1 of plane 4. That plane is channel 1 of image 1, so this is that channel's column number 5.
        # For channels_last, read "pixel" for "image", with planes of one element.
        plane, in_plane = divide(column, divisors.channel_width)
        image, channel = divide(plane, divisors.channel_count)
        column_in_channel = image * divisors.channel_width.size + in_plane
        partial_offset = (split * sizes.columns_per_channel + column_in_channel) * channel_count + channel
        writes_channel = column_in_channel == 0
    else:
        channel = tl.minimum(column, columns - 1)

    factor_channel = channel
    if TILE.view == PADDED_COLUMN_MAJOR:
        # In memory, the last channel is followed by channel 0 of the next image.
        entry = tl.arange(0, TILE.factor_count)
        factor_channel = tl.where(first_column + entry < columns, first_column + entry, 0)
        writes_channel = (entry < TILE.columns) & (first_column + entry < columns)

    return Strip(
        channel_count=channel_count,
        plane_size=sizes.plane_size,
        numel=sizes.numel,
        columns=columns,
        rows=sizes.rows,
        rows_per_image=divisors.rows_per_image,
        channel_width=divisors.channel_width.size,
        vectors_per_plane=divisors.channel_width.size,  # No view needs both, so one argument carries either.
        first_column=first_column,
        planes_in_strip=planes_in_strip,
        start_row=start_row,
        stop_row=stop_row,
        channel=channel,
        partial_offset=partial_offset,
        in_matrix=in_matrix,
        factor_channel=factor_channel,
        writes_channel=writes_channel,
    )


@triton.jit
def in_last_split(strip: Strip) -> Mask:
    """Whether this program is one of those that write each channel's results, such as its statistics.

    Any one split could write them. The last has the shortest strips, so its programs have time to spare.
    """
    return strip.stop_row == strip.rows
