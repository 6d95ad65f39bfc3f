"""Plans the ops in which each output pixel sums a rectangle of input pixels.

gather.cuh explains tiles, strips and bands, with a diagram. The plan first finds the largest tile of the
output that fits in shared memory together with its inputs. It then divides that tile into strips.
"""

import math
from bisect import bisect_right
from collections.abc import Callable
from typing import NamedTuple

from ..._gpu import Gpu
from ..._plan_tools import LINE_BYTES, SECTOR_BYTES, cdiv, floor_power_of_two, round_up
from ..planning import INT32_LIMIT, WARP, Divisor, ImageBatch, Launch, clamp, even_piece_size
from ..source import Kernel
from .tile_plan import (
    CONFLICT_FREE_TEAM_SIZE,
    SharedLayout,
    Staging,
    TileSize,
    block_threads,
    lay_out,
    preferred_bytes,
)

_STRIP_CHANNELS = 8  # `SumRule::STRIP_CHANNELS` in gather.cuh
# An NCHW tile starts with the channels of one strip, which leaves as much memory as possible for rows.
_NCHW_TILE_CHANNELS = _STRIP_CHANNELS
# The instructions that a thread spends on starting a strip, on starting a column, and on each row of it.
_STRIP_COST, _COLUMN_COST, _ROW_COST = 90, 30, 70


class Axis(NamedTuple):
    """Mirrors `Axis` in common/gather.cuh."""

    input: Divisor
    output: Divisor
    padding: int


class GatherIntegers(NamedTuple):
    """Mirrors the end of `GatherArgs` in common/gather.cuh."""

    rows: Axis
    columns: Axis
    channels: int
    block_channels: int
    block_rows: int
    block_columns: int
    channel_tiles: Divisor
    column_tiles: Divisor
    row_tiles: Divisor
    team_size: int
    band_rows: int
    strips: int
    strips_across: Divisor
    bands: Divisor
    input_capacity: int
    input_staging: Staging
    output_staging: Staging


class AxisSizes(NamedTuple):
    """The heights, or the widths, of a kernel's input and output."""

    input: int
    output: int
    padding: int = 0  # before the first position

    def for_kernel(self) -> Axis:
        return Axis(Divisor.of(self.input), Divisor.of(self.output), self.padding)

    @property
    def fits_int32(self) -> bool:
        """Whether windows can be found in 32 bits. Pooling multiplies a position by the other size."""
        return (self.input + 1) * (self.output + 1) + abs(self.padding) < INT32_LIMIT


# Given an axis and a number of consecutive outputs, returns how many input positions to leave room for. It
# may be too few for some blocks, which then read their inputs straight from the tensor.
InputExtent = Callable[[AxisSizes, int], int]


class _TileShape(NamedTuple):
    """A tile of the output. It is either full rows, or a piece of one row."""

    channels: int
    rows: int
    columns: int


class _TileSearch(NamedTuple):
    """Finds the shared memory that a tile needs, and the largest tile within a budget."""

    source: ImageBatch
    target: ImageBatch
    rows: AxisSizes
    columns: AxisSizes
    input_extent: InputExtent
    stages_input: bool  # The output is always staged.

    @property
    def any_channels_last(self) -> bool:
        return self.source.channels_last or self.target.channels_last

    def input_capacity(self, shape: _TileShape) -> int:
        """Return the input pixels to leave room for. A block stages one range of the flattened plane."""
        rows, columns = self.rows, self.columns
        if not self.stages_input:
            return 0
        if shape.columns < columns.output:
            # The range runs from the first window's top row to the last window's bottom row, so it includes
            # the full width of all rows but one.
            full_rows = self.input_extent(rows, 1) - 1
            pixels = full_rows * columns.input + self.input_extent(columns, shape.columns)
            return min(pixels, self.source.plane_size)
        if shape.rows == rows.output:
            return rows.input * columns.input
        return min(self.input_extent(rows, shape.rows), rows.input) * columns.input

    def layout(self, shape: _TileShape) -> SharedLayout:
        """Lay out the output's tile, and then the input's."""
        pixels, width = shape.rows * shape.columns, self.columns.output
        multiple = pixels if shape.columns == width else math.gcd(shape.columns, width)
        input_pixels = max(self.input_capacity(shape), 1)
        return lay_out(
            TileSize(self.target, shape.channels, pixels, first_pixel_multiple=multiple),
            TileSize(self.source, shape.channels, input_pixels, first_pixel_multiple=1),
        )

    def largest_tile(self, budget: int) -> _TileShape:
        """Grow a tile along a row, then down the plane, then along the channels, up to `budget` bytes."""
        target, vector_size = self.target, self.target.vector_size
        line_elements = LINE_BYTES // target.itemsize
        # Even if it exceeds the budget, a tile takes a sector of each channels_last pixel, and a cache line
        # of each NCHW row.
        min_channels = min(target.channels, SECTOR_BYTES // target.itemsize if self.any_channels_last else 1)
        min_columns = min(target.width, line_elements)

        def largest_count(limit: int, shape_with: Callable[[int], _TileShape]) -> int:
            """Return the largest n up to `limit` for which `shape_with(n)` fits the budget, or else 0."""
            counts = range(1, min(limit, budget) + 1)
            return bisect_right(counts, budget, key=lambda n: self.layout(shape_with(n)).shared_bytes)

        channels = min(target.channels, line_elements if self.any_channels_last else _NCHW_TILE_CHANNELS)
        while channels // 2 >= min_channels:
            if self.layout(_TileShape(channels, rows=1, columns=min_columns)).shared_bytes <= budget:
                break
            channels = round_up(channels // 2, min_channels)

        rows = largest_count(target.height, lambda n: _TileShape(channels, rows=n, columns=target.width))
        if not rows:  # Not even one row fits. Cut it into equal pieces, of whole vectors if possible.
            fitting = largest_count(target.width, lambda n: _TileShape(channels, rows=1, columns=n))
            max_columns = max(min_columns, fitting)
            max_columns = max_columns // vector_size * vector_size or max_columns
            columns = round_up(even_piece_size(target.width, max_columns), vector_size)
            return _TileShape(channels, rows=1, columns=min(columns, target.width))
        if rows < target.height:
            return _TileShape(channels, rows=even_piece_size(target.height, rows), columns=target.width)
        # Whole planes fit, so add channels: all of them, or else a multiple of the vector size.
        fitting = largest_count(target.channels, lambda n: _TileShape(n, rows, target.width))
        if fitting < target.channels:
            fitting = fitting // vector_size * vector_size
        return _TileShape(max(channels, fitting), rows, target.width)


def plan_gather(
    kernel: Kernel,
    source: ImageBatch,
    target: ImageBatch,
    gpu: Gpu,
    *,
    input_extent: InputExtent,
    top: int = 0,
    left: int = 0,
    strip_channels: int = _STRIP_CHANNELS,
) -> Launch:
    """`top` and `left` are the padding, and `strip_channels` is the STRIP_CHANNELS of the kernel's rule."""
    rows = AxisSizes(source.height, target.height, padding=top)
    columns = AxisSizes(source.width, target.width, padding=left)
    if _planes_are_evenly_spaced(source) and _planes_are_evenly_spaced(target):
        source, target = _as_one_image(source), _as_one_image(target)

    fits_int32 = rows.fits_int32 and columns.fits_int32 and source.plane_size < INT32_LIMIT
    search = _TileSearch(source, target, rows, columns, input_extent=input_extent, stages_input=fits_int32)
    budget = preferred_bytes((source, target), gpu)
    shape = search.largest_tile(budget)
    if (
        search.layout(shape).shared_bytes > gpu.block_shared_bytes
    ):  # Even the smallest tile's inputs overflow.
        search = search._replace(stages_input=False)
        shape = search.largest_tile(budget)
    (output_staging, input_staging), shared_bytes = search.layout(shape)
    input_capacity = search.input_capacity(shape)

    team_size = 1
    if search.any_channels_last:
        team_size = min(CONFLICT_FREE_TEAM_SIZE, floor_power_of_two(shape.channels // strip_channels))
    mean_tile_elements = shape.channels * (shape.rows * shape.columns + input_capacity) // 2
    threads = block_threads(mean_tile_elements, shared_bytes)
    channel_strips = team_size * cdiv(shape.channels, team_size * strip_channels)
    strips = _fastest_strips(shape, channel_strips, team_size, threads)

    channel_tiles = cdiv(target.channels, shape.channels)
    column_tiles = cdiv(target.width, shape.columns)
    row_tiles = cdiv(target.height, shape.rows)
    return Launch.of(
        kernel,
        grid=target.images * channel_tiles * column_tiles * row_tiles,
        block=clamp(round_up(strips.total, WARP), threads // 2, threads),
        shared_bytes=shared_bytes,
        integers=GatherIntegers(
            rows=rows.for_kernel(),
            columns=columns.for_kernel(),
            channels=target.channels,
            block_channels=shape.channels,
            block_rows=shape.rows,
            block_columns=shape.columns,
            channel_tiles=Divisor.of(channel_tiles),
            column_tiles=Divisor.of(column_tiles),
            row_tiles=Divisor.of(row_tiles),
            team_size=team_size,
            band_rows=strips.band_rows,
            strips=strips.total,
            strips_across=Divisor.of(strips.across),
            bands=Divisor.of(cdiv(shape.rows, strips.band_rows)),
            input_capacity=input_capacity,
            input_staging=input_staging,
            output_staging=output_staging,
        ),
    )


def _planes_are_evenly_spaced(tensor: ImageBatch) -> bool:
    return tensor.image_stride == tensor.channels * tensor.channel_stride


def _as_one_image(tensor: ImageBatch) -> ImageBatch:
    """Treat all planes of the batch as the channels of one image, so that tiles can span images."""
    return tensor._replace(images=1, channels=tensor.images * tensor.channels, image_stride=0)


class _Strips(NamedTuple):
    """A way to divide a tile among the threads."""

    across: int
    band_rows: int
    total: int


def _fastest_strips(shape: _TileShape, channel_strips: int, team_size: int, threads: int) -> _Strips:
    """Return the division with which the block's slowest thread executes the fewest instructions.

    Large strips repeat less index arithmetic, but there must be enough of them to occupy the threads.
    `channel_strips` is the number of strips along the tile's channels.
    """

    def cost(strips: _Strips) -> int:
        column_cost = _COLUMN_COST + strips.band_rows * _ROW_COST
        strip_cost = _STRIP_COST + cdiv(shape.columns, strips.across) * column_cost
        return cdiv(strips.total, threads) * strip_cost

    # A warp should take neighbouring columns of one row. Split over several bands, it would have bank
    # conflicts.
    warp_columns = WARP // team_size
    across_choices = {min(n, shape.columns) for n in range(warp_columns, threads + 1, warp_columns)}
    band_choices = {cdiv(shape.rows, bands) for bands in range(1, min(shape.rows, threads) + 1)}
    candidates = (
        _Strips(across, band_rows, total=channel_strips * across * cdiv(shape.rows, band_rows))
        for across in sorted(across_choices)
        for band_rows in sorted(band_choices, reverse=True)
    )
    return min(candidates, key=cost)
