"""Sizes the launches in which a whole program sums a window: those of `planes_kernel` and `band_kernel`.

Where the windows are too few to fill the GPU, each program's loop is cut into *splits*. Every split is a
program of its own and writes a partial, and a second launch, of `finish_kernel`, adds the partials.
"""

import math
from typing import NamedTuple

from ..._gpu import Gpu
from ..._plan_tools import cdiv, next_power_of_two, round_up
from .. import unspecialized
from ..division import Divisor
from ..matrix import CHANNELS, VECTOR, PixelMatrix
from ..planning import (
    Launch,
    best_tile_length,
    channels_last_tile_width,
    make_tile,
    needs_int64,
    split_loops,
    tile_elements,
)
from .kernels.band import BandDivisors, BandSizes, band_kernel
from .kernels.finish import FinishSizes, FinishTile, finish_kernel
from .kernels.planes import PlanesSizes, PlanesTile, planes_kernel
from .problem import LARGE_WINDOW_AREA, PoolPlan, PoolProblem

_RESIDENT_PROGRAMS = 4  # on an SM. Together they keep 32 KB of loads in flight.
_ITERATION_BYTES = 8192  # An estimate of what one iteration reads: a full tile of 16-bit values.
_FINISH_ITERATIONS = 6  # The second launch takes as long as this many iterations, so splits must save them.
_MIN_SPLIT_ITERATIONS = 4  # This keeps the partials under 7% of the bytes moved.


def plan_planes(problem: PoolProblem) -> PoolPlan:
    source, gpu = problem.source, problem.gpu
    plane_count, plane_size = source.images * source.channels, source.plane_size
    rounded_size = source.padded_plane_size  # The kernel rounds each plane's range outward to whole vectors.

    # A longer tile holds fewer planes, and so makes more programs. Consider each of the two longest lengths
    # only where the GPU needs those programs: where tiles a quarter as long would make less than one wave.
    elements = tile_elements(problem.itemsize)
    wave_elements = _RESIDENT_PROGRAMS * gpu.sm_count * elements
    long_lengths = [length for length in (elements, 1024) if plane_count * length // 4 < wave_elements]
    pixels = best_tile_length(rounded_size, [*long_lengths, 256, 64, 16], min_utilization=0.75)

    # A program of one iteration over 16-bit values spends as much on its set-up as on that iteration. So
    # double its tile, if every SM still gets a program.
    has_one_iteration = rounded_size <= pixels <= 256
    if problem.itemsize == 2 and has_one_iteration and plane_count * pixels >= 2 * elements * gpu.sm_count:
        elements *= 2

    planes_per_tile = elements // pixels
    tile = PlanesTile(
        planes=planes_per_tile,
        pixels=pixels,
        # Short planes that are aligned run as if they were not, so that new image sizes seldom compile.
        aligned=plane_size % VECTOR == 0 and plane_size > 256,
        int64_offsets=needs_int64((plane_count + planes_per_tile) * plane_size),
    )
    programs, iterations = cdiv(plane_count, tile.planes), cdiv(rounded_size, tile.pixels)
    splits = _count_splits(iterations, programs, gpu, windows_per_program=1)
    sizes = PlanesSizes(
        plane_count=plane_count,
        plane_size=plane_size,
        rounded_size=rounded_size,
        split_iterations=cdiv(iterations, splits),
    )
    main = Launch.of(
        planes_kernel,
        programs=programs * splits,
        warps=4,
        arguments=dict(
            sizes=unspecialized.encode(sizes), splits=unspecialized.encode(Divisor.of(splits)), TILE=tile
        ),
    )
    return _with_finish(main, problem.result, splits=splits, split_stride=1)


class _BandTile(NamedTuple):
    """The columns of `band_kernel`'s tile, and how a band's windows are dealt out to programs."""

    columns: int
    windows_per_program: int
    tiles_per_row: int = 1  # more than 1 only where a program has one window, and that exceeds the tile


def plan_band(problem: PoolProblem, *, fixed_width: int = 0) -> PoolPlan:
    """`kernels/band.py` defines a band. `fixed_width` is the kernel's `FIXED_WIDTH`."""
    max_window_product = problem.max_window_product
    problem = _simplify_for_band(problem)
    source, result = problem.source, problem.result

    source_access = source.access
    if source_access.contiguous_axis == CHANNELS:
        band_tile = _channels_last_band_tile(problem)
    else:
        # Each row must start on a vector.
        source_access = source_access._replace(vector=math.gcd(source_access.vector, problem.source_width))
        band_tile = _nchw_band_tile(problem, vector=source_access.vector, fixed_width=fixed_width)
    columns, windows_per_program, tiles_per_row = band_tile
    tile_channels = min(tile_elements(problem.itemsize) // columns, next_power_of_two(source.channels))

    channel_tiles = cdiv(source.channels, tile_channels)
    programs_per_band = cdiv(problem.result_width, windows_per_program)
    programs = source.images * problem.result_height * programs_per_band * channel_tiles
    iterations = problem.window_height * tiles_per_row
    splits = 1
    if not fixed_width:
        splits = _count_splits(iterations, programs, problem.gpu, windows_per_program=windows_per_program)

    is_channels_last = result.access.contiguous_axis == CHANNELS and result.pixel_count > 1
    split_stride = result.channels if is_channels_last else 1
    written = result if splits == 1 else _partials_matrix(result, splits=splits, split_stride=split_stride)
    int64_offsets = needs_int64(source.max_offset, written.max_offset, max_window_product)

    sizes = BandSizes(
        channel_count=source.channels,
        windows_per_program=windows_per_program,
        split_iterations=cdiv(iterations, splits),
    )
    divisors = BandDivisors(
        channel_tiles=Divisor.of(channel_tiles),
        splits=Divisor.of(splits),
        programs_per_band=Divisor.of(programs_per_band),
        tiles_per_row=Divisor.of(tiles_per_row),
    )
    main = Launch.of(
        band_kernel,
        programs=programs * splits,
        warps=min(max(tile_channels * columns // 1024, 1), 4),  # 32 elements a thread, in 1 to 4 warps
        arguments=dict(
            sizes=unspecialized.encode(sizes),
            axes=unspecialized.encode(problem.axis_divisors),
            divisors=unspecialized.encode(divisors),
            source_strides=source.encoded_strides,
            result_strides=written.encoded_strides,
            TILE=make_tile(tile_channels, columns, accesses=[source_access], int64_offsets=int64_offsets),
            SOURCE=source_access,
            RESULT=written.access._replace(vector=1),
            FIXED_WIDTH=fixed_width,
            BACKWARD=problem.backward,
        ),
    )
    return _with_finish(main, result, splits=splits, split_stride=split_stride)


def _simplify_for_band(problem: PoolProblem) -> PoolProblem:
    """Return an equivalent problem, with longer rows and more channels to fill a tile with."""
    if problem.result_width == 1 and problem.source_height % problem.result_height == 0:
        # Each window is one run of consecutive pixels, so take it as one row: 8x5 to 2x1 is 2x20 to 2x1.
        window_area = problem.source.plane_size // problem.result_height
        problem = problem._replace(source_height=problem.result_height, source_width=window_area)
    if problem.source.can_merge_planes() and problem.result.can_merge_planes():
        # Take the planes of all images as the channels of one.
        problem = problem._replace(source=problem.source.merge_planes(), result=problem.result.merge_planes())
    return problem


def _channels_last_band_tile(problem: PoolProblem) -> _BandTile:
    """Give a program one window. The tile's channels come first, and its columns get what is left."""
    channels = problem.source.channels
    if channels % (2 * VECTOR):  # Pixels straddle sectors, so loading small pieces of them would waste much.
        tile_channels = min(next_power_of_two(channels), 128)
    elif problem.window_area <= LARGE_WINDOW_AREA and channels >= 512:
        # More channels give each thread more of a small window, and leave less to add up across threads.
        tile_channels = 128
    else:
        tile_channels = channels_last_tile_width(channels)

    max_columns = tile_elements(problem.itemsize) // tile_channels
    lengths = [max_columns >> halvings for halvings in range(8) if max_columns >> halvings]
    columns = best_tile_length(problem.window_width, lengths, min_utilization=0.65)
    return _BandTile(columns, windows_per_program=1, tiles_per_row=cdiv(problem.window_width, columns))


def _nchw_band_tile(problem: PoolProblem, *, vector: int, fixed_width: int) -> _BandTile:
    """Choose the tile that loads a row with the fewest wasted elements, and fit windows into it.

    A tile starts on a vector, so up to `vector - 1` of its columns come before its first window.
    """
    width, windows = problem.source_width, problem.result_width
    if fixed_width:
        columns = best_tile_length(width, (512, 256, 128, 64))
        return _BandTile(columns, windows_per_program=columns // fixed_width)

    def windows_that_fit(columns: int) -> int:
        if width <= columns:
            return windows
        # Rounding outward adds up to one column at each end of a run of windows.
        usable_columns = columns - (vector - 1) - 2
        return max(1, usable_columns * windows // width)

    def elements_per_row(columns: int) -> int:
        """The tile elements that all programs together spend on one row, whether masked or not."""
        per_program = columns if width <= columns else round_up(problem.window_width + vector - 1, columns)
        return cdiv(windows, windows_that_fit(columns)) * per_program

    # Prefer to give a short row to one program. Pieces of it would have most of their sectors in common.
    whole_row = max(next_power_of_two(width), 16)
    if whole_row <= 128 and (width <= 32 or width >= 0.65 * whole_row):
        columns = whole_row
    else:
        columns = min((256, 128, 64, 32), key=elements_per_row)

    windows_per_program = windows_that_fit(columns)
    if windows_per_program > 1:
        return _BandTile(columns, windows_per_program)
    windows_start_on_vectors = width % (windows * vector) == 0
    max_lead = 0 if windows_start_on_vectors else vector - 1
    tiles_per_row = cdiv(min(max_lead + problem.window_width, width), columns)
    return _BandTile(columns, windows_per_program=1, tiles_per_row=tiles_per_row)


def _count_splits(iterations: int, programs: int, gpu: Gpu, *, windows_per_program: int) -> int:
    """Return into how many splits to cut the loop of each of `programs`."""
    if programs >= 2 * _RESIDENT_PROGRAMS * gpu.sm_count:  # Two waves fill the GPU as they are.
        return 1
    # Every split ends by adding up each of its windows across threads, so more windows need a longer loop.
    min_iterations = _MIN_SPLIT_ITERATIONS * windows_per_program
    length = split_loops(
        iterations, programs, gpu, resident=_RESIDENT_PROGRAMS, min_iterations=min_iterations
    )
    splits = cdiv(iterations, length)

    pays_for_finish = iterations - cdiv(iterations, splits) >= _FINISH_ITERATIONS
    could_saturate_dram = programs * iterations * _ITERATION_BYTES >= gpu.saturation_bytes
    needs_more_sms = could_saturate_dram and 2 * programs < gpu.sm_count
    return splits if pays_for_finish or needs_more_sms else 1


def _partials_matrix(result: PixelMatrix, *, splits: int, split_stride: int) -> PixelMatrix:
    """Describe the partials as a tensor in the result's layout, with `splits` pixels for each of its own."""
    plane_size = result.plane_size * splits
    return PixelMatrix(
        images=result.images,
        channels=result.channels,
        plane_size=plane_size,
        image_stride=result.channels * plane_size,
        channel_stride=1 if split_stride > 1 else plane_size,
        pixel_stride=split_stride,
    )


def _with_finish(main: Launch, result: PixelMatrix, *, splits: int, split_stride: int) -> PoolPlan:
    """Add the second launch, if there are splits. `kernels/finish.py` draws `split_stride`."""
    if splits == 1:
        return PoolPlan(main)
    result_count = result.channels * result.pixel_count
    int64_offsets = needs_int64(result_count * splits)
    # The tile holds most of a result's partials, so a program waits for memory only once or twice.
    if splits <= 4:
        tile = FinishTile(results=512, splits=4, int64_offsets=int64_offsets)
    elif splits <= 32:
        tile = FinishTile(results=32, splits=32, int64_offsets=int64_offsets)
    else:
        tile = FinishTile(results=8, splits=512, int64_offsets=int64_offsets)
    sizes = FinishSizes(result_count=result_count, splits=splits, split_stride=split_stride)
    finish = Launch.of(
        finish_kernel,
        programs=cdiv(result_count, tile.results),
        warps=4,
        arguments=dict(sizes=unspecialized.encode(sizes), TILE=tile),
    )
    return PoolPlan(main, splits, finish)
