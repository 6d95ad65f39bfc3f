"""The kernels that write the mean of each plane of `a`.

With an activation, `a` has to be computed for every element, after a sweep for the statistics. Without one,
`a` is linear in x. Then a single sweep takes the moments of each plane, which give both the statistics and
the means.
"""

import triton
import triton.language as tl

from ... import tiles, unspecialized
from ...annotations import Int, Pointer
from ...batch_norm.kernels.activation import as_product
from ...batch_norm.kernels.factors import load_factors
from ...batch_norm.kernels.statistics import inverse_std
from ...planes import sums
from ...planes.arguments import PlaneDivisors, PlaneSizes, TableSizes
from ...planes.memory import load_tile
from ...planes.strip import locate_strip, locate_tile, over_tile
from .factors import ANY_ALIGNMENT, NormTensors, load_norm_factors


@triton.jit(do_not_specialize_on_alignment=ANY_ALIGNMENT)
def means_kernel(
    x: Pointer,
    means: Pointer,
    stats: Pointer,
    weight: Pointer,
    bias: Pointer,
    running_mean: Pointer,
    running_var: Pointer,
    eps: tl.float64,
    slope: tl.float64,
    ACTIVATION: tl.constexpr,
    sizes: PlaneSizes,
    divisors: PlaneDivisors,
    TILE: tl.constexpr,
) -> None:
    """A program reads its strip once, and writes its planes' share of their means to `means[split, plane]`.

    In evaluation it is given the running averages, and the first image's programs copy them to `stats`.
    """
    strip = locate_strip(sizes, divisors, TILE, REVERSE=True)
    planes = strip.planes
    if running_mean is None:
        factors = load_norm_factors(NormTensors(stats, weight, bias), strip, planes)
    else:
        mean = tiles.to_accumulator(tl.load(running_mean + planes.channel))
        invstd = inverse_std(tiles.to_accumulator(tl.load(running_var + planes.channel)), eps)
        factors = load_factors(weight, bias, planes.channel, mean=mean, invstd=invstd)
        is_first = (planes.number < strip.channel_count) & (strip.split == 0)
        tl.store(stats + planes.number, mean, is_first)
        tl.store(stats + strip.channel_count + planes.number, invstd, is_first)
        tl.store(stats + 2 * strip.channel_count + planes.number, 0.0, is_first)  # The count goes unused.

    total = sums.zero_sum(x, TILE)
    for index in range(strip.tile_count):
        at = locate_tile(strip, index, TILE)
        centred = load_tile(x, at, TILE) - over_tile(factors.mean)
        z = centred * over_tile(factors.scale) + over_tile(factors.shift)
        total = sums.add_products(total, *as_product(z, slope, ACTIVATION), at.summed)
    sums.store_sums(means, strip, (sums.sum_of_planes(total) / strip.plane_size,))


@triton.jit
def finish_means_kernel(partials: Pointer, means: Pointer, sizes: TableSizes, TILE: tl.constexpr) -> None:
    """A program reads a few planes of `partials[split, plane]` once, and writes their means."""
    planes = sums.locate_columns(sizes, TILE)
    (total,) = sums.add_up_rows(partials, planes, TILE, FIELDS=1)
    tl.store(means + planes.number, total.to(means.dtype.element_ty), planes.exists)


@triton.jit(do_not_specialize_on_alignment=ANY_ALIGNMENT)
def means_from_moments_kernel(
    partials: Pointer,
    means: Pointer,
    stats: Pointer,
    weight: Pointer,
    bias: Pointer,
    encoded_channel_count: Int,
    inverse_plane_size: tl.float64,
    sizes: TableSizes,
    TILE: tl.constexpr,
) -> None:
    """A program reads the counts and means in a few planes' partials once, and normalises their mean."""
    planes = sums.locate_columns(sizes, TILE)
    channel_count = unspecialized.decode_int(encoded_channel_count, TILE.int64_offsets)
    channel = planes.number % channel_count
    invstd = tl.load(stats + channel_count + channel)
    factors = load_factors(weight, bias, channel, mean=tl.load(stats + channel), invstd=invstd)

    centred = tiles.zeros(partials, TILE.columns, TILE.rows)
    for first_split in range(0, planes.row_count, TILE.rows):
        count, mean = sums.load_rows(partials, planes, sums.locate_rows(planes, first_split, TILE), FIELDS=2)
        centred += count * (mean - factors.mean[:, None])
    centred_mean = tl.sum(centred, 1) * tl.full((), inverse_plane_size, centred.dtype)
    result = centred_mean * factors.scale + factors.shift
    tl.store(means + planes.number, result.to(means.dtype.element_ty), planes.exists)
