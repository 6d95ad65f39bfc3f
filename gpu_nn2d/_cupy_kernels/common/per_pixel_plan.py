"""Plans the ops that work along each pixel's channels, for per_pixel.cuh.

A block owns all channels of some pixels, and a team of threads takes each pixel. The plan chooses the pixels
of a block, the size of a team, and whether the tiles are staged in shared memory.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ..._gpu import Gpu
from ..._plan_tools import LINE_BYTES, SECTOR_BYTES, cdiv, floor_power_of_two, next_power_of_two, round_up
from ..._schedule import Buffer
from ..planning import (
    MAX_THREADS,
    TARGET_THREADS_PER_SM,
    WARP,
    Divisor,
    ImageBatch,
    clamp,
    even_piece_size,
    three_block_bytes,
)
from .tile_plan import (
    CONFLICT_FREE_TEAM_SIZE,
    SharedLayout,
    Staging,
    TileSize,
    block_threads,
    lay_out,
    preferred_bytes,
)

_MIN_BLOCK_PIXELS = MAX_THREADS // WARP  # A team is at most a warp, so fewer pixels would leave warps idle.
_MAX_BLOCK_PIXELS = 16 * MAX_THREADS
# In an unstaged NCHW tile, each thread of a team reads a different cache line. Beyond this many, the extra
# lines cost more than the latency that the extra threads hide.
_MAX_UNSTAGED_NCHW_TEAM_SIZE = 8


class PixelTiling(NamedTuple):
    """Mirrors `PixelTiling` in common/per_pixel.cuh."""

    plane_size: int
    channels: int
    block_pixels: int
    blocks_per_image: Divisor
    team_size: int
    staged: bool
    first: Staging
    second: Staging
    output: Staging


class PerPixelPlan(NamedTuple):
    grid: int
    block: int
    shared_bytes: int
    tiling: PixelTiling
    any_channels_last: bool  # among the tensors
    tiles: list[TileSize]  # of each tensor


def plan_per_pixel(
    inputs: Sequence[Buffer],
    output: Buffer | None,
    gpu: Gpu,
    *,
    min_thread_channels: int,
    max_thread_channels: int,
    long_threads: bool = False,
    table_bytes: int = 0,
) -> PerPixelPlan:
    """Plan an op with one or two inputs. The second may have a single channel.

    Teams are small enough to give each thread `min_thread_channels`, if the tensors have that many. In a
    staged tile they are also large enough that no thread has more than `max_thread_channels`.

    With `long_threads`, blocks have half the threads and tiles a third more memory. Each thread then spreads
    its set-up over more pixels, which suits an op that moves few bytes to pay for it. Staged tiles leave
    the first `table_bytes` of shared memory to the op.
    """
    tensors = _merge_images([ImageBatch.of(tensor) for tensor in (*inputs, output) if tensor])
    first = tensors[0]
    images, channels, plane_size = first.images, first.channels, first.plane_size
    any_channels_last = any(tensor.channels_last for tensor in tensors)
    min_team_size = next_power_of_two(cdiv(channels, max_thread_channels))
    max_team_size = min(WARP, floor_power_of_two(channels // min_thread_channels))

    budget = min(preferred_bytes(tensors, gpu) * (4 if long_threads else 3) // 3, gpu.block_shared_bytes)
    block_pixels = _staged_block_pixels(tensors, max_team_size, budget, table_bytes, gpu)
    stagings, shared_bytes = _layout(tensors, block_pixels, table_bytes)
    block = block_threads(0 if long_threads else channels * min(block_pixels, plane_size), shared_bytes)
    staged = shared_bytes <= gpu.block_shared_bytes and min_team_size <= WARP
    if staged:
        team_size = floor_power_of_two(block // block_pixels)  # gives every thread a pixel
        # With pixels of this length, lanes that each took a pixel would conflict in shared memory's banks.
        if any_channels_last and channels * first.itemsize % SECTOR_BYTES == 0:
            team_size = max(team_size, CONFLICT_FREE_TEAM_SIZE)
        team_size = clamp(team_size, min_team_size, max_team_size)
        # Shrink the block until its warps all make the same number of iterations.
        block = round_up(even_piece_size(block_pixels * team_size, max_size=block), WARP)
    else:
        team_size = max_team_size
        if not any_channels_last and plane_size >= WARP:
            # In NCHW a warp reads WARP / team_size consecutive pixels. So take the smallest team that still
            # fills the GPU.
            filling = next_power_of_two(cdiv(gpu.sm_count * TARGET_THREADS_PER_SM, first.pixel_count))
            team_size = min(team_size, filling, _MAX_UNSTAGED_NCHW_TEAM_SIZE)
        block_pixels, shared_bytes = block // team_size, 0

    blocks_per_image = cdiv(plane_size, block_pixels)
    return PerPixelPlan(
        grid=images * blocks_per_image,
        block=block,
        shared_bytes=shared_bytes,
        tiling=PixelTiling(
            plane_size=plane_size,
            channels=channels,
            block_pixels=block_pixels,
            blocks_per_image=Divisor.of(blocks_per_image),
            team_size=team_size,
            staged=staged,
            first=stagings[0],
            second=stagings[len(inputs) - 1],
            output=stagings[-1],
        ),
        any_channels_last=any_channels_last,
        tiles=_tiles(tensors, block_pixels),
    )


def _tiles(tensors: Sequence[ImageBatch], block_pixels: int) -> list[TileSize]:
    return [
        TileSize(
            tensor,
            channels=tensor.channels,
            pixels=min(block_pixels, tensor.plane_size),
            first_pixel_multiple=block_pixels,
        )
        for tensor in tensors
    ]


def _layout(tensors: Sequence[ImageBatch], block_pixels: int, table_bytes: int) -> SharedLayout:
    return lay_out(*_tiles(tensors, block_pixels), offset=table_bytes)


def _staged_block_pixels(
    tensors: Sequence[ImageBatch], max_team_size: int, normal_budget: int, table_bytes: int, gpu: Gpu
) -> int:
    """Return the largest tile, in pixels, that fits its budget of shared memory and leaves enough blocks.

    There are two budgets, because a tile needs a certain number of pixels, `needed_pixels`, to
    read NCHW planes efficiently and to occupy half of a block's threads. With many channels, the normal
    budget holds fewer than that. So a tile of `needed_pixels` or fewer gets the larger `max_budget`.
    """
    images, plane_size = tensors[0].images, tensors[0].plane_size
    efficient_runs = [_efficient_run_pixels(tensor) for tensor in tensors if not tensor.channels_last]
    needed_pixels = max([MAX_THREADS // max_team_size // 2, *efficient_runs])
    misaligned = any(map(_has_misaligned_planes, tensors))
    max_budget = gpu.block_shared_bytes if misaligned else three_block_bytes(gpu)
    bandwidth_bound = sum(tensor.nbytes for tensor in tensors) >= gpu.saturation_bytes

    def is_acceptable(pixels: int) -> bool:
        blocks = images * cdiv(plane_size, pixels)
        if bandwidth_bound and 2 * blocks < gpu.sm_count:  # Over half of the SMs would have no block.
            return False
        budget = normal_budget if pixels > needed_pixels else max_budget
        return _layout(tensors, pixels, table_bytes).shared_bytes <= budget

    largest = clamp(next_power_of_two(plane_size), _MIN_BLOCK_PIXELS, _MAX_BLOCK_PIXELS)
    candidates = {largest >> shift for shift in range(largest.bit_length())}
    candidates |= {pixels for pixels in efficient_runs if pixels < largest}
    for pixels in sorted(candidates, reverse=True):
        if pixels > _MIN_BLOCK_PIXELS and is_acceptable(pixels):
            return pixels
    return _MIN_BLOCK_PIXELS


def _has_misaligned_planes(tensor: ImageBatch) -> bool:
    """Whether it is NCHW, with planes that start partway through a sector."""
    return not tensor.channels_last and tensor.channel_stride * tensor.itemsize % SECTOR_BYTES != 0


def _efficient_run_pixels(tensor: ImageBatch) -> int:
    """Return how many pixels of an NCHW plane a tile should take.

    That is a cache line. A misaligned run also touches a sector that it only partly uses, so it takes a line
    and a half to use 85% of what it fetches.
    """
    return (LINE_BYTES * 3 // 2 if _has_misaligned_planes(tensor) else LINE_BYTES) // tensor.itemsize


def _merge_images(tensors: list[ImageBatch]) -> list[ImageBatch]:
    """Treat the batch as one tall image if every tensor's strides allow it, so that tiles can span images."""
    if tensors[0].plane_size == 1:
        tensors = [tensor._replace(pixel_stride=tensor.image_stride) for tensor in tensors]
    if any(tensor.image_stride != tensor.plane_size * tensor.pixel_stride for tensor in tensors):
        return tensors
    return [
        tensor._replace(images=1, height=tensor.images * tensor.height, image_stride=0) for tensor in tensors
    ]
