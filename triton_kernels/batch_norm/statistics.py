"""Batch statistics: partial moments, their merge in a fixed order, and the running averages."""

import triton
import triton.language as tl

from .. import tiles, unspecialized
from ..positional import Value
from . import partials as slotted
from . import strips


@triton.jit
def _two_tiles(x: Value, strip: Value, row: Value, VIEW: tl.constexpr) -> Value:
    """With one tile a turn, too few bytes would be in flight to saturate memory."""
    places = [strips.place(strip, row + step * VIEW.rows, VIEW, 1) for step in (0, 1)]
    return places, [strips.load(x, each, VIEW) for each in places]


@triton.jit
def _deviation(at: Value, tile: Value, centres: Value, VIEW: tl.constexpr) -> Value:
    """Return `tile - centres`, and zero for the elements that do not count. It was loaded with `other=0`."""
    if VIEW.kind == strips.ROUNDED:  # The neighbours' elements may be anything.
        deviation = tl.where(at.own, tile - centres, 0.0)
    else:  # With a `where`, ptxas runs out of predicates, and waits for each load before it issues the next.
        deviation = tile - centres * at.own.to(tile.dtype)
    return deviation


@triton.jit
def strip_moments(x: Value, strip: Value, VIEW: tl.constexpr) -> Value:
    """Return a count, a mean and a sum of squared deviations for each sum of `strips.sum_tile`.

    It reads the strip once. Sums are taken around the first tile's mean, so they do not cancel however far
    the data lies from zero, and one outlier cannot move that centre far. It is found around a sample of the
    channel, so that a constant channel stays exact.
    """
    sample = tiles.to_accumulator(tl.load(x + strips.sample_offsets(strip, VIEW)))
    places, loaded = _two_tiles(x, strip, strip.start, VIEW)
    before = strips.count(strip, strip.start, VIEW)
    first_stop = tl.minimum(strip.start + VIEW.rows, strip.stop)
    if VIEW.kind == strips.ROWS:  # A short last row makes this one too many, which moves the centre little.
        in_first = first_stop - strip.start
    else:
        in_first = tl.maximum(strips.count(strip, first_stop, VIEW) - before, 1)
    from_sample = _deviation(places[0], loaded[0], strips.over_tile(sample, VIEW), VIEW)
    centre = sample + strips.sum_tile(strip, from_sample, VIEW) * (1 / in_first.to(sample.dtype))
    centres = strips.over_tile(centre, VIEW)

    first, second = [_deviation(places[step], loaded[step], centres, VIEW) for step in (0, 1)]
    total, squares = first + second, first * first + second * second
    for row in range(strip.start + 2 * VIEW.rows, strip.stop, 2 * VIEW.rows):
        more_places, more = _two_tiles(x, strip, row, VIEW)
        for step in tl.static_range(2):
            deviation = _deviation(more_places[step], more[step], centres, VIEW)
            total += deviation
            squares += deviation * deviation

    count = (strips.count(strip, strip.stop, VIEW) - before).to(centre.dtype)
    column_total = strips.sum_tile(strip, total, VIEW)
    offset = column_total / tl.maximum(count, 1.0)
    m2 = strips.sum_tile(strip, squares, VIEW) - column_total * offset
    return count, centre + offset, tl.where(m2 < 0, 0.0, m2)


@triton.jit
def raise_counter(counter: Value) -> None:
    if counter is not None:
        if tl.program_id(0) == 0:
            tl.store(counter, tl.load(counter) + 1)


@triton.jit
def inverse_std(var: Value, eps: Value) -> Value:
    return tl.rsqrt(var + tl.full((), eps, var.dtype))


@triton.jit
def publish(
    stats: Value,
    running: Value,
    channel: Value,
    exists: Value,
    channels: Value,
    moments: Value,
    invstd: Value,
) -> None:
    """Write `stats` of these channels, and update `running`: their mean, variance, counter and momentum.

    With a counter, which an earlier launch has raised, the running averages are cumulative.
    """
    count, mean, m2 = moments
    running_mean, running_var, counter, momentum = running
    if running_mean is not None:
        if counter is None:
            rate = tl.full((), momentum, mean.dtype)
        else:
            rate = 1 / tl.load(counter).to(mean.dtype)
        updates = exists & (count > 1)  # No single process can check the size of a joined batch.
        old_mean = tiles.to_accumulator(tl.load(running_mean + channel, updates, other=0.0))
        old_var = tiles.to_accumulator(tl.load(running_var + channel, updates, other=0.0))
        new_mean = ((1 - rate) * old_mean + rate * mean).to(old_mean.dtype)
        new_var = ((1 - rate) * old_var + rate * (m2 / (count - 1))).to(old_var.dtype)
        tl.store(running_mean + channel, new_mean.to(running_mean.dtype.element_ty), updates)
        tl.store(running_var + channel, new_var.to(running_var.dtype.element_ty), updates)
    tl.store(stats + channel, mean, exists)
    tl.store(stats + channels + channel, invstd, exists)
    tl.store(stats + channels + channels + channel, count, exists)


@triton.jit
def _mean_around(centre: Value, count: Value, mean: Value, total: Value) -> Value:
    # The `where` keeps the product out of the sum's first addition. As a fused multiply-add, that would
    # round differently in each of the lanes that share the result.
    excess = tl.where(count > 0, count * (mean - centre[:, None]), 0.0)
    return centre + tl.sum(excess, 1) / tl.maximum(total, 1.0)


@triton.jit
def _combine(parts: Value, total: Value, centre: Value) -> Value:
    """Merge `[channels, slots]` tiles of moments, around a value near each channel's mean."""
    count, means, m2 = parts
    mean = _mean_around(centre, count, means, total)
    delta = means - mean[:, None]
    return total, mean, tl.sum(m2 + count * delta * delta, 1)


@triton.jit
def merge_few(partials: Value, slots: Value, strip: Value, VIEW: tl.constexpr) -> Value:
    """Return the moments of the strip's table, from the few partial ones in `partials[3, slots, C]`."""
    parts = slotted.load(partials, slots, strip, 3, VIEW)
    first_mean = tl.load(
        partials + unspecialized.decode_ints(slots, VIEW.wide)[0] * strip.channels + strip.table
    )
    total = (strip.numel // strip.channels).to(first_mean.dtype) + tl.zeros_like(first_mean)
    # The first slot may hold an outlier, so its mean only serves to find a better centre.
    return _combine(parts, total, _mean_around(first_mean, parts[0], parts[1], total))


@triton.jit(do_not_specialize_on_alignment=["counter"])
def moments_kernel(
    x: Value,
    partials: Value,
    counter: Value,
    slots: Value,
    sizes: Value,
    VIEW: tl.constexpr,
) -> None:
    """A program reads its strip once, and writes its columns' moments to `partials[3, slots, C]`."""
    strip = strips.strip_of(sizes, VIEW, False)
    moments = strip_moments(x, strip, VIEW)
    if VIEW.kind == strips.GROUPED:
        first_vector = tl.where(strip.exists, tl.arange(0, VIEW.table) * strip.inner, 0).to(tl.int32)
        centre = tl.gather(moments[1], first_vector, 0)
        total = ((strip.stop - strip.start) * strip.plane).to(centre.dtype) + tl.zeros_like(centre)
        moments = _combine([strips.by_channel(strip, field, VIEW) for field in moments], total, centre)
    slotted.store(partials, slots, strip, moments, VIEW)
    raise_counter(counter)


@triton.jit
def _merge_many(
    partials: Value, share: Value, strides: Value, dtype: tl.constexpr, TILE: tl.constexpr
) -> Value:
    """Return the moments of a program's share of the channels and slots. Each lane merges its own first."""
    field_stride, slot_stride = strides
    count = tiles.zeros_of(dtype, TILE.channels, TILE.pixels)
    mean = count
    m2 = count
    for first in range(share.start, share.stop, TILE.pixels):
        slot = first + tl.arange(0, TILE.pixels)
        mask = share.exists[:, None] & (slot < share.stop)[None, :]
        partial = partials + share.channel[:, None] + (slot * slot_stride)[None, :]
        more = tl.load(partial, mask, other=0.0)
        more_mean = tl.load(partial + field_stride, mask, other=0.0)
        more_m2 = tl.load(partial + 2 * field_stride, mask, other=0.0)
        delta = tl.where(more > 0, more_mean - mean, 0.0)
        weight = tl.where(count > 0, more / (count + more), 1.0)
        m2 += more_m2 + count * weight * delta * delta
        mean += delta * weight
        count += more
    total = tl.sum(count, 1)
    largest = tl.max(tl.where(count > 0, mean, float("-inf")), 1)  # Any slot may be empty.
    centre = _mean_around(tl.where(total > 0, largest, 0.0), count, mean, total)
    return _combine((count, mean, m2), total, centre)


@triton.jit
def merge_kernel(partials: Value, merged: Value, sizes: Value, TILE: tl.constexpr) -> None:
    """A program merges some slots of a few channels of `partials[3, slots, C]` into `merged[3, parts, C]`."""
    share = slotted.share_of(sizes, TILE)
    strides = share.slots * share.channels, share.channels
    moments = _merge_many(partials, share, strides, partials.dtype.element_ty, TILE)
    for field in tl.static_range(3):
        where = (field * share.parts + share.part) * share.channels + share.channel
        tl.store(merged + where, moments[field], share.exists)


@triton.jit(do_not_specialize_on_alignment=["running_mean", "running_var", "counter"])
def join_kernel(
    gathered: Value,
    stats: Value,
    running_mean: Value,
    running_var: Value,
    counter: Value,
    momentum: tl.float64,
    eps: tl.float64,
    sizes: Value,
    TILE: tl.constexpr,
) -> None:
    """A program merges a few channels of `gathered[processes, 3, C]` in float64, and publishes them."""
    share = slotted.share_of(sizes, TILE)
    moments = _merge_many(gathered, share, (share.channels, 3 * share.channels), tl.float64, TILE)
    invstd = inverse_std(moments[2] / moments[0], eps)
    running = running_mean, running_var, counter, momentum
    publish(stats, running, share.channel, share.exists, share.channels, moments, invstd)
