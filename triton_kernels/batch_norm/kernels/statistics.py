"""A channel's statistics, and the tensors that keep them.

`stats` is `[3, C]`, and carries the mean, the inverse standard deviation and the count to backward. The
running averages and the batch counter are the module's buffers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import tiles
from ...annotations import Float, Indices, Int, Mask, Pointer, Tile


class Moments(NamedTuple):
    """A summary of some elements that can be merged with others without losing precision."""

    count: Tile
    mean: Tile
    m2: Tile  # the sum of squared deviations from that mean


class Statistics(NamedTuple):
    """The moments of whole channels, and the inverse standard deviation that follows from them."""

    count: Tile
    mean: Tile
    m2: Tile
    invstd: Tile


class RunningAverages(NamedTuple):
    mean: Pointer  # None if there is nothing to update
    var: Pointer
    # If given, the averages are cumulative, and the momentum is one over this counter. An earlier launch must
    # have incremented it.
    counter: Pointer
    momentum: Float


@triton.jit
def inverse_std(var: Tile, eps: Float) -> Tile:
    return tl.rsqrt(var + tl.full((), eps, var.dtype))


@triton.jit
def statistics_of(moments: Moments, eps: Float) -> Statistics:
    return Statistics(moments.count, moments.mean, moments.m2, inverse_std(moments.m2 / moments.count, eps))


@triton.jit
def increment_counter(counter: Pointer) -> None:
    """Add one to `num_batches_tracked`. No other program of the same launch may read it."""
    if counter is not None:
        if tl.program_id(0) == 0:
            tl.store(counter, tl.load(counter) + 1)


@triton.jit
def update_running_averages(running: RunningAverages, moments: Moments, channel: Indices, mask: Mask) -> None:
    count, mean, m2 = moments
    if running.mean is not None:
        if running.counter is None:
            rate = tl.full((), running.momentum, mean.dtype)
        else:
            rate = 1 / tl.load(running.counter).to(mean.dtype)
        # The unbiased variance needs two values. No single process can check that a joined batch has them.
        updates = mask & (count > 1)
        old_mean = tiles.to_accumulator(tl.load(running.mean + channel, updates, other=0.0))
        old_var = tiles.to_accumulator(tl.load(running.var + channel, updates, other=0.0))
        new_mean = ((1 - rate) * old_mean + rate * mean).to(old_mean.dtype)
        new_var = ((1 - rate) * old_var + rate * (m2 / (count - 1))).to(old_var.dtype)
        tl.store(running.mean + channel, new_mean.to(running.mean.dtype.element_ty), updates)
        tl.store(running.var + channel, new_var.to(running.var.dtype.element_ty), updates)


@triton.jit
def store_statistics(
    stats: Pointer,
    running: RunningAverages,
    statistics: Statistics,
    channel: Indices,
    mask: Mask,
    channel_count: Int,
) -> None:
    """Update the running averages of these channels, and write their `stats`."""
    count, mean, m2, invstd = statistics
    update_running_averages(running, Moments(count, mean, m2), channel, mask)
    tl.store(stats + channel, mean, mask)
    tl.store(stats + channel_count + channel, invstd, mask)
    tl.store(stats + channel_count + channel_count + channel, count, mask)
