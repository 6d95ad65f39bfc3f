"""Plans the ops in which an output pixel sums a rectangle of input pixels, for gather.cuh."""

import itertools
import math
from bisect import bisect_right
from collections.abc import Callable
from typing import Any, NamedTuple

from ..._gpu import Gpu
from ..._plan_tools import LINE_BYTES, SECTOR_BYTES, cdiv, floor_power_of_two, round_up
from ..planning import (
    INT32_LIMIT,
    WARP,
    Launch,
    Operand,
    clamp,
    divisor,
    even_share,
)
from ..source import Kernel
from .tile_plan import CONFLICT_FREE_TEAM, Layout, Tile, block_threads, lay_out, preferred_bytes

# Channels in a tile of planes: one strip's worth, which leaves the most room for rows.
_PLANE_CHANNELS = 8
# Instructions that a thread spends on starting a strip, on starting a column, and on each row of it.
_STRIP_COST, _COLUMN_COST, _ROW_COST = 90, 30, 70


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


class _Shape(NamedTuple):
    """A tile of the output: whole rows, or a piece of one."""

    channels: int
    rows: int
    columns: int


class _Problem(NamedTuple):
    source: Operand
    target: Operand
    rows: Axis
    columns: Axis
    reach: Reach
    staged: bool  # whether the input passes through shared memory

    @property
    def by_pixel(self) -> bool:
        return self.source.by_pixel or self.target.by_pixel

    def capacity(self, shape: _Shape) -> int:
        """Input pixels that a tile has room for."""
        rows, columns = self.rows, self.columns
        if not self.staged:
            return 0
        if shape.columns < columns.output:
            pixels = (self.reach(rows, 1) - 1) * columns.input + self.reach(columns, shape.columns)
            return min(pixels, self.source.pixels)
        height = rows.input if shape.rows == rows.output else min(self.reach(rows, shape.rows), rows.input)
        return height * columns.input

    def layout(self, shape: _Shape) -> Layout:
        pixels, width = shape.rows * shape.columns, self.columns.output
        grain = pixels if shape.columns == width else math.gcd(shape.columns, width)
        return lay_out(
            Tile(self.target, shape.channels, pixels, grain),
            Tile(self.source, shape.channels, max(self.capacity(shape), 1), 1),
        )

    def shape_within(self, budget: int) -> _Shape:
        """Grow a tile along a row, then down the plane, then along the channels."""
        target, pack = self.target, self.target.pack
        line = LINE_BYTES // target.dtype.itemsize
        # Even over budget, a tile moves whole sectors of pixels and whole cache lines of planes.
        fewest = min(target.channels, SECTOR_BYTES // target.dtype.itemsize if self.by_pixel else 1)
        shortest = min(target.width, line)

        def largest(total: int, shape: Callable[[int], _Shape]) -> int:
            counts = range(1, min(total, budget) + 1)
            return bisect_right(counts, budget, key=lambda n: self.layout(shape(n)).shared_bytes)

        channels = min(target.channels, line if self.by_pixel else _PLANE_CHANNELS)
        while channels // 2 >= fewest and self.layout(_Shape(channels, 1, shortest)).shared_bytes > budget:
            channels = round_up(channels // 2, fewest)

        rows = largest(target.height, lambda n: _Shape(channels, n, target.width))
        if not rows:
            most = max(shortest, largest(target.width, lambda n: _Shape(channels, 1, n)))
            columns = round_up(even_share(target.width, most // pack * pack or most), pack)
            return _Shape(channels, 1, min(columns, target.width))
        if rows < target.height:
            return _Shape(channels, even_share(target.height, rows), target.width)
        most = largest(target.channels, lambda n: _Shape(n, rows, target.width))
        return _Shape(
            max(channels, most if most == target.channels else most // pack * pack), rows, target.width
        )


def gather(
    kernel: Kernel,
    source: Operand,
    target: Operand,
    reach: Reach,
    gpu: Gpu,
    shifts: tuple[int, int] = (0, 0),
    batch: int = 8,
) -> Launch:
    """`batch` is the rule's BATCH."""
    rows, columns = Axis(source.height, target.height, shifts[0]), Axis(source.width, target.width, shifts[1])
    if all(o.image_stride == o.channels * o.channel_stride for o in (source, target)):
        source, target = (
            o._replace(images=1, channels=o.images * o.channels, image_stride=0) for o in (source, target)
        )
    fits = rows.fits_32_bits and columns.fits_32_bits and source.pixels < INT32_LIMIT
    problem = _Problem(source, target, rows, columns, reach, fits)
    budget = preferred_bytes((source, target), gpu)
    shape = problem.shape_within(budget)
    if problem.layout(shape).shared_bytes > gpu.block_shared_bytes:
        problem = problem._replace(staged=False)
        shape = problem.shape_within(budget)
    (target_staging, source_staging), shared_bytes = problem.layout(shape)
    capacity = problem.capacity(shape)

    team = min(CONFLICT_FREE_TEAM, floor_power_of_two(shape.channels // batch)) if problem.by_pixel else 1
    threads = block_threads(shape.channels * (shape.rows * shape.columns + capacity) // 2, shared_bytes)
    groups = team * cdiv(shape.channels, team * batch)
    lanes, band_rows = _cut_into_strips(shape, groups, WARP // team, threads)
    bands = cdiv(shape.rows, band_rows)
    strips = groups * lanes * bands
    tiles = (
        cdiv(target.channels, shape.channels),
        cdiv(target.width, shape.columns),
        cdiv(target.height, shape.rows),
    )
    return Launch.of(
        kernel,
        target.images * math.prod(tiles),
        shared_bytes,
        (rows.fields, columns.fields, target.channels, shape, tuple(map(divisor, tiles))),
        (team, band_rows, strips, divisor(lanes), divisor(bands), capacity, source_staging, target_staging),
        block=clamp(round_up(strips, WARP), threads // 2, threads),
    )


def _cut_into_strips(shape: _Shape, groups: int, warp_columns: int, threads: int) -> tuple[int, int]:
    """Return the lanes across a tile and the rows in a band with which its slowest thread is done soonest."""

    def cost(choice: tuple[int, int]) -> int:
        lanes, band_rows = choice
        rounds = cdiv(groups * lanes * cdiv(shape.rows, band_rows), threads)
        return rounds * (_STRIP_COST + cdiv(shape.columns, lanes) * (_COLUMN_COST + band_rows * _ROW_COST))

    # Fewer lanes than a warp has columns would put its threads in the same banks.
    lane_counts = {min(n, shape.columns) for n in range(warp_columns, threads + 1, warp_columns)}
    heights = {cdiv(shape.rows, bands) for bands in range(1, min(shape.rows, threads) + 1)}
    return min(itertools.product(sorted(lane_counts), sorted(heights, reverse=True)), key=cost)
