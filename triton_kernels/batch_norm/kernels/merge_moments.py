"""Merges partial moments into those of whole channels. Over a channel's partials `i`:

    count = sum(count_i)
    mean  = centre + sum(count_i * (mean_i - centre)) / count
    m2    = sum(m2_i + count_i * (mean_i - mean) ** 2)

Any centre gives the same mean in exact arithmetic. One near the mean keeps the rounding errors small.
"""

import triton
import triton.language as tl

from ... import tiles, unspecialized
from ...annotations import Int, Pointer, Tile
from ..arguments import MergeSizes
from .partials import MergeRegion, load_partials, locate_merge_region
from .statistics import Moments, RunningAverages, statistics_of, store_statistics
from .strip import Strip


@triton.jit
def _mean_around(centre: Tile, partials: Moments, count: Tile) -> Tile:
    # The `where` ensures that all the lanes that hold a copy of the result get the same value. Without it,
    # the product and the sum's first addition would become one fused multiply-add, which would round
    # differently in each of those lanes.
    excess = tl.where(partials.count > 0, partials.count * (partials.mean - centre[:, None]), 0.0)
    return centre + tl.sum(excess, 1) / tl.maximum(count, 1.0)


@triton.jit
def combine(partials: Moments, count: Tile, centre: Tile) -> Moments:
    """Merge `[channel, partial]` tiles of moments, given each channel's total count and a centre."""
    mean = _mean_around(centre, partials, count)
    delta = partials.mean - mean[:, None]
    return Moments(count, mean, tl.sum(partials.m2 + partials.count * delta * delta, 1))


@triton.jit
def union(old: Moments, new: Moments) -> Moments:
    """Chan's update, element by element, for the union of two sets. Either may be empty."""
    delta = tl.where(new.count > 0, new.mean - old.mean, 0.0)
    new_fraction = tl.where(old.count > 0, new.count / (old.count + new.count), 1.0)
    m2 = old.m2 + (new.m2 + old.count * new_fraction * delta * delta)
    mean = old.mean + delta * new_fraction
    return Moments(old.count + new.count, mean, m2)


@triton.jit
def combine_any(partials: Moments) -> Moments:
    """`combine` for a caller that knows neither the counts nor a centre."""
    # Any partial may be empty, even the first. So the search for a centre starts from the largest real mean.
    count = tl.sum(partials.count, 1)
    largest_mean = tl.max(tl.where(partials.count > 0, partials.mean, float("-inf")), 1)
    centre = _mean_around(tl.where(count > 0, largest_mean, 0.0), partials, count)
    return combine(partials, count, centre)


@triton.jit
def merge_for_strip(partials: Pointer, partial_count: Int, strip: Strip, TILE: tl.constexpr) -> Moments:
    """Return the moments of `strip.factor_channel`, from partials that are few enough to load at once."""
    loaded = Moments(*load_partials(partials, partial_count, strip, TILE, FIELDS=3))
    means = partials + unspecialized.decode_int(partial_count, TILE.int64_offsets) * strip.channel_count
    first_mean = tl.load(means + strip.factor_channel)
    count = (strip.numel // strip.channel_count).to(first_mean.dtype) + tl.zeros_like(first_mean)
    # The first partial may hold an outlier, so its mean only serves to find a better centre.
    return combine(loaded, count, _mean_around(first_mean, loaded, count))


@triton.jit
def _merge_region(
    partials: Pointer,
    region: MergeRegion,
    field_stride: Int,
    partial_stride: Int,
    DTYPE: tl.constexpr,
    TILE: tl.constexpr,
) -> Moments:
    """Merge any number of partials. Each element of the tile keeps its own moments until after the loop."""
    count = tiles.zeros_of(DTYPE, TILE.channels, TILE.partials)
    mean = count
    m2 = count
    for first in range(region.start, region.stop, TILE.partials):
        partial = first + tl.arange(0, TILE.partials)
        mask = region.channel_mask[:, None] & (partial < region.stop)[None, :]
        pointers = partials + region.channel[:, None] + (partial * partial_stride)[None, :]
        new_count = tl.load(pointers, mask, other=0.0)
        new_mean = tl.load(pointers + field_stride, mask, other=0.0)
        new_m2 = tl.load(pointers + 2 * field_stride, mask, other=0.0)
        count, mean, m2 = union(Moments(count, mean, m2), Moments(new_count, new_mean, new_m2))
    return combine_any(Moments(count, mean, m2))


@triton.jit
def merge_moments_kernel(partials: Pointer, merged: Pointer, sizes: MergeSizes, TILE: tl.constexpr) -> None:
    """Merge `partials[3, partial_count, C]` into `merged[3, merged_count, C]`.

    A program reads a range of the partials of a few channels once, and writes one partial for each channel.
    """
    region = locate_merge_region(sizes, TILE)
    moments = _merge_region(
        partials,
        region,
        field_stride=region.partial_count * region.channel_count,
        partial_stride=region.channel_count,
        DTYPE=partials.dtype.element_ty,
        TILE=TILE,
    )
    for field in tl.static_range(3):
        offsets = (field * region.merged_count + region.merged_index) * region.channel_count + region.channel
        tl.store(merged + offsets, moments[field], region.channel_mask)


@triton.jit(do_not_specialize_on_alignment=["running_mean", "running_var", "counter"])
def finish_moments_kernel(
    partials: Pointer,
    stats: Pointer,
    running_mean: Pointer,
    running_var: Pointer,
    counter: Pointer,
    momentum: tl.float64,
    eps: tl.float64,
    GATHERED: tl.constexpr,
    sizes: MergeSizes,
    TILE: tl.constexpr,
) -> None:
    """A program reads all the partials of a few channels once, and writes their `stats` and running averages.

    With GATHERED, the partials are SyncBatchNorm's, one from each process, as `[process, 3, C]`. They are
    merged in float64, so that every backend rounds to the same statistics.
    """
    region = locate_merge_region(sizes, TILE)
    moments = _merge_region(
        partials,
        region,
        field_stride=region.channel_count if GATHERED else region.partial_count * region.channel_count,
        partial_stride=3 * region.channel_count if GATHERED else region.channel_count,
        DTYPE=tl.float64 if GATHERED else partials.dtype.element_ty,
        TILE=TILE,
    )
    store_statistics(
        stats,
        RunningAverages(running_mean, running_var, counter, momentum),
        statistics_of(moments, eps),
        channel=region.channel,
        mask=region.channel_mask,
        channel_count=region.channel_count,
    )
