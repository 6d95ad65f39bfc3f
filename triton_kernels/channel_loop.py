"""The grid of LRN, padding and small-window pooling: a program loops over the channels of some pixels.

With three tiles of pixels, and four tiles of channels taken two to a program:

                     pixels ->
    channels    +-----------+-----------+-----------+
       |        | program 0 | program 1 | program 2 |    each box has two tiles of channels,
       v        +-----------+-----------+-----------+    so its loop has two iterations
                | program 3 | program 4 | program 5 |
                +-----------+-----------+-----------+

`plan_grid` makes this division on the host, and `program_region` finds one program's box in the kernel.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .._plan_tools import cdiv
from . import unspecialized
from .annotations import Indices, Int
from .division import Divisor, divide
from .matrix import PixelMatrix
from .planning import TileSpec
from .tiles import Pixels, pixels_at


class GridSizes(NamedTuple):
    channel_count: Int
    pixel_count: Int
    iterations: Int  # of each program's loop


class GridDivisors(NamedTuple):
    pixel_tiles: Divisor
    plane_size: Divisor


class Grid(NamedTuple):
    programs: int
    # The kernel's arguments, encoded.
    sizes: GridSizes
    divisors: GridDivisors


def plan_grid(matrix: PixelMatrix, tile: TileSpec, iterations: int) -> Grid:
    """Give each program one tile of the matrix's pixels, and `iterations` tiles of its channels."""
    pixel_tiles = cdiv(matrix.pixel_count, tile.pixels)
    sizes = GridSizes(channel_count=matrix.channels, pixel_count=matrix.pixel_count, iterations=iterations)
    divisors = GridDivisors(pixel_tiles=Divisor.of(pixel_tiles), plane_size=Divisor.of(matrix.plane_size))
    return Grid(
        programs=pixel_tiles * cdiv(matrix.channels, iterations * tile.channels),
        sizes=unspecialized.encode(sizes),
        divisors=unspecialized.encode(divisors),
    )


class Region(NamedTuple):
    """The part of the matrix that one program owns."""

    pixels: Pixels
    channel_start: Int
    channel_stop: Int
    channel_count: Int  # of the whole tensor
    in_plane: Indices  # each pixel's position within its plane


@triton.jit
def program_region(sizes: GridSizes, divisors: GridDivisors, TILE: tl.constexpr) -> Region:
    sizes = GridSizes(*unspecialized.decode_ints(sizes, TILE.int64_offsets))
    divisors = GridDivisors(*unspecialized.decode_divisors(divisors, TILE.int64_offsets))
    channel_group, pixel_tile = divide(tl.program_id(0), divisors.pixel_tiles)
    pixels, in_plane = pixels_at(pixel_tile, sizes.pixel_count, divisors.plane_size, TILE)
    start = channel_group * sizes.iterations * TILE.channels
    stop = start + tl.minimum(sizes.iterations * TILE.channels, sizes.channel_count - start)
    return Region(pixels, start, stop, sizes.channel_count, in_plane)
