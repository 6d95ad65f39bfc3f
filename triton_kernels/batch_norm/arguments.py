"""The named tuples that plans fill in and kernels read.

`views.py` defines the views, and `tiling.py` strips, splits and partials. A tile is fixed at compile time.
Sizes are run-time arguments, which pass through `unspecialized`.
"""

from typing import NamedTuple

from ..annotations import Int
from ..division import Divisor


class StripTile(NamedTuple):
    """The `TILE` of a kernel whose programs own strips: its shape, and what the compiler may assume."""

    view: int  # the kind of view
    contiguous_rows: bool  # whether that is ROW_MAJOR or PADDED_ROW_MAJOR
    columns: int
    rows: int
    factor_count: int  # how many channels' statistics, scale and shift a program holds
    max_plane_vectors: int  # for PADDED_ROW_MAJOR, a bound on the vectors of a padded plane; otherwise 0
    # The next three are 8 or 1. An access vectorizes only if the compiler knows such a factor.
    column_vector: int  # a known factor of the length of a row
    row_vector: int  # a known factor of the rows that one plane takes
    channel_vector: int  # aligned groups of this many columns are consecutive channels
    max_partials: int  # of each channel, that a program can load in one round trip and merge for itself
    ragged: bool  # whether accesses are vectorized, but the tensor ends partway through a vector
    int64_offsets: bool


class StripSizes(NamedTuple):
    plane_size: Int
    numel: Int
    columns: Int  # of the view
    rows: Int
    tiles_per_strip: Int
    columns_per_channel: Int  # more than 1 only in ROW_MAJOR
    columns_per_strip: Int  # the tile's columns or, in PADDED_ROW_MAJOR, the planes that fit in them


class StripDivisors(NamedTuple):
    strips_across: Divisor  # how many strips lie side by side
    channel_count: Divisor
    channel_width: Divisor  # as in `View`
    rows_per_image: Divisor  # the plane's size, which in PADDED_COLUMN_MAJOR includes its padding


class MergeTile(NamedTuple):
    """The `TILE` of a kernel that merges partials."""

    channels: int
    partials: int
    int64_offsets: bool
    channel_vector: int = 1  # the known factor of the channel count, which `tiles.channels_at` asks for


class MergeSizes(NamedTuple):
    channel_count: Int
    partial_count: Int  # of each channel, before the launch
    merged_count: Int  # and after it
    partials_per_program: Int
