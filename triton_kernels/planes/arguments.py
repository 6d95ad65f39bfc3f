"""The named tuples that `tiling.py` fills in and kernels read. That file defines their words."""

from typing import NamedTuple

from ..annotations import Int
from ..division import Divisor


class PlaneTile(NamedTuple):
    """The `TILE` of a sweep: its shape, `[steps, planes, pixels]`, and what the compiler may assume."""

    steps: int
    planes: int
    pixels: int
    one_tile: bool  # whether every plane is known to fit in a single tile, so that no loop is compiled
    channels_last: bool
    padded: bool  # whether NCHW planes are rounded outward to whole vectors
    channel_vector: int  # channels_last only: the channel count is a multiple of this
    pixel_vector: int  # NCHW only: the length of a plane, with any padding, is a multiple of this
    # Whether the tensors with strides of their own are all *transposed*: contiguous along the other axis than
    # x, as an NCHW output is beside a channels_last x. If so, this is the length of their vectors, or else 0.
    transposed_vector: int
    int64_offsets: bool


class PlaneSizes(NamedTuple):
    plane_count: Int
    plane_size: Int
    tiles_per_plane: Int
    tiles_per_strip: Int  # The last split may have fewer.
    split_count: Int


class PlaneDivisors(NamedTuple):
    strips_across: Divisor  # how many strips a split has
    channel_count: Divisor


class ImageStrides(NamedTuple):
    """The strides of a tensor that has x's shape, but not its layout."""

    image: Int
    channel: Int
    pixel: Int


class TableTile(NamedTuple):
    """The `TILE` of a kernel that adds up the rows of a small table, such as `[splits, planes]`."""

    columns: int
    rows: int
    int64_offsets: bool


class TableSizes(NamedTuple):
    columns: Int
    rows: Int
