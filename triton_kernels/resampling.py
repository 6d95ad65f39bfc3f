"""Plans for kernels in which each pixel of a dense result is made from other pixels of a source.

Finding those pixels takes divisions, so a program does it once for its pixels and then loops over channels.
"""

import math
from collections.abc import Callable

import triton
import triton.language as tl

from .._gpu import Gpu
from .._plan_tools import cdiv, next_power_of_two
from . import unspecialized
from .channel_loop import plan_grid
from .division import Divisor, divide
from .matrix import CHANNELS, NEITHER, PIXELS, VECTOR, PixelMatrix
from .planning import (
    Launch,
    TileSpec,
    best_tile_length,
    channels_last_tile_width,
    make_tile,
    needs_int64,
    split_loops,
    tile_elements,
)
from .positional import Value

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
    geometry: Callable[[TileSpec], tuple[object, ...]],
    source: PixelMatrix,
    result: PixelMatrix,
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
    if (
        takes_inner
        and source.is_dense_channels_last
        and result.is_dense_channels_last
        and result.channels < VECTOR
    ):
        # RGB pixels are never aligned. So each image is seen as one plane, of `inner` values per pixel.
        inner, run = result.channels, 1
        source, result = source.as_one_channel(), result.as_one_channel()
    if source.can_merge_planes() and result.can_merge_planes() and result.access.contiguous_axis == PIXELS:
        # An odd plane never starts on 16 bytes, but a row of 8 planes does.
        wanted = max(
            VECTOR // math.gcd(VECTOR, result.plane_size),
            next_power_of_two(cdiv(_ROW_LENGTH, result.plane_size)),
        )
        group = math.gcd(wanted, result.images * result.channels)
        source, result = source.merge_planes(group), result.merge_planes(group)

    read, write = source.access, result.access
    if read.contiguous_axis == PIXELS:
        read = read._replace(vector=math.gcd(read.vector, run))
    if read.contiguous_axis == CHANNELS and write.contiguous_axis != CHANNELS:
        # A thread takes whole RGB pixels, and finds each once. With 1x1 planes, too, lanes are better spent
        # on the result's pixels.
        if result.channels <= _FEW_CHANNELS or source.plane_size == 1:
            read = read._replace(contiguous_axis=NEITHER, vector=1)
    if result.channels <= _FEW_CHANNELS:  # There is no loop to spread the set-up over, so the tile has to.
        tile_divisor = cdiv(tile_divisor, 2)
    block, pixels, warps = _tile_shape(
        result, {read.contiguous_axis, write.contiguous_axis}, tile_elements(itemsize), tile_divisor
    )

    # Programs on an SM, at the registers that these kernels usually take.
    resident = 4 if tile_divisor == 1 else 3 if warps == 4 else 2
    pixel_blocks, channel_blocks = cdiv(result.pixel_count, pixels), cdiv(result.channels, block)
    steps = split_loops(
        channel_blocks, pixel_blocks, gpu, resident=resident, min_iterations=cdiv(_MIN_CHANNELS, block)
    )
    # The kernels take the result's plane to be a multiple of the source's vector.
    accesses = (write, read._replace(gapless=False))
    tile = make_tile(block, pixels, accesses, needs_int64(source.max_offset, result.max_offset, reach))
    programs, *sizes = plan_grid(result, tile, steps)
    per_pixel = unspecialized.encode(Divisor.of(inner)) if inner > 1 else None
    arguments = (*geometry(tile), per_pixel, *sizes, source.strides, result.strides, tile, read, write)
    return Launch(kernel, programs, warps, arguments)


def _tile_shape(result: PixelMatrix, units: set[int], full_tile: int, divisor: int) -> tuple[int, int, int]:
    """Return a tile's channels and pixels, and the warps. `units` are the tensors' axes of stride 1."""
    elements, most_pixels = full_tile // divisor, MAX_PIXELS
    if divisor > 1:
        most_pixels = min(max(_HEAVY_PIXELS, elements // next_power_of_two(result.channels)), MAX_PIXELS)
    if CHANNELS not in units:
        lengths = [each for each in (MAX_PIXELS, 256, 64) if each <= most_pixels]
        pixels = best_tile_length(result.pixel_count, lengths, min_utilization=0.75)
        return min(elements // pixels, next_power_of_two(result.channels)), pixels, 4

    elements = max(elements, full_tile // 2)  # a vector for each thread
    block = channels_last_tile_width(result.channels)
    if PIXELS not in units:
        return block, min(elements // block, most_pixels), 8
    block = min(block, 32)
    long_runs = min(_TRANSPOSED_PIXELS, full_tile // block)  # They matter more than registers.
    return block, max(min(elements // block, most_pixels), long_runs), 8


@triton.jit
def split_pixels(within: Value, inner: Value, INT64: tl.constexpr) -> Value:
    """Split places in a plane of `inner` values per pixel into pixel and lane, and return `inner` too."""
    if inner is None:
        result = within, 0, 1
    else:
        divisor = unspecialized.decode_divisor(inner, INT64)
        pixel, lane = divide(within, divisor)
        result = pixel, lane, divisor.size
    return result
