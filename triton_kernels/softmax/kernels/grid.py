"""Softmax's grid: each program takes `iterations` consecutive tiles of pixels, with all their channels.

With 8 tiles and 3 iterations, the programs take tiles 0..2, 3..5 and 6..7.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import unspecialized
from ...annotations import Int
from ..arguments import SoftmaxSizes


class ProgramTiles(NamedTuple):
    """A program's range of tiles of pixels, and the sizes of the whole tensor."""

    first_tile: Int
    iterations: Int
    channel_count: Int
    pixel_count: Int


@triton.jit
def program_tiles(sizes: SoftmaxSizes, TILE: tl.constexpr, ALGORITHM: tl.constexpr) -> ProgramTiles:
    sizes = SoftmaxSizes(*unspecialized.decode_ints(sizes, TILE.int64_offsets))
    channel_count = sizes.channel_count
    if ALGORITHM.flat_channels > 0:
        # With a constant count, the compiler drops the work on the tile's rows beyond the last channel.
        channel_count = tl.full((), ALGORITHM.flat_channels, channel_count.dtype)
    first_tile = tl.program_id(0).to(sizes.iterations.dtype) * sizes.iterations
    # With a constant 1 the kernel's loop vanishes, and so do the registers that it would hold on to.
    iterations = tl.minimum(sizes.iterations, sizes.pixel_tiles - first_tile) if ALGORITHM.loops else 1
    return ProgramTiles(first_tile, iterations, channel_count, sizes.pixel_count)
