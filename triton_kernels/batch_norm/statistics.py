"""Batch statistics: partial moments, their merge in a fixed order, and the running averages."""

import triton
import triton.language as tl

from .. import tiles
from ..tiles import Value
from . import strips

# What `merge_kernel` merges, and what becomes of the result.
PUBLISH = tl.constexpr(0)  # this process's partial moments, into `stats` and the running averages
SEND = tl.constexpr(1)  # the same, into one set of moments in `stats`, for the other processes
JOIN = tl.constexpr(2)  # all processes' moments, in float64, published


@triton.jit
def strip_moments(x: Value, strip: Value, VIEW: tl.constexpr) -> Value:
    """Return each column's count, mean and sum of squared deviations. Reads the strip once.

    Sums are taken around the first tile's mean, so they do not cancel however far the data lies from
    zero, and one outlier cannot move that centre far. It is found around a sample of the channel, so that
    a constant channel stays exact.
    """
    channel_stride = strip.inner if VIEW.kind == strips.ROWS else strip.plane
    sample = tiles.widen(tl.load(x + strip.channel * channel_stride))
    at = strips.place(strip, strip.start, VIEW, 1)
    tile = strips.load(x, at, VIEW)
    before = strips.count(strip, strip.start, VIEW)
    in_first = strips.count(strip, tl.minimum(strip.start + VIEW.rows, strip.stop), VIEW) - before
    centre = sample + tl.sum(tl.where(at.own, tile - sample[:, None], 0.0), 1) / tl.maximum(in_first, 1)

    total = tl.where(at.own, tile - centre[:, None], 0.0)
    squares = total * total
    # Two tiles a turn: with one, too few bytes are in flight to saturate memory.
    for row in range(strip.start + VIEW.rows, strip.stop, 2 * VIEW.rows):
        places = [strips.place(strip, row + step * VIEW.rows, VIEW, 1) for step in (0, 1)]
        loaded = [strips.load(x, each, VIEW) for each in places]
        for step in tl.static_range(2):
            deviation = tl.where(places[step].own, loaded[step] - centre[:, None], 0.0)
            total += deviation
            squares += deviation * deviation

    count = (strips.count(strip, strip.stop, VIEW) - before).to(centre.dtype)
    column_total = tl.sum(total, 1)
    offset = column_total / tl.maximum(count, 1.0)
    m2 = tl.sum(squares, 1) - column_total * offset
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
def _blend(running: Value, exists: Value, batch: Value, momentum: Value) -> None:
    old = tiles.widen(tl.load(running, exists, other=0.0))
    new = ((1 - momentum) * old + momentum * batch).to(old.dtype)
    tl.store(running, new.to(running.dtype.element_ty), exists)


@triton.jit
def publish(
    stats: Value,
    running_mean: Value,
    running_var: Value,
    channel: Value,
    exists: Value,
    channels: Value,
    moments: Value,
    momentum: Value,
    eps: Value,
) -> Value:
    """Write `stats` and the running averages of these channels. Return their inverse deviations."""
    count, mean, m2 = moments
    invstd = inverse_std(m2 / count, eps)
    tl.store(stats + channel, mean, exists)
    tl.store(stats + channels + channel, invstd, exists)
    tl.store(stats + channels + channels + channel, count, exists)
    if running_mean is not None:
        weight = tl.full((), momentum, mean.dtype)
        exists &= count > 1  # No single process can check the size of a joined batch.
        _blend(running_mean + channel, exists, mean, weight)
        _blend(running_var + channel, exists, m2 / (count - 1), weight)
    return invstd


@triton.jit(do_not_specialize_on_alignment=["counter"])
def moments_kernel(
    x: Value,
    partials: Value,
    counter: Value,
    slots: Value,
    sizes: Value,
    VIEW: tl.constexpr,
) -> None:
    """A program reads its strip once, and writes its columns' moments to `partials[3, C, slots]`."""
    strip = strips.strip_of(sizes, VIEW, False)
    moments = strip_moments(x, strip, VIEW)
    strips.store_partials(partials, slots, strip, moments, VIEW)
    raise_counter(counter)


@triton.jit(do_not_specialize_on_alignment=["running_mean", "running_var", "counter"])
def merge_kernel(
    partials: Value,
    stats: Value,
    running_mean: Value,
    running_var: Value,
    counter: Value,
    momentum: tl.float64,
    eps: tl.float64,
    sizes: Value,
    TILE: tl.constexpr,
    MODE: tl.constexpr,
) -> None:
    """A program merges all the partial moments of a few channels, reading each once.

    With a `counter`, which an earlier launch has raised, the running averages are cumulative.
    """
    channels, slots, field_stride, channel_stride, slot_stride = tiles.reveal(sizes, TILE.wide)
    channel, exists = tiles.channels_at(tl.program_id(0).to(channels.dtype) * TILE.channels, channels, TILE)
    count = tiles.zeros(partials, TILE.channels, TILE.pixels)
    if MODE == JOIN:
        count = count.to(tl.float64)
    mean = count
    m2 = count
    for first in range(0, slots, TILE.pixels):
        slot = first + tl.arange(0, TILE.pixels)
        mask = exists[:, None] & (slot < slots)[None, :]
        partial = partials + (channel * channel_stride)[:, None] + (slot * slot_stride)[None, :]
        more = tl.load(partial, mask, other=0.0)
        delta = tl.where(more > 0, tl.load(partial + field_stride, mask, other=0.0) - mean, 0.0)
        share = tl.where(count > 0, more / (count + more), 1.0)
        m2 += tl.load(partial + 2 * field_stride, mask, other=0.0) + count * share * delta * delta
        mean += delta * share
        count += more

    total = tl.sum(count, 1)
    centre = tl.max(tl.where(count > 0, mean, float("-inf")), 1)
    merged = centre + tl.sum(tl.where(count > 0, count * (mean - centre[:, None]), 0.0), 1) / total
    delta = tl.where(count > 0, mean - merged[:, None], 0.0)
    moments = total, merged, tl.sum(m2 + count * delta * delta, 1)
    if MODE == SEND:
        for field in tl.static_range(3):
            tl.store(stats + field * channels + channel, moments[field], exists)
    elif counter is None:
        publish(stats, running_mean, running_var, channel, exists, channels, moments, momentum, eps)
    else:
        cumulative = 1 / tl.load(counter).to(total.dtype)
        publish(stats, running_mean, running_var, channel, exists, channels, moments, cumulative, eps)
