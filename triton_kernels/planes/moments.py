"""The mean and the sum of squared deviations of each plane."""

import triton
import triton.language as tl

from ..annotations import Pointer, Tile
from ..batch_norm.kernels.statistics import Moments, increment_counter
from . import sums
from .arguments import PlaneDivisors, PlaneSizes
from .memory import load_tile
from .strip import PlaneLocation, PlaneStrip, count_before, locate_strip, locate_tile, over_tile


@triton.jit
def _add_tile(total: Tile, tile: Tile) -> Tile:
    """Add a tile that is zero outside the plane. Adding pairs rounds less than `sums.add_products`."""
    by_thread = tl.sum(tile, 0).reshape(total.shape[0], total.shape[1], tile.shape[2] // total.shape[1])
    return total + tl.sum(by_thread, 2)


@triton.jit
def _deviation(tile: Tile, at: PlaneLocation, centres: Tile) -> Tile:
    return tl.where(at.summed, tile - over_tile(centres), 0.0)


@triton.jit
def plane_moments(x: Pointer, strip: PlaneStrip, TILE: tl.constexpr) -> Moments:
    """Read the strip once, and return the moments of its part of each plane.

    Sums of x and its square would cancel badly for data far from zero. So the loop sums deviations from a
    *centre*: the mean of the strip's first tile, which a single outlier cannot move far. In a constant plane
    the centre may be off by a rounding. The deviations then all equal that error, and cancel it exactly.
    """
    first_at = locate_tile(strip, 0, TILE)
    first_tile = load_tile(x, first_at, TILE)
    if TILE.padded:  # Other elements outside the plane were loaded as zeros.
        first_tile = tl.where(first_at.summed, first_tile, 0.0)
    zero = sums.zero_sum(x, TILE)
    first_count = tl.maximum(count_before(strip, 1, TILE), 1).to(zero.dtype)
    centre = sums.sum_of_planes(_add_tile(zero, first_tile)) * (1 / first_count)

    deviation = _deviation(first_tile, first_at, centre)
    square = deviation * deviation
    if TILE.one_tile and TILE.steps == 1:
        # A thread's only square would go straight into the sum across threads, as a fused multiply-add. That
        # rounds differently in each thread that holds a copy of the result. A select keeps the two apart.
        square = tl.where(first_at.summed, square, 0.0)
    deviations, squares = _add_tile(zero, deviation), _add_tile(zero, square)
    for index in range(1, strip.tile_count):
        at = locate_tile(strip, index, TILE)
        deviation = _deviation(load_tile(x, at, TILE), at, centre)
        deviations = _add_tile(deviations, deviation)
        squares = _add_tile(squares, deviation * deviation)

    # Move the sums from the centre to the true mean. Rounding can leave m2 just below zero.
    count = count_before(strip, strip.tile_count, TILE).to(zero.dtype)
    deviation_sum = sums.sum_of_planes(deviations)
    mean_deviation = deviation_sum / tl.maximum(count, 1.0)
    m2 = sums.sum_of_planes(squares) - deviation_sum * mean_deviation
    return Moments(count, centre + mean_deviation, tl.where(m2 < 0, 0.0, m2))


@triton.jit(do_not_specialize_on_alignment=["counter"])
def plane_moments_kernel(
    x: Pointer,
    partials: Pointer,
    counter: Pointer,
    sizes: PlaneSizes,
    divisors: PlaneDivisors,
    TILE: tl.constexpr,
) -> None:
    """A program reads its strip once, and writes its planes' moments to `partials[3, split, plane]`.

    That is also the layout of batch norm's partials, with one for each image in each split.
    """
    strip = locate_strip(sizes, divisors, TILE, REVERSE=True)
    sums.store_sums(partials, strip, plane_moments(x, strip, TILE))
    increment_counter(counter)
