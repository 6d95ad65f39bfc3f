"""The named tuples that plans fill in and kernels read.

A thread works on one *patch* at a time: a few neighbouring windows, and the 2x2 inputs that correspond to
each. Windows of size 3 overlap, so a patch loads and normalises each input once for all the windows that
share it. The windows also reach a *halo* of inputs that belong to other patches. Here is a patch of 1x2
windows of size 3, with padding 1:

    h h h h h        x   an input of the patch          window 0 covers columns 0 to 2,
    h x x x x        h   the halo                       and window 1 columns 2 to 4
    h x x x x

Backward is the mirror image. A thread writes the gradients of its patch's inputs, and has a halo of windows.
Patches are numbered through the whole batch, row by row. Tiles and accesses are fixed at compile time. Sizes
are run-time arguments, which pass through `unspecialized`.
"""

from typing import NamedTuple

from ..annotations import Int
from ..division import Divisor


class PatchTile(NamedTuple):
    """The `TILE` of both kernels. A tile has one patch for each thread."""

    size: int  # of a window
    # How far a window reaches beyond its own 2x2 inputs: up and left, and down and right. Each is 0 or 1.
    padding: int
    overhang: int
    rows: int  # of a patch, in windows
    columns: int
    rows_per_step: int  # Forward loads, pools and stores this many rows before it starts on the next.
    channels_last: bool
    channel_vector: int  # the consecutive channels that a thread takes; 1 in NCHW
    channels: int  # of the tile
    patches: int  # of the tile, in each channel
    threads: int
    int64_offsets: bool


class PatchSizes(NamedTuple):
    channel_count: Int
    patch_count: Int  # in each channel
    patches_per_program: Int
    partial_count: Int  # how many programs share a channel


class PatchDivisors(NamedTuple):
    channel_tiles: Divisor
    patches_across: Divisor  # an image
    patches_down: Divisor


class Geometry(NamedTuple):
    """The size of a tensor's planes, and its strides in elements."""

    height: Int
    width: Int
    image_stride: Int
    channel_stride: Int
    row_stride: Int
    column_stride: Int


class PatchAccess(NamedTuple):
    """A patch's extent in one tensor, and what the compiler may assume about that tensor."""

    rows: int  # in elements, so x has twice as many as y
    columns: int
    halo_before: int  # the rows above the patch that are loaded, and the columns to its left: 0 or 1
    halo_after: int
    channel_vector: int  # If above 1, the channels' stride is 1, and this many are an aligned vector.
    column_vector: int  # The same for the columns. One of the two is 1.
    adjacent_columns: bool  # whether the columns' stride is 1, so that the offsets in a row are constants
