"""Plans the ops that work along each pixel's channels, for pixels.cuh."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .._plan_tools import cdiv, floor_power_of_two, power_of_two
from .._schedule import Buffer
from .plan import (
    LINE_BYTES,
    SECTOR_BYTES,
    THREADS,
    THREADS_PER_PROCESSOR,
    WARP,
    Device,
    Operand,
    clamp,
    divisor,
)
from .source import Kernel, instantiate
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


def tiling(op: str, tensors: Sequence[Buffer], shares: tuple[int, int], device: Device) -> PixelTiling:
    """`tensors` are the input (two for backward), then the output.

    `shares` are the fewest channels worth a thread, and the most that one can take from a staged tile.
    """
    operands = _merge_images([Operand.of(tensor) for tensor in tensors])
    images, channels, pixels = operands[0].images, operands[0].channels, operands[0].pixels
    by_pixel = any(operand.by_pixel for operand in operands)
    largest_team = min(WARP, floor_power_of_two(channels // shares[0]))

    def layout_for(count: int) -> Layout:
        return lay_out(*(Tile(operand, channels, min(count, pixels), count) for operand in operands))

    # Tiles grow past the preferred size until they cover a cache line of each plane.
    plane_itemsizes = [operand.dtype.itemsize for operand in operands if not operand.by_pixel]
    wanted = max([THREADS // largest_team // 2, *(LINE_BYTES // size for size in plane_itemsizes)])
    preferred = preferred_bytes(operands, device)
    block_pixels = clamp(power_of_two(pixels), _FEWEST_PIXELS, _MOST_PIXELS)
    while block_pixels > _FEWEST_PIXELS and layout_for(block_pixels).shared_bytes > (
        preferred if block_pixels > wanted else device.tile_bytes
    ):
        block_pixels //= 2
    stagings, shared_bytes = layout_for(block_pixels)

    block = block_threads(channels * min(block_pixels, pixels), shared_bytes)
    smallest_team = power_of_two(cdiv(channels, shares[1]))
    staged = shared_bytes <= device.tile_bytes and smallest_team <= WARP
    if staged:
        conflicts = by_pixel and channels * operands[0].dtype.itemsize % SECTOR_BYTES == 0
        team = clamp(max(block // block_pixels, conflicts * CONFLICT_FREE_TEAM), smallest_team, largest_team)
    else:
        # In planes, a warp's access is longest with the smallest team that still fills the device.
        filling = power_of_two(cdiv(device.processors * THREADS_PER_PROCESSOR, images * pixels))
        team = largest_team if by_pixel or pixels < WARP else min(largest_team, filling, _PLANE_TEAM)
        block_pixels, shared_bytes = block // team, 0
    pieces = cdiv(pixels, block_pixels)
    fields = pixels, channels, block_pixels, divisor(pieces), team, staged, stagings[0], *stagings[-2:]
    first, last = operands[0].dtype, operands[-1].dtype
    if len(operands) == 2:
        kernel = instantiate(f"{op}.cu", f"{op}_forward", first, last)
    else:
        kernel = instantiate(f"{op}.cu", f"{op}_backward", last, first)
    return PixelTiling(kernel, images * pieces, block, shared_bytes, team, by_pixel, fields)


def _merge_images(operands: list[Operand]) -> list[Operand]:
    """Treat the batch as one long image where every operand allows it, so that tiles span images."""
    if operands[0].pixels == 1:
        operands = [operand._replace(pixel_stride=operand.image_stride) for operand in operands]
    if any(operand.image_stride != operand.pixels * operand.pixel_stride for operand in operands):
        return operands
    return [o._replace(images=1, height=o.images * o.height, image_stride=0) for o in operands]
