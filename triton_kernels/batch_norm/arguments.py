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
    columns: int  # in elements, in every view
    rows: int
    factor_count: int  # for how many channels a program holds *factors*: a mean, a scale, a shift and so on
    max_plane_vectors: int  # for PADDED_ROW_MAJOR, a bound on `vectors_per_plane`; otherwise 0
    # The next three are 8 or 1. An access vectorizes only if the compiler is told of such a multiple of 8.
    vector_along_row: int  # The length of a row is a multiple of this.
    vector_down_column: int  # `rows_per_image` is a multiple of this.
    channel_vector: int  # Aligned groups of this many columns are consecutive channels.
    max_partials: int  # of each channel, that a program can load in one round trip and merge for itself
    ragged: bool  # whether accesses are vectorized, but the tensor ends partway through a vector
    int64_offsets: bool


class StripSizes(NamedTuple):
    plane_size: Int
    numel: Int
    columns: Int  # of the view, so PADDED_ROW_MAJOR counts them in planes
    rows: Int
    tiles_per_strip: Int
    columns_per_channel: Int  # more than 1 only in ROW_MAJOR
    columns_per_strip: Int  # read only in PADDED_ROW_MAJOR, where it is `planes_per_strip`


class StripDivisors(NamedTuple):
    strips_across: Divisor  # how many strips lie side by side
    channel_count: Divisor
    channel_width: Divisor  # `View.channel_width` or, in PADDED_ROW_MAJOR, `View.vectors_per_plane`
    # The plane's size, with its padding in PADDED_COLUMN_MAJOR. That is the rows of one image only in the two
    # column-major views, and in a ROW_MAJOR view with one pixel in each row. No other view depends on it.
    rows_per_image: Divisor


class MergeTile(NamedTuple):
    """The `TILE` of a kernel that merges partials."""

    channels: int
    partials: int
    int64_offsets: bool
    channel_vector: int = 1  # for `tiles.channels_at`: the channel count is a multiple of this


class MergeSizes(NamedTuple):
    channel_count: Int
    partial_count: Int  # of each channel, before the launch
    merged_count: Int  # and after it
    partials_per_program: Int
