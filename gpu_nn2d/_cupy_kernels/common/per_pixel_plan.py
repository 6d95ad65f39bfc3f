"""Plans the ops that work along each pixel's channels, for pixels.cuh."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._gpu import Gpu
from ..._plan_tools import LINE_BYTES, SECTOR_BYTES, cdiv, floor_power_of_two, next_power_of_two, round_up
from ..._schedule import Buffer
from ..planning import (
    THREADS,
    THREADS_PER_PROCESSOR,
    WARP,
    Operand,
    clamp,
    divisor,
    even_share,
    three_block_bytes,
)
from ..source import Kernel, instantiate
from .tile_plan import CONFLICT_FREE_TEAM, Layout, Tile, block_threads, lay_out, preferred_bytes

_FEWEST_PIXELS = THREADS // WARP  # A team is at most a warp, so fewer would leave warps idle.
_PLANE_TEAM = 8  # Each member reads its own cache line, and more would cost more than they hide.
_MOST_PIXELS = 16 * THREADS


class PixelTiling(NamedTuple):
    kernel: Kernel
    grid: int
    block: int
    shared_bytes: int
    team: int
    by_pixel: bool  # whether any operand is
    fields: tuple[Any, ...]


def tiling(op: str, tensors: Sequence[Buffer], shares: tuple[int, int], gpu: Gpu) -> PixelTiling:
    """`tensors` are the input (two for backward), then the output.

    `shares` are the fewest channels worth a thread, and the most that one can take from a staged tile.
    """
    operands = _merge_images([Operand.of(tensor) for tensor in tensors])
    images, channels, pixels = operands[0].images, operands[0].channels, operands[0].pixels
    by_pixel = any(operand.by_pixel for operand in operands)
    largest_team = min(WARP, floor_power_of_two(channels // shares[0]))

    def layout_for(count: int) -> Layout:
        return lay_out(*(Tile(operand, channels, min(count, pixels), count) for operand in operands))

    # Tiles grow past the preferred size until they cover a cache line of each plane, or more where planes
    # start partway through a sector. They shrink where the device would otherwise be half empty.
    runs = [_run_pixels(operand) for operand in operands if not operand.by_pixel]
    wanted = max([THREADS // largest_team // 2, *runs])
    preferred = preferred_bytes(operands, gpu)
    most_bytes = gpu.block_shared_bytes if any(map(_straddles, operands)) else three_block_bytes(gpu)
    busy = sum(operand.size * operand.dtype.itemsize for operand in operands) >= gpu.saturation_bytes

    def suits(count: int) -> bool:
        fills = not busy or 2 * images * cdiv(pixels, count) >= gpu.sm_count
        return fills and layout_for(count).shared_bytes <= (preferred if count > wanted else most_bytes)

    most = clamp(next_power_of_two(pixels), _FEWEST_PIXELS, _MOST_PIXELS)
    counts = {most >> shift for shift in range(most.bit_length())} | {count for count in runs if count < most}
    block_pixels = next(
        (n for n in sorted(counts, reverse=True) if n > _FEWEST_PIXELS and suits(n)), _FEWEST_PIXELS
    )
    stagings, shared_bytes = layout_for(block_pixels)

    block = block_threads(channels * min(block_pixels, pixels), shared_bytes)
    smallest_team = next_power_of_two(cdiv(channels, shares[1]))
    staged = shared_bytes <= gpu.block_shared_bytes and smallest_team <= WARP
    if staged:
        conflicts = by_pixel and channels * operands[0].dtype.itemsize % SECTOR_BYTES == 0
        sharing = floor_power_of_two(block // block_pixels)
        team = clamp(max(sharing, conflicts * CONFLICT_FREE_TEAM), smallest_team, largest_team)
        block = round_up(even_share(block_pixels * team, block), WARP)  # So each warp takes as many pixels.
    else:
        # In planes, a warp's access is longest with the smallest team that still fills the device.
        filling = next_power_of_two(cdiv(gpu.sm_count * THREADS_PER_PROCESSOR, images * pixels))
        team = largest_team if by_pixel or pixels < WARP else min(largest_team, filling, _PLANE_TEAM)
        block_pixels, shared_bytes = block // team, 0
    pieces = cdiv(pixels, block_pixels)
    fields = pixels, channels, block_pixels, divisor(pieces), team, staged, stagings[0], *stagings[-2:]
    first, last = operands[0].dtype, operands[-1].dtype
    if len(operands) == 2:
        kernel = instantiate(f"{op}/kernels.cu", f"{op}_forward", first, last)
    else:
        kernel = instantiate(f"{op}/kernels.cu", f"{op}_backward", last, first)
    return PixelTiling(kernel, images * pieces, block, shared_bytes, team, by_pixel, fields)


def _straddles(operand: Operand) -> bool:
    """Whether it has planes that start partway through a sector."""
    return not operand.by_pixel and operand.channel_stride * operand.dtype.itemsize % SECTOR_BYTES != 0


def _run_pixels(operand: Operand) -> int:
    """Return how many pixels of a plane use 85% of the sectors that they touch."""
    return (LINE_BYTES * 3 // 2 if _straddles(operand) else LINE_BYTES) // operand.dtype.itemsize


def _merge_images(operands: list[Operand]) -> list[Operand]:
    """Treat the batch as one long image where every operand allows it, so that tiles span images."""
    if operands[0].pixels == 1:
        operands = [operand._replace(pixel_stride=operand.image_stride) for operand in operands]
    if any(operand.image_stride != operand.pixels * operand.pixel_stride for operand in operands):
        return operands
    return [o._replace(images=1, height=o.images * o.height, image_stride=0) for o in operands]
