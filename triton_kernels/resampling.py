"""Plans for kernels in which each pixel of a dense result is made from other pixels of a source.

Finding those pixels takes divisions, so a program does it once for its pixels and then loops over channels.
"""

import math
from collections.abc import Callable

from .._gpu import Gpu
from .._plan_tools import cdiv, next_power_of_two
from .planning import (
    CHANNELS,
    NEITHER,
    PIXELS,
    VECTOR,
    Image,
    Launch,
    Tile,
    best_block,
    channel_block,
    divisors,
    is_wide,
    make_tile,
    shares,
    span,
    tile_elements,
)

# Rows of merged planes are made this long where they can be, so that the last tile of each wastes little.
_ROW_LENGTH = 4096
# Channels over which a program spreads the cost of its divisions, where the GPU is full enough.
_MIN_CHANNELS = 32
MAX_PIXELS = 1024  # in a tile
_HEAVY_PIXELS = 256  # in a smaller tile. Its channels then share each pixel's set-up.
_FEW_CHANNELS = 4
# A transposing tile's runs of planes straddle sectors. At 2 bytes a pixel, this many use 89% of them.
_TRANSPOSED_PIXELS = 128


def plan_resampling(
    kernel: object,
    geometry: Callable[[Tile], tuple[object, ...]],
    source: Image,
    result: Image,
    run: int,
    reach: int,
    itemsize: int,
    gpu: Gpu,
    tile_divisor: int = 1,
    takes_inner: bool = True,
) -> Launch:
    """Plan a kernel that ends in these arguments: `geometry(tile)`, `inner`, shares, strides, tile, accesses.

    `run` pixels at a time are adjacent in both tensors, and `reach` bounds the kernel's own arithmetic.
    A kernel that holds several values per pixel gets only `1 / tile_divisor` of the usual tile.
    `inner` is always None unless the kernel `takes_inner`.
    """
    inner = 1
    if takes_inner and source.is_dense_by_pixel and result.is_dense_by_pixel and result.channels < VECTOR:
        # RGB pixels are never aligned. So each image is seen as one plane, of `inner` values per pixel.
        inner, run = result.channels, 1
        source, result = source.as_one_plane(), result.as_one_plane()
    if source.can_merge_planes() and result.can_merge_planes() and result.access.unit == PIXELS:
        # An odd plane never starts on 16 bytes, but a row of 8 planes does.
        wanted = max(
            VECTOR // math.gcd(VECTOR, result.plane), next_power_of_two(cdiv(_ROW_LENGTH, result.plane))
        )
        group = math.gcd(wanted, result.images * result.channels)
        source, result = source.merge_planes(group), result.merge_planes(group)

    read, write = source.access, result.access
    if read.unit == PIXELS:
        read = read._replace(vector=math.gcd(read.vector, run))
    if read.unit == CHANNELS and write.unit != CHANNELS:
        # A thread takes whole RGB pixels, and finds each once. With 1x1 planes, too, lanes are better spent
        # on the result's pixels.
        if result.channels <= _FEW_CHANNELS or source.plane == 1:
            read = read._replace(unit=NEITHER, vector=1)
    if result.channels <= _FEW_CHANNELS:  # There is no loop to spread the set-up over, so the tile has to.
        tile_divisor = cdiv(tile_divisor, 2)
    block, pixels, warps = _tile_shape(result, {read.unit, write.unit}, tile_elements(itemsize), tile_divisor)

    # Programs on an SM, at the registers that these kernels usually take.
    resident = 4 if tile_divisor == 1 else 3 if warps == 4 else 2
    pixel_blocks, channel_blocks = cdiv(result.pixels, pixels), cdiv(result.channels, block)
    steps = span(channel_blocks, pixel_blocks, gpu, resident, at_least=cdiv(_MIN_CHANNELS, block))
    # The kernels take the result's plane to be a multiple of the source's vector.
    accesses = (write, read._replace(linear=False))
    tile = make_tile(block, pixels, accesses, is_wide(source.reach, result.reach, reach))
    programs, *sizes = shares(result, tile, steps)
    per_pixel = divisors(inner) if inner > 1 else None
    arguments = (*geometry(tile), per_pixel, *sizes, source.strides, result.strides, tile, read, write)
    return Launch(kernel, programs, warps, arguments)


def _tile_shape(result: Image, units: set[int], full_tile: int, divisor: int) -> tuple[int, int, int]:
    """Return a tile's channels and pixels, and the warps. `units` are the tensors' axes of stride 1."""
    elements, most_pixels = full_tile // divisor, MAX_PIXELS
    if divisor > 1:
        most_pixels = min(max(_HEAVY_PIXELS, elements // next_power_of_two(result.channels)), MAX_PIXELS)
    if CHANNELS not in units:
        lengths = [each for each in (MAX_PIXELS, 256, 64) if each <= most_pixels]
        pixels = best_block(result.pixels, lengths, enough=0.75)
        return min(elements // pixels, next_power_of_two(result.channels)), pixels, 4

    elements = max(elements, full_tile // 2)  # a vector for each thread
    block = channel_block(result.channels)
    if PIXELS not in units:
        return block, min(elements // block, most_pixels), 8
    block = min(block, 32)
    long_runs = min(_TRANSPOSED_PIXELS, full_tile // block)  # They matter more than registers.
    return block, max(min(elements // block, most_pixels), long_runs), 8
