"""Plans the ops in which an output pixel sums a rectangle of input pixels, for gather.cuh."""

import math
from bisect import bisect_right
from collections.abc import Callable
from typing import Any, NamedTuple

from .plan import (
    INT32_LIMIT,
    LINE_BYTES,
    THREADS,
    Device,
    Launch,
    Operand,
    ceil_div,
    divisor,
    even_share,
    round_up,
)
from .source import Kernel
from .tile_plan import CONFLICT_FREE_TEAM, Layout, Tile, lay_out, preferred_bytes

_SHARING_CHANNELS = 16  # A thread finds a pixel's rectangle once, and should use it for this many.


class Axis(NamedTuple):
    input: int
    output: int
    shift: int = 0

    @property
    def fields(self) -> tuple[Any, ...]:
        return divisor(self.input), divisor(self.output), self.shift

    @property
    def fits_32_bits(self) -> bool:
        return (self.input + 1) * (self.output + 1) + abs(self.shift) < INT32_LIMIT


# How many input positions a tile of this many outputs should have room for. A block that needs more
# reads them from the tensor instead.
Reach = Callable[[Axis, int], int]


def gather(
    kernel: Kernel, source: Operand, target: Operand, shifts: tuple[int, int], reach: Reach, device: Device
) -> Launch:
    rows, columns = Axis(source.height, target.height, shifts[0]), Axis(source.width, target.width, shifts[1])
    if all(o.image_stride == o.channels * o.channel_stride for o in (source, target)):
        source, target = (
            o._replace(images=1, channels=o.images * o.channels, image_stride=0) for o in (source, target)
        )
    by_pixel = source.by_pixel or target.by_pixel
    budget = preferred_bytes((source, target), device)

    def capacity(height: int, width: int) -> int:
        if height == rows.output and width == columns.output:
            return source.pixels
        if width == columns.output:
            return min(reach(rows, height), rows.input) * columns.input
        return min((reach(rows, 1) - 1) * columns.input + reach(columns, width), source.pixels)

    def layout(channels: int, height: int, width: int, staged: bool = True) -> Layout:
        grain = height * width if width == columns.output else math.gcd(width, columns.output)
        return lay_out(
            Tile(target, channels, height * width, grain),
            Tile(source, channels, capacity(height, width) if staged else 1, 1),
        )

    def largest(total: int, size: Callable[[int], Layout], limit: int = budget) -> int:
        return bisect_right(range(1, min(total, limit) + 1), limit, key=lambda n: size(n).shared_bytes)

    pack, width = target.pack, columns.output
    channels = min(target.channels, LINE_BYTES // target.dtype.itemsize if by_pixel else _SHARING_CHANNELS)
    shortest = min(width, LINE_BYTES // target.dtype.itemsize)
    fewest = min(channels, 2 * pack if by_pixel else 1)
    staged = rows.fits_32_bits and columns.fits_32_bits and source.pixels < INT32_LIMIT
    staged = staged and layout(fewest, 1, shortest).shared_bytes <= device.tile_bytes
    while channels // 2 >= fewest and layout(channels, 1, shortest, staged).shared_bytes > budget:
        channels = round_up(channels // 2, fewest)

    height = largest(rows.output, lambda n: layout(channels, n, columns.output, staged))
    if height == rows.output:
        most = largest(target.channels, lambda n: layout(n, height, columns.output, staged))
        channels = most if most == target.channels or most < pack else most // pack * pack
    elif height:
        height = even_share(rows.output, height)
    else:
        most = max(shortest, largest(columns.output, lambda n: layout(channels, 1, n, staged)))
        height, width = 1, min(width, round_up(even_share(width, most // pack * pack or most), pack))

    def busy(team: int) -> float:
        """The share of threads at work, less what finding a rectangle costs for too few channels."""
        threads, share = height * width * team, ceil_div(channels, team)
        return threads / round_up(threads, THREADS) * channels / (team * (share + _SHARING_CHANNELS / 2))

    fewest_members = CONFLICT_FREE_TEAM if by_pixel and channels >= _SHARING_CHANNELS else 1
    team = max((1 << power for power in range(9) if 1 << power >= fewest_members), key=busy)
    (target_staging, source_staging), shared_bytes = layout(channels, height, width, staged)
    counts = (
        ceil_div(target.channels, channels),
        ceil_div(columns.output, width),
        ceil_div(rows.output, height),
    )
    return Launch.of(
        kernel,
        target.images * math.prod(counts),
        shared_bytes,
        (rows.fields, columns.fields, target.channels, channels, height, divisor(width)),
        tuple(map(divisor, counts)),
        (team, capacity(height, width) if staged else 0, source_staging, target_staging),
    )
