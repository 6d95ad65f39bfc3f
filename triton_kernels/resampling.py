"""Plans for kernels in which each pixel of a dense result is made from other pixels of a source.

Finding those pixels takes divisions, so a program does it once for its pixels and then loops over channels.
"""

import math

from .._plan_tools import cdiv, power_of_two
from .device import Device, Launch
from .planning import (
    CHANNELS,
    NEITHER,
    PIXELS,
    VECTOR,
    Image,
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
_MIN_CHANNELS = 16
MAX_PIXELS = 1024  # in a tile


def plan_resampling(
    kernel: object,
    geometry: tuple[object, ...],
    source: Image,
    result: Image,
    run: int,
    reach: int,
    itemsize: int,
    gpu: Device,
    light: bool = True,
) -> Launch:
    """Plan a kernel whose last arguments are `geometry`, `inner`, the shares, strides, tile and accesses.

    `run` pixels at a time are adjacent in both tensors, and `reach` bounds the kernel's own arithmetic.
    A kernel that is not `light` holds several values per pixel, and gets half the tile.
    """
    inner = 1
    if source.is_dense_by_pixel and result.is_dense_by_pixel and result.channels < VECTOR:
        # RGB pixels are never aligned. So each image is seen as one plane, of `inner` values per pixel.
        inner, run = result.channels, 1
        source, result = source.as_one_plane(), result.as_one_plane()
    if source.can_merge_planes() and result.can_merge_planes() and result.access.unit == PIXELS:
        # An odd plane never starts on 16 bytes, but a row of 8 planes does.
        wanted = max(VECTOR // math.gcd(VECTOR, result.plane), power_of_two(cdiv(_ROW_LENGTH, result.plane)))
        group = math.gcd(wanted, result.images * result.channels)
        source, result = source.merge_planes(group), result.merge_planes(group)

    read, write = source.access, result.access
    if read.unit == PIXELS:
        read = read._replace(vector=math.gcd(read.vector, run))
    elements = tile_elements(itemsize) // (1 if light else 2)
    if write.unit == CHANNELS or (read.unit == CHANNELS and source.plane > 1):
        block = channel_block(result.channels)
        pixels, warps, fewest = min(elements // block, MAX_PIXELS), 8, 1
    else:
        if read.unit == CHANNELS:  # 1x1 planes: lanes are better spent on the result's pixels
            read = read._replace(unit=NEITHER, vector=1)
        pixels = best_block(result.pixels, (MAX_PIXELS, 256, 64), enough=0.75)
        block = min(elements // pixels, power_of_two(result.channels))
        warps, fewest = 4, cdiv(_MIN_CHANNELS, block)

    pixel_blocks, channel_blocks = cdiv(result.pixels, pixels), cdiv(result.channels, block)
    steps = span(channel_blocks, pixel_blocks, gpu, at_least=fewest)
    # The kernels take the result's plane to be a multiple of the source's vector.
    accesses = (write, read._replace(linear=False))
    tile = make_tile(block, pixels, accesses, is_wide(source.reach, result.reach, reach))
    programs, *sizes = shares(result, tile, steps)
    per_pixel = divisors(inner) if inner > 1 else None
    arguments = (*geometry, per_pixel, *sizes, source.strides, result.strides, tile, read, write)
    return Launch(kernel, programs, warps, arguments)
