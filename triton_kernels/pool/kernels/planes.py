"""Global pooling of a dense NCHW tensor, which is a flat array of planes.

Planes of 7x7 do not start on 16-byte boundaries, so loading exactly a plane's elements would take scalar
loads. The kernel rounds each plane's range outward to whole vectors of 8, and drops the neighbours' elements
after the load. For the second plane:

    offset     48 | 49  50  ...  96  97 | 98  ...  103
    plane       0 |          1          |      2
    loaded     <-------------- 7 vectors ------------>
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import tiles, unspecialized
from ...annotations import Int, Pointer
from ...division import Divisor, divide


class PlanesTile(NamedTuple):
    planes: int
    pixels: int  # of each plane
    aligned: bool  # whether planes are known to be whole vectors, so that there are no neighbours to drop
    int64_offsets: bool


class PlanesSizes(NamedTuple):
    plane_count: Int
    plane_size: Int
    rounded_size: Int  # the longest that a plane's range gets when it is rounded outward
    split_iterations: Int  # the length of each program's loop


@triton.jit
def planes_kernel(x: Pointer, y: Pointer, sizes: PlanesSizes, splits: Divisor, TILE: tl.constexpr) -> None:
    """A program averages `TILE.planes` planes, or one split of each, and reads them once.

    With more than one split, `y` holds the partials as `[planes, splits]`.
    """
    sizes = PlanesSizes(*unspecialized.decode_ints(sizes, TILE.int64_offsets))
    splits = unspecialized.decode_divisor(splits, TILE.int64_offsets)
    tile_index, split = divide(tl.program_id(0), splits)
    first_plane = tile_index * TILE.planes
    plane = first_plane + tl.arange(0, TILE.planes)
    exists = plane < sizes.plane_count
    plane_start = (plane * sizes.plane_size)[:, None]
    plane_stop = tl.where(exists, (plane + 1) * sizes.plane_size, 0)[:, None]
    # The tensor may end partway through a vector. The loop stops before that vector, so as not to overrun.
    whole_vectors_stop = sizes.plane_count * sizes.plane_size // 8 * 8  # This really rounds down.
    rounded_stop = tl.minimum(((plane_stop + 7) >> 3) * 8, whole_vectors_stop)

    vector_sums = tiles.zeros(x, TILE.planes, TILE.pixels // 8)
    split_start = split * sizes.split_iterations * TILE.pixels
    split_stop = tl.minimum(split_start + sizes.split_iterations * TILE.pixels, sizes.rounded_size)
    for first in range(split_start, split_stop, TILE.pixels):
        rounded_start = (plane_start >> 3) * 8
        offset = rounded_start + (first + tl.arange(0, TILE.pixels))[None, :]
        tile = tiles.to_accumulator(tl.load(x + offset, offset < rounded_stop, other=0.0))
        if not TILE.aligned:
            # As an unsigned number, a position before the plane is huge. So one comparison tests both ends.
            in_plane = (offset - plane_start).to(tl.uint64 if TILE.int64_offsets else tl.uint32)
            tile = tl.where(in_plane < sizes.plane_size, tile, 0.0)
        vector_sums += tl.sum(tile.reshape(TILE.planes, TILE.pixels // 8, 8), 2)
    sums = tl.sum(vector_sums, 1)

    # The first split of any plane in that last, partial vector adds its elements with scalar loads.
    tile_stop = tl.minimum(first_plane + TILE.planes, sizes.plane_count) * sizes.plane_size
    if (split == 0) & (tile_stop > whole_vectors_stop):
        tail = whole_vectors_stop + tl.arange(0, 8)[None, :]
        is_own = (tail >= plane_start) & (tail < plane_stop)
        pointers = x + tail + 0 * plane_start  # The last term broadcasts them to `[planes, 8]`.
        sums += tl.sum(tiles.to_accumulator(tl.load(pointers, is_own, other=0.0)), 1)
    tl.store(y + plane * splits.size + split, (sums / sizes.plane_size).to(y.dtype.element_ty), exists)
