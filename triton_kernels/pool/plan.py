"""Chooses among the pooling kernels."""

import math
from typing import NamedTuple

from ..._gpu import Gpu
from ..._plan_tools import cdiv, next_power_of_two, round_up
from ..._schedule import Shape
from ..matrix import CHANNELS, PIXELS, VECTOR, PixelMatrix
from ..planning import (
    MAX_PROGRAMS,
    Launch,
    TileSpec,
    best_tile_length,
    channels_last_tile_width,
    make_tile,
    needs_int64,
    split_loops,
    tile_elements,
)
from ..positional import divisors, opaque
from ..resampling import MAX_PIXELS, plan_resampling
from . import windows
from .reductions import band_kernel, finish_kernel, planes_kernel

# From this width, or this area, a window is reduced by a program and not by a thread.
_WIDE_WINDOW = 8
_LARGE_WINDOW = 64
# Rows that are this long fill a tile by themselves.
_LONG_ROW = 64
_TILE_BYTES = 8192  # that a turn of a reduction's loop reads, at least
# A split has to save this many turns, which take as long as its second launch.
_SMALL_STEPS = 6
# Programs take at least this many tiles, which keeps partial results under 7% of the bytes.
_LARGE_STEPS = 4
_RESIDENT = 4  # programs on an SM. They keep 32 KB in flight.
_WHOLE_TAPS, _ROW_TAPS = 9, 4  # A window of up to so many terms is loaded at once, or else so many of a row.
# Of the table of distinct gradients in a tile. A larger one would cost about as much as the tile itself.
_TABLE_SIZES = (MAX_PIXELS // 8, MAX_PIXELS // 4)


class Plan(NamedTuple):
    pool: Launch
    splits: int = 1
    finish: Launch | None = None


def _longest_window(count: int, length: int) -> int:
    if length % count == 0:
        return length // count
    return min(cdiv(length + count - math.gcd(length, count), count), length)


def _reach(shape: Shape, pooled: Shape) -> int:
    """Bounds the products in a window's ends."""
    return max((inputs + 2) * (outputs + 2) for inputs, outputs in zip(shape[2:], pooled[2:], strict=True))


def _plan_gather(
    shape: Shape,
    source: PixelMatrix,
    result_shape: Shape,
    result: PixelMatrix,
    backward: bool,
    itemsize: int,
    gpu: Gpu,
) -> Launch:
    tallest, widest = map(_longest_window, result_shape[2:], shape[2:])
    whole = tallest * widest <= _WHOLE_TAPS
    taps = windows.Taps(tallest, widest, True) if whole else windows.Taps(1, min(widest, _ROW_TAPS), False)
    geometry = backward, taps, opaque(tallest, widest), divisors(*result_shape[2:], *shape[2:])
    reach = _reach(shape, result_shape)
    return plan_resampling(
        windows.gather_kernel,
        lambda tile: geometry,
        source,
        result,
        1,
        reach,
        itemsize,
        gpu,
        tile_divisor=4 if taps.rows * taps.columns > _ROW_TAPS else 2,
    )


def _splits(steps: int, programs: int, gpu: Gpu, windows: int = 1) -> int:
    """Return into how many parts to cut each program's loop. More than one costs a second launch.

    Each part adds up each of the program's `windows` across its threads.
    """
    if programs >= 2 * _RESIDENT * gpu.sm_count:
        return 1
    splits = cdiv(
        steps, split_loops(steps, programs, gpu, resident=_RESIDENT, min_iterations=_LARGE_STEPS * windows)
    )
    saved_steps = steps - cdiv(steps, splits)
    enough_programs = 2 * programs >= gpu.sm_count or programs * steps * _TILE_BYTES < gpu.saturation_bytes
    return 1 if saved_steps < _SMALL_STEPS and enough_programs else splits


def _with_finish(pool: Launch, y: PixelMatrix, splits: int, inner: int) -> Plan:
    if splits == 1:
        return Plan(pool)
    count = y.channels * y.pixel_count
    # The tile holds most of an output's partial sums, so a program waits for memory only once or twice.
    outputs, at_once = (512, 4) if splits <= 4 else (32, 32) if splits <= 32 else (8, 512)
    tile = TileSpec(outputs, at_once, 1, 1, 1, needs_int64(count * splits))
    finish = Launch(finish_kernel, cdiv(count, tile.channels), 4, (opaque(count, splits, inner), tile))
    return Plan(pool, splits, finish)


def _plan_planes(x: PixelMatrix, y: PixelMatrix, itemsize: int, gpu: Gpu) -> Plan:
    planes, elements = x.images * x.channels, tile_elements(itemsize)
    length = round_up(x.plane_size + VECTOR - math.gcd(x.plane_size, VECTOR), VECTOR)
    # Long tiles hold few planes each, so they are for filling the GPU when there are few.
    enough = _RESIDENT * gpu.sm_count * elements
    blocks = [block for block in (elements, 1024) if planes * block // 4 < enough] + [256, 64, 16]
    pixels = best_tile_length(length, blocks, min_utilization=0.75)
    if itemsize == 2 and length <= pixels <= 256 and planes * pixels >= 2 * elements * gpu.sm_count:
        elements *= 2  # A program has one turn, and its set-up would cost as much as that.
    vector = VECTOR if x.plane_size % VECTOR == 0 else 1
    wide = needs_int64(planes * x.plane_size + elements * x.plane_size // pixels)
    tile = TileSpec(
        elements // pixels, pixels, channel_vector=1, pixel_vector=vector, plane_vector=1, int64_offsets=wide
    )
    programs, steps = cdiv(planes, tile.channels), cdiv(length, pixels)
    splits = _splits(steps, programs, gpu)
    sizes = opaque(planes, x.plane_size, length, cdiv(steps, splits)), divisors(splits)
    return _with_finish(Launch(planes_kernel, programs * splits, 4, (*sizes, tile)), y, splits, 1)


def _band_columns(width: int, outputs: int, vector: int) -> tuple[int, int]:
    """Return the tile width over NCHW rows, and the windows per program, that waste the fewest lanes."""
    longest = _longest_window(outputs, width) + vector - 1

    def group(columns: int) -> int:
        if width <= columns:
            return outputs
        return max(1, (columns - vector - 1) * outputs // width)

    def lanes(columns: int) -> int:
        return cdiv(outputs, group(columns)) * (columns if width <= columns else round_up(longest, columns))

    whole_row = max(next_power_of_two(width), 16)
    # Pieces of a short row would share most of their sectors with other programs.
    fits = whole_row <= 128 and (width <= 32 or width >= 0.65 * whole_row)
    columns = whole_row if fits else min((256, 128, 64, 32), key=lanes)
    return columns, group(columns)


def _band_channels(channels: int, window_pixels: int) -> int:
    """Return the tile's width over channels_last data."""
    if channels % (2 * VECTOR):  # Pixels straddle sectors, so narrow pieces of them would waste much.
        return min(next_power_of_two(channels), 128)
    # A wider tile gives each thread more of a small window, and leaves less to add up across threads.
    return 128 if window_pixels <= _LARGE_WINDOW and channels >= 512 else channels_last_tile_width(channels)


def _plan_band(
    shape: Shape,
    x: PixelMatrix,
    pooled: Shape,
    y: PixelMatrix,
    even: int,
    backward: bool,
    itemsize: int,
    gpu: Gpu,
) -> Plan:
    (height, width), (pooled_height, pooled_width) = shape[2:], pooled[2:]
    if pooled_width == 1 and height % pooled_height == 0:  # Each window is one run of pixels.
        height, width = pooled_height, x.plane_size // pooled_height
    if x.can_merge_planes() and y.can_merge_planes():
        x, y = x.merge_planes(), y.merge_planes()
    read, elements = x.access, tile_elements(itemsize)
    longest = _longest_window(pooled_width, width)
    if read.contiguous_axis == CHANNELS:
        window_pixels = longest * _longest_window(pooled_height, height)
        widest, group = elements // _band_channels(x.channels, window_pixels), 1
        columns = best_tile_length(longest, [widest >> shift for shift in range(8) if widest >> shift], 0.65)
    else:
        read = read._replace(vector=math.gcd(read.vector, width))
        columns, group = _band_columns(width, pooled_width, read.vector)
        if even:
            columns = best_tile_length(width, (512, 256, 128, 64))
            group = columns // even
    block = min(elements // columns, next_power_of_two(x.channels))

    channel_blocks, groups = cdiv(x.channels, block), cdiv(pooled_width, group)
    programs = channel_blocks * groups * pooled_height * x.images
    # A window's first vector may start before it, unless all windows start on one.
    lead = (
        0
        if read.contiguous_axis == CHANNELS or width % (pooled_width * read.vector) == 0
        else read.vector - 1
    )
    chunks = 1 if group > 1 else cdiv(min(longest + lead, width), columns)
    steps = _longest_window(pooled_height, height) * chunks
    splits = 1 if even else _splits(steps, programs, gpu, group)
    inner = y.channels if y.access.contiguous_axis == CHANNELS and y.pixel_count > 1 else 1
    target = y
    if splits > 1:
        plane = y.plane_size * splits
        strides = (1, inner) if inner > 1 else (plane, 1)
        target = PixelMatrix(y.images, y.channels, plane, y.channels * plane, *strides)
    write = target.access._replace(vector=1)
    tile = make_tile(
        block, columns, (read,), needs_int64(x.max_offset, target.max_offset, _reach(shape, pooled))
    )
    sizes = opaque(x.channels, group, cdiv(steps, splits))
    counts = divisors(height, width, pooled_height, pooled_width, channel_blocks, splits, groups, chunks)
    warps = min(max(block * columns // 1024, 1), 4)
    arguments = (sizes, counts, x.strides, target.strides, tile, read, write, even, backward)
    return _with_finish(
        Launch(band_kernel, programs * splits, warps, arguments),
        y,
        splits,
        inner,
    )


def plan_forward(
    shape: Shape, strides: Shape, pooled: Shape, pooled_strides: Shape, itemsize: int, gpu: Gpu
) -> Plan:
    x, y = PixelMatrix.of(shape, strides), PixelMatrix.of(pooled, pooled_strides)
    along_rows = x.access.contiguous_axis == PIXELS
    if (
        y.plane_size == 1
        and along_rows
        and x.can_merge_planes()
        and x.merge_planes().channel_stride == x.plane_size
    ):
        return _plan_planes(x, y, itemsize, gpu)

    tallest, widest = map(_longest_window, pooled[2:], shape[2:])
    width = shape[3]
    if (
        along_rows
        and width >= _LONG_ROW
        and widest in (2, 4, 8)
        and widest * pooled[3] == width
        and tallest <= 8
    ):
        return _plan_band(shape, x, pooled, y, widest, False, itemsize, gpu)
    return _plan_windows(shape, x, pooled, y, False, itemsize, gpu)


def _plan_windows(
    shape: Shape,
    source: PixelMatrix,
    result_shape: Shape,
    result: PixelMatrix,
    backward: bool,
    itemsize: int,
    gpu: Gpu,
) -> Plan:
    """Sum each window by a thread or, if windows are large or few, by a program."""
    tallest, widest = map(_longest_window, result_shape[2:], shape[2:])
    gather = _plan_gather(shape, source, result_shape, result, backward, itemsize, gpu)
    busy = source.channels * source.pixel_count * itemsize >= gpu.saturation_bytes
    starved = (2 * gather.programs < gpu.sm_count and busy) or (
        gather.programs < gpu.sm_count and tallest * widest >= _LARGE_WINDOW
    )
    if widest >= _WIDE_WINDOW or (result.plane_size == 1 and not backward) or starved:
        band = _plan_band(shape, source, result_shape, result, 0, backward, itemsize, gpu)
        if band.pool.programs <= MAX_PROGRAMS:  # or else the windows are tiny
            return band
    return Plan(gather)


def _kind(inputs: int, outputs: int) -> int:
    if outputs == 1:
        return windows.SINGLE.value
    return (windows.OVERLAPPING if inputs % outputs else windows.DISJOINT).value


def _table_size(shape: Shape, pooled: Shape) -> int:
    """Return the entries that hold every zone of a tile's rows, or 0 if there are too many."""
    (height, width), (pooled_height, pooled_width) = shape[2:], pooled[2:]
    further_rows = cdiv(MAX_PIXELS - 1, width)
    bands = 2 * cdiv(further_rows * pooled_height, height) + 2
    return next((size for size in _TABLE_SIZES if size >= bands * 2 * pooled_width), 0)


def plan_backward(
    pooled: Shape, pooled_strides: Shape, shape: Shape, strides: Shape, itemsize: int, gpu: Gpu
) -> Plan:
    grad, grad_input = PixelMatrix.of(pooled, pooled_strides), PixelMatrix.of(shape, strides)
    if pooled[2] > shape[2] or pooled[3] > shape[3]:
        return _plan_windows(pooled, grad, shape, grad_input, True, itemsize, gpu)
    kinds = tuple(map(_kind, shape[2:], pooled[2:]))
    overlaps, reach = windows.OVERLAPPING.value in kinds, _reach(shape, pooled)

    def spread(entries: int, tile_divisor: int) -> Launch:
        geometry = *kinds, entries, divisors(*shape[2:], *pooled[2:])
        return plan_resampling(
            windows.spread_kernel,
            lambda tile: geometry,
            grad,
            grad_input,
            1,
            reach,
            itemsize,
            gpu,
            tile_divisor,
        )

    # Along channels, one load serves a whole vector. Along pixels, each element would take up to four.
    if overlaps and grad_input.access.contiguous_axis == PIXELS and (entries := _table_size(shape, pooled)):
        tabled = spread(entries, tile_divisor=1)
        *_, tile, _, _ = tabled.arguments
        if tile.pixels == MAX_PIXELS:
            return Plan(tabled)
    return Plan(spread(0, tile_divisor=2 if overlaps else 1))
