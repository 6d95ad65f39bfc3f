"""Plans the ops in which each pixel of a result sums a rectangle of a source.

gather.cuh defines those words, and draws tiles and strips. The plan first finds the largest tile of the
result that fits in shared memory together with its windows. It then divides that tile into strips.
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

    source: Divisor
    result: Divisor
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
    channel_spacing: int
    strip_rows: int
    strips: int
    strips_across: Divisor
    strips_down: Divisor
    source_capacity: int
    source_staging: Staging
    result_staging: Staging


class AxisSizes(NamedTuple):
    """The heights, or the widths, of a kernel's source and result."""

    source: int
    result: int
    padding: int = 0  # before the first position

    def for_kernel(self) -> Axis:
        return Axis(Divisor.of(self.source), Divisor.of(self.result), self.padding)

    @property
    def fits_int32(self) -> bool:
        """Whether windows can be found in 32 bits. Pooling multiplies a position by the other size."""
        return (self.source + 1) * (self.result + 1) + abs(self.padding) < INT32_LIMIT


# Given an axis and a number of consecutive results, returns how many source positions to leave room for. It
# may be too few for some blocks, which then read their windows straight from the tensor.
SourceExtent = Callable[[AxisSizes, int], int]


class _TileShape(NamedTuple):
    """A tile of the result. It is either full rows, or a piece of one row."""

    channels: int
    rows: int
    columns: int


class _TileSearch(NamedTuple):
    """Finds the shared memory that a tile needs, and the largest tile within a budget."""

    source: ImageBatch
    result: ImageBatch
    rows: AxisSizes
    columns: AxisSizes
    source_extent: SourceExtent
    stages_source: bool  # The result is always staged.

    @property
    def any_channels_last(self) -> bool:
        return self.source.channels_last or self.result.channels_last

    def source_capacity(self, shape: _TileShape) -> int:
        """Return the source pixels to leave room for. A block stages one range of the flattened plane."""
        rows, columns = self.rows, self.columns
        if not self.stages_source:
            return 0
        if shape.columns < columns.result:
            # The range runs from the first window's top row to the last window's bottom row, so it includes
            # the full width of all rows but one.
            full_rows = self.source_extent(rows, 1) - 1
            pixels = full_rows * columns.source + self.source_extent(columns, shape.columns)
            return min(pixels, self.source.plane_size)
        if shape.rows == rows.result:
            return rows.source * columns.source
        return min(self.source_extent(rows, shape.rows), rows.source) * columns.source

    def layout(self, shape: _TileShape) -> SharedLayout:
        """Lay out the result's tile, and then the source's."""
        pixels, width = shape.rows * shape.columns, self.columns.result
        multiple = pixels if shape.columns == width else math.gcd(shape.columns, width)
        source_pixels = max(self.source_capacity(shape), 1)
        return lay_out(
            TileSize(self.result, shape.channels, pixels, first_pixel_multiple=multiple),
            TileSize(self.source, shape.channels, source_pixels, first_pixel_multiple=1),
        )

    def largest_tile(self, budget: int) -> _TileShape:
        """Grow a tile along a row, then down the plane, then along the channels, up to `budget` bytes."""
        result, vector_size = self.result, self.result.vector_size
        line_elements = LINE_BYTES // result.itemsize
        # Even if it exceeds the budget, a tile takes a sector of each channels_last pixel, and a cache line
        # of each NCHW row.
        min_channels = min(result.channels, SECTOR_BYTES // result.itemsize if self.any_channels_last else 1)
        min_columns = min(result.width, line_elements)

        def largest_count(limit: int, shape_with: Callable[[int], _TileShape]) -> int:
            """Return the largest n up to `limit` for which `shape_with(n)` fits the budget, or else 0."""
            counts = range(1, min(limit, budget) + 1)
            return bisect_right(counts, budget, key=lambda n: self.layout(shape_with(n)).shared_bytes)

        channels = min(result.channels, line_elements if self.any_channels_last else _NCHW_TILE_CHANNELS)
        while channels // 2 >= min_channels:
            if self.layout(_TileShape(channels, rows=1, columns=min_columns)).shared_bytes <= budget:
                break
            channels = round_up(channels // 2, min_channels)

        rows = largest_count(result.height, lambda n: _TileShape(channels, rows=n, columns=result.width))
        if not rows:  # Not even one row fits. Cut it into equal pieces, of whole vectors if possible.
            fitting = largest_count(result.width, lambda n: _TileShape(channels, rows=1, columns=n))
            max_columns = max(min_columns, fitting)
            max_columns = max_columns // vector_size * vector_size or max_columns
            columns = round_up(even_piece_size(result.width, max_columns), vector_size)
            return _TileShape(channels, rows=1, columns=min(columns, result.width))
        if rows < result.height:
            return _TileShape(channels, rows=even_piece_size(result.height, rows), columns=result.width)
        # Whole planes fit, so add channels: all of them, or else a multiple of the vector size.
        fitting = largest_count(result.channels, lambda n: _TileShape(n, rows, result.width))
        if fitting < result.channels:
            fitting = fitting // vector_size * vector_size
        return _TileShape(max(channels, fitting), rows, result.width)


def plan_gather(
    kernel: Kernel,
    source: ImageBatch,
    result: ImageBatch,
    gpu: Gpu,
    *,
    source_extent: SourceExtent,
    top: int = 0,
    left: int = 0,
    strip_channels: int = _STRIP_CHANNELS,
) -> Launch:
    """`top` and `left` are the padding, and `strip_channels` is the STRIP_CHANNELS of the kernel's rule."""
    rows = AxisSizes(source.height, result.height, padding=top)
    columns = AxisSizes(source.width, result.width, padding=left)
    if _planes_are_evenly_spaced(source) and _planes_are_evenly_spaced(result):
        source, result = _as_one_image(source), _as_one_image(result)

    fits_int32 = rows.fits_int32 and columns.fits_int32 and source.plane_size < INT32_LIMIT
    search = _TileSearch(source, result, rows, columns, source_extent=source_extent, stages_source=fits_int32)
    budget = preferred_bytes((source, result), gpu)
    shape = search.largest_tile(budget)
    if search.layout(shape).shared_bytes > gpu.block_shared_bytes:
        # Even the smallest tile's windows do not fit.
        search = search._replace(stages_source=False)
        shape = search.largest_tile(budget)
    (result_staging, source_staging), shared_bytes = search.layout(shape)
    source_capacity = search.source_capacity(shape)

    channel_spacing = 1
    if search.any_channels_last:  # Lanes avoid bank conflicts here just as those of a team do.
        channel_spacing = min(CONFLICT_FREE_TEAM_SIZE, floor_power_of_two(shape.channels // strip_channels))
    mean_tile_elements = shape.channels * (shape.rows * shape.columns + source_capacity) // 2
    threads = block_threads(mean_tile_elements, shared_bytes)
    channel_strips = channel_spacing * cdiv(shape.channels, channel_spacing * strip_channels)
    strips = _fastest_strips(shape, channel_strips, channel_spacing, threads)

    channel_tiles = cdiv(result.channels, shape.channels)
    column_tiles = cdiv(result.width, shape.columns)
    row_tiles = cdiv(result.height, shape.rows)
    return Launch.of(
        kernel,
        grid=result.images * channel_tiles * column_tiles * row_tiles,
        block=clamp(round_up(strips.total, WARP), threads // 2, threads),
        shared_bytes=shared_bytes,
        integers=GatherIntegers(
            rows=rows.for_kernel(),
            columns=columns.for_kernel(),
            channels=result.channels,
            block_channels=shape.channels,
            block_rows=shape.rows,
            block_columns=shape.columns,
            channel_tiles=Divisor.of(channel_tiles),
            column_tiles=Divisor.of(column_tiles),
            row_tiles=Divisor.of(row_tiles),
            channel_spacing=channel_spacing,
            strip_rows=strips.strip_rows,
            strips=strips.total,
            strips_across=Divisor.of(strips.across),
            strips_down=Divisor.of(cdiv(shape.rows, strips.strip_rows)),
            source_capacity=source_capacity,
            source_staging=source_staging,
            result_staging=result_staging,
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
    strip_rows: int
    total: int


def _fastest_strips(shape: _TileShape, channel_strips: int, channel_spacing: int, threads: int) -> _Strips:
    """Return the division with which the block's slowest thread executes the fewest instructions.

    Large strips repeat less index arithmetic, but there must be enough of them to occupy the threads.
    `channel_strips` is the number of strips along the tile's channels.
    """

    def cost(strips: _Strips) -> int:
        column_cost = _COLUMN_COST + strips.strip_rows * _ROW_COST
        strip_cost = _STRIP_COST + cdiv(shape.columns, strips.across) * column_cost
        return cdiv(strips.total, threads) * strip_cost

    # A warp should take neighbouring columns of one row. If its strips started in different rows, it would
    # have bank conflicts.
    warp_columns = WARP // channel_spacing
    across_choices = {min(n, shape.columns) for n in range(warp_columns, threads + 1, warp_columns)}
    row_choices = {cdiv(shape.rows, down) for down in range(1, min(shape.rows, threads) + 1)}
    candidates = (
        _Strips(across, strip_rows, total=channel_strips * across * cdiv(shape.rows, strip_rows))
        for across in sorted(across_choices)
        for strip_rows in sorted(row_choices, reverse=True)
    )
    return min(candidates, key=cost)
