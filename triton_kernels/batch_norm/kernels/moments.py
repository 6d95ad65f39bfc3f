"""Forward's first sweep: the moments of each column of a strip."""

import triton
import triton.language as tl

from ... import tiles
from ...annotations import Fields, Int, Mask, Pointer, Tile, Tiles
from ..arguments import StripDivisors, StripSizes
from .addressing import locate_tile
from .column_sums import broadcast_to_columns, channel_starts, count_above, group_by_channel, sum_columns
from .memory import load_tile
from .merge_moments import combine
from .partials import store_partials
from .statistics import Moments, increment_counter
from .strip import PADDED_COLUMN_MAJOR, PADDED_ROW_MAJOR, ROW_MAJOR, Strip, locate_strip


@triton.jit
def _load_two_tiles(x: Pointer, strip: Strip, first_row: Int, TILE: tl.constexpr) -> "tuple[Tiles, Fields]":
    """Return two tiles and their `summed` masks. One would keep too few bytes in flight to saturate DRAM."""
    locations = [locate_tile(strip, first_row + i * TILE.rows, TILE) for i in (0, 1)]
    return [load_tile(x, at, TILE) for at in locations], [at.summed for at in locations]


@triton.jit
def _deviation(tile: Tile, summed: Mask, centres: Tile, TILE: tl.constexpr) -> Tile:
    """Return `tile - centres` where `summed`, and zero elsewhere."""
    if TILE.view == PADDED_COLUMN_MAJOR:  # The padding was loaded, and may be anything, even NaN.
        deviation = tl.where(summed, tile - centres, 0.0)
    else:
        # The other elements were loaded as zeros, so it is enough to subtract nothing from them. With a
        # `where`, ptxas runs out of predicates, and waits for each load before it issues the next.
        deviation = tile - centres * summed.to(tile.dtype)
    return deviation


@triton.jit
def strip_moments(x: Pointer, strip: Strip, TILE: tl.constexpr) -> Moments:
    """Read the strip once, and return the moments of each sum that `sum_columns` gives.

    Sums of x and its square would cancel badly for data far from zero. So the loop sums deviations from a
    *centre*: the mean of the strip's first tile, which a single outlier cannot move far. That mean is in turn
    taken around a sample, the channel's first element, so that a constant channel stays exact.
    """
    sample = tiles.to_accumulator(tl.load(x + channel_starts(strip, TILE)))
    loaded, summed = _load_two_tiles(x, strip, strip.start_row, TILE)

    # Find the centre.
    above_strip = count_above(strip, strip.start_row, TILE)
    first_tile_stop = tl.minimum(strip.start_row + TILE.rows, strip.stop_row)
    if TILE.view == ROW_MAJOR:  # A short last row makes this one too many, which moves the centre little.
        first_tile_count = first_tile_stop - strip.start_row
    else:
        first_tile_count = tl.maximum(count_above(strip, first_tile_stop, TILE) - above_strip, 1)
    from_sample = _deviation(loaded[0], summed[0], broadcast_to_columns(sample, TILE), TILE)
    centre = sample + sum_columns(strip, from_sample, TILE) * (1 / first_tile_count.to(sample.dtype))
    centres = broadcast_to_columns(centre, TILE)

    # Accumulate whole tiles, so that threads exchange nothing until after the loop.
    first, second = [_deviation(loaded[i], summed[i], centres, TILE) for i in (0, 1)]
    deviations, squares = first + second, first * first + second * second
    for row in range(strip.start_row + 2 * TILE.rows, strip.stop_row, 2 * TILE.rows):
        more_loaded, more_summed = _load_two_tiles(x, strip, row, TILE)
        for j in tl.static_range(2):
            deviation = _deviation(more_loaded[j], more_summed[j], centres, TILE)
            deviations += deviation
            squares += deviation * deviation

    # Move the sums from the centre to the true mean. Rounding can leave m2 just below zero.
    count = (count_above(strip, strip.stop_row, TILE) - above_strip).to(centre.dtype)
    deviation_sum = sum_columns(strip, deviations, TILE)
    mean_deviation = deviation_sum / tl.maximum(count, 1.0)
    m2 = sum_columns(strip, squares, TILE) - deviation_sum * mean_deviation
    return Moments(count, centre + mean_deviation, tl.where(m2 < 0, 0.0, m2))


@triton.jit(do_not_specialize_on_alignment=["counter"])
def moments_kernel(
    x: Pointer,
    partials: Pointer,
    counter: Pointer,
    partial_count: Int,
    sizes: StripSizes,
    divisors: StripDivisors,
    TILE: tl.constexpr,
) -> None:
    """A program reads its strip once, and writes its columns' moments to `partials[3, partial_count, C]`."""
    strip = locate_strip(sizes, divisors, TILE, REVERSE=False)
    moments = strip_moments(x, strip, TILE)
    if TILE.view == PADDED_ROW_MAJOR:
        # These are the moments of each vector. Merge those of each plane, around the mean of its first.
        plane = tl.arange(0, TILE.factor_count)
        first_vector = tl.where(strip.in_matrix, plane * strip.vectors_per_plane, 0).to(tl.int32)
        centre = tl.gather(moments.mean, first_vector, 0)
        count = ((strip.stop_row - strip.start_row) * strip.plane_size).to(centre.dtype) + tl.zeros_like(
            centre
        )
        by_channel = Moments(*[group_by_channel(strip, field, TILE) for field in moments])
        moments = combine(by_channel, count, centre)
    store_partials(partials, partial_count, strip, moments, TILE)
    increment_counter(counter)
