"""What padding and small-window pooling share: kernels that make each pixel from a few pixels of a tensor.

The tensor that such a kernel reads is its *source*, and the dense one that it writes is its *result*. In a
backward pass these are `grad_output` and `grad_input`. Every resampling kernel has this outline:

    region = program_region(...)            a tile of the result's pixels, and a range of channels
    find the source pixels of each one      This takes divisions, but it is the same for all channels.
    for each tile of channels:
        load, combine and store

A *row* is always a row of an image. Like pixels, rows are often counted through the whole batch:
`batch_row` is `image * height + row`.

`plan_resampling` chooses the tile and the grid, which `channel_loop.py` draws. First it may view both tensors
in one of two ways, so that stores vectorize where they otherwise could not:

- *Merged planes*, for NCHW. Each group of consecutive planes is viewed as one channel, and the planes within
  it as the images: see `PixelMatrix.merge_planes`. `[32, 256, 65, 65]` is seen as 1,024 channels of 8 planes.
  The kernel needs no code for this, but its "channel" then means a group, and its "image" a plane in a group.
- *Interleaved channels*, for channels_last with fewer channels than a vector. A pixel of 3 channels is never
  a whole, aligned vector. So each image is viewed as a single plane that holds all its values, and the kernel
  calls `deinterleave` to learn which pixel and channel each position is:

      position in the plane   0  1  2  3  4  5  6  7  8
      pixel                   0  0  0  1  1  1  2  2  2
      channel                 0  1  2  0  1  2  0  1  2
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from .._gpu import Gpu
from .._plan_tools import cdiv, next_power_of_two
from . import unspecialized
from .annotations import Fields, Indices, Int, Tile
from .channel_loop import Grid, plan_grid
from .division import Divisor, divide
from .matrix import CHANNELS, NEITHER, PIXELS, VECTOR, Access, PixelMatrix, Strides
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

MAX_TILE_PIXELS = 1024
# A tile that has been shrunk gives up pixels before channels, down to this many, because all its channels use
# the same offsets and weights.
_SHRUNK_TILE_PIXELS = 256
# A tile that changes the layout takes this many consecutive pixels of each plane. They seldom start on a
# sector. At 2 bytes a pixel they then fill 8 sectors' worth of the 9 that they touch, which is 89%.
_TRANSPOSING_TILE_PIXELS = 128
# A group of merged planes gets at least this many pixels where it can, so that its last tile wastes little.
_MERGED_GROUP_PIXELS = 4096
# A program loops over this many channels, to spread the cost of its divisions, if the GPU stays full enough.
_MIN_PROGRAM_CHANNELS = 32
FEW_CHANNELS = 4  # Up to this many, as in an RGB image, one tile holds them all and there is no loop.


class Resampling(NamedTuple):
    """The part of a plan that all resampling kernels have in common."""

    tile: TileSpec
    grid: Grid
    warps: int
    source_strides: Strides
    result_strides: Strides
    source_access: Access
    result_access: Access
    interleaved_channels: Divisor | None  # The encoded argument of `deinterleave`. None if not interleaved.

    def launch(self, kernel: Any, **own_arguments: Any) -> Launch:
        """Complete the plan with the arguments that are the kernel's own."""
        return Launch.of(
            kernel,
            programs=self.grid.programs,
            warps=self.warps,
            arguments=dict(
                own_arguments,
                grid_sizes=self.grid.sizes,
                grid_divisors=self.grid.divisors,
                source_strides=self.source_strides,
                result_strides=self.result_strides,
                TILE=self.tile,
                SOURCE=self.source_access,
                RESULT=self.result_access,
            ),
        )


def plan_resampling(
    source: PixelMatrix,
    result: PixelMatrix,
    itemsize: int,
    gpu: Gpu,
    *,
    max_offset: int,
    adjacent_pixels: int = 1,
    shrink_tile_by: int = 1,
    may_interleave: bool = True,
) -> Resampling:
    """Choose the view of the tensors, the tile and the grid.

    Args:
        max_offset: A bound on the integers that the kernel computes while it finds source pixels.
        adjacent_pixels: Each run of this many result pixels comes from consecutive source pixels, as a row
            does that is copied whole. Loads along pixels vectorize only within such a run.
        shrink_tile_by: A kernel that holds several values for each pixel needs more registers, and asks for
            a tile of 1/2 or 1/4 of the usual size.
        may_interleave: Whether the kernel calls `deinterleave`.
    """
    interleaved_channels = None
    both_channels_last = source.is_dense_channels_last and result.is_dense_channels_last
    if may_interleave and both_channels_last and result.channels < VECTOR:
        interleaved_channels = unspecialized.encode(Divisor.of(result.channels))
        source, result = source.as_one_channel(), result.as_one_channel()
        adjacent_pixels = 1
    if source.can_merge_planes() and result.can_merge_planes() and result.access.contiguous_axis == PIXELS:
        planes_per_group = _planes_per_group(result)
        source, result = source.merge_planes(planes_per_group), result.merge_planes(planes_per_group)

    source_access = _source_access(source, result, adjacent_pixels)
    if result.channels <= FEW_CHANNELS:
        # With no loop over channels to spread a program's set-up cost, a larger tile has to do that.
        shrink_tile_by = cdiv(shrink_tile_by, 2)
    shape = _tile_shape(result, source_access, itemsize, shrink_tile_by)
    tile = make_tile(
        shape.channels,
        shape.pixels,
        # Even in a gapless source, the kernel computes offsets from each pixel's image. Declaring a gap makes
        # the tile tell the compiler that all pixels of a source vector are in one image.
        accesses=(result.access, source_access._replace(gapless=False)),
        int64_offsets=needs_int64(source.max_offset, result.max_offset, max_offset),
    )

    # The programs that an SM holds, at the registers that these kernels usually take.
    resident = 4 if shrink_tile_by == 1 else 3 if shape.warps == 4 else 2
    iterations = split_loops(
        iterations=cdiv(result.channels, tile.channels),
        loops=cdiv(result.pixel_count, tile.pixels),
        gpu=gpu,
        resident=resident,
        min_iterations=cdiv(_MIN_PROGRAM_CHANNELS, tile.channels),
    )
    return Resampling(
        tile=tile,
        grid=plan_grid(result, tile, iterations),
        warps=shape.warps,
        source_strides=source.encoded_strides,
        result_strides=result.encoded_strides,
        source_access=source_access,
        result_access=result.access,
        interleaved_channels=interleaved_channels,
    )


def _planes_per_group(result: PixelMatrix) -> int:
    """Return how many planes to merge. Odd-sized planes are misaligned, but groups of 8 planes are not."""
    for_alignment = VECTOR // math.gcd(VECTOR, result.plane_size)
    for_length = next_power_of_two(cdiv(_MERGED_GROUP_PIXELS, result.plane_size))
    plane_count = result.images * result.channels
    return math.gcd(max(for_alignment, for_length), plane_count)  # Every group must be full.


def _source_access(source: PixelMatrix, result: PixelMatrix, adjacent_pixels: int) -> Access:
    """Return what the compiler may assume about the kernel's loads."""
    access = source.access
    if access.contiguous_axis == PIXELS:
        return access._replace(vector=math.gcd(access.vector, adjacent_pixels))
    changes_layout = access.contiguous_axis == CHANNELS and result.access.contiguous_axis != CHANNELS
    if changes_layout and (result.channels <= FEW_CHANNELS or source.plane_size == 1):
        # Hide that the channels are contiguous, so that a warp's lanes lie along the result's pixels. One
        # thread then takes all the channels of an RGB pixel, and finds its source only once. For a source of
        # 1x1 planes, too, the lanes are better spent on the result's pixels.
        return access._replace(contiguous_axis=NEITHER, vector=1)
    return access


class _TileShape(NamedTuple):
    channels: int
    pixels: int
    warps: int


def _tile_shape(result: PixelMatrix, source_access: Access, itemsize: int, shrink_by: int) -> _TileShape:
    """Make the tile long on whichever axes are contiguous in memory."""
    full_elements = tile_elements(itemsize)
    elements = full_elements // shrink_by
    all_channels = next_power_of_two(result.channels)
    max_pixels = MAX_TILE_PIXELS
    if shrink_by > 1:
        max_pixels = min(max(_SHRUNK_TILE_PIXELS, elements // all_channels), MAX_TILE_PIXELS)

    contiguous_axes = {source_access.contiguous_axis, result.access.contiguous_axis}
    if CHANNELS not in contiguous_axes:  # NCHW, or interleaved channels
        lengths = [length for length in (MAX_TILE_PIXELS, 256, 64) if length <= max_pixels]
        pixels = best_tile_length(result.pixel_count, lengths, min_utilization=0.75)
        return _TileShape(channels=min(elements // pixels, all_channels), pixels=pixels, warps=4)

    elements = max(elements, full_elements // 2)  # Each thread of 8 warps still gets a whole vector.
    channels = channels_last_tile_width(result.channels)
    if PIXELS not in contiguous_axes:  # channels_last
        return _TileShape(channels=channels, pixels=min(elements // channels, max_pixels), warps=8)

    # One tensor of each layout. Using whole sectors matters more here than saving registers.
    channels = min(channels, 32)
    min_pixels = min(_TRANSPOSING_TILE_PIXELS, full_elements // channels)
    pixels = max(min(elements // channels, max_pixels), min_pixels)
    return _TileShape(channels=channels, pixels=pixels, warps=8)


class Deinterleaved(NamedTuple):
    """Positions in a plane, as `pixel * channel_count + channel`."""

    pixel: Indices
    channel: Indices
    channel_count: Int


@triton.jit
def deinterleave(in_plane: Indices, interleaved_channels: Fields, INT64: tl.constexpr) -> Deinterleaved:
    """Split positions in a plane into pixel and channel. If channels are not interleaved, this is free."""
    if interleaved_channels is None:
        result = Deinterleaved(pixel=in_plane, channel=0, channel_count=1)
    else:
        channel_count = unspecialized.decode_divisor(interleaved_channels, INT64)
        pixel, channel = divide(in_plane, channel_count)
        result = Deinterleaved(pixel, channel, channel_count.size)
    return result


@triton.jit
def table_indices(entry: Indices, ENTRIES: tl.constexpr, TILE: tl.constexpr) -> Indices:
    """Prepare the indices for `look_up`, from the table entry that each of the tile's pixels takes.

    Padding's `backward_kernel` and pooling's `downsample_backward_kernel` each compute some values in a
    `[channels, ENTRIES]` table, and fill a tile from it.
    """
    channel = tl.arange(0, TILE.channels)
    return (channel[:, None] * ENTRIES + entry[None, :]).reshape(TILE.channels * TILE.pixels)


@triton.jit
def look_up(flat_table: Tile, indices: Indices, TILE: tl.constexpr) -> Tile:
    """Return the tile of `table[channel, entry[pixel]]`. This does not touch global memory."""
    return tl.gather(flat_table, indices, 0).reshape(TILE.channels, TILE.pixels)
