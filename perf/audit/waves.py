"""Models what a launch loses to a last, partly filled wave of blocks, and to waiting for memory.

A *wave* is as many blocks as the GPU holds at once. The model lets the waves run one after another. If an
H100 holds 2 blocks of a kernel on each of its 132 SMs, a grid of 660 blocks is 2.5 waves:

    wave 1   ################   264 blocks
    wave 2   ################   264 blocks
    wave 3   ########........   132 blocks

Two things limit how fast a wave runs:

- Bandwidth: the wave's bytes must pass through DRAM. Half a wave takes half as long.
- Latency: each block waits for memory several times in a row, and each of those waits is a *round trip*. The
  blocks of a wave wait side by side, so half a wave takes as long as a full one.

A wave's duration is modelled as `hypot(latency, bandwidth)`, which is close to the larger of the two. Both
are stated in bytes: a round trip counts as the bytes that the card could have moved meanwhile. So the model
can compare two plans, but it gives no time.
"""

import math

from ..emulator.cards import Card
from .records import LaunchFigures


def count(launch: LaunchFigures, card: Card) -> float:
    """Return the number of waves, which need not be whole."""
    assert launch.resident is not None
    return launch.programs / (launch.resident * card.sm_count)


def last_wave_cost(launch: LaunchFigures, card: Card) -> float:
    """Return how much slower the launch is than if its last wave ran as efficiently as a full one.

    0.1 means 10% slower. Take 800 blocks on a GPU that holds 792. If latency limits them, the last 8 take as
    long as the first 792, and the cost is nearly 1. If bandwidth limits them, the cost is nearly 0. A launch
    of less than one wave has no cost here: the rule on idle SMs covers it.
    """
    assert launch.round_trips is not None
    waves = count(launch, card)
    full_waves, last_fraction = divmod(waves, 1)
    if not (full_waves and last_fraction):
        return 0.0
    # One more round trip stands for a block's set-up and its stores.
    latency = (launch.round_trips + 1) * card.round_trip_bytes
    full_duration = math.hypot(latency, launch.bytes / waves)
    last_duration = math.hypot(latency, last_fraction * launch.bytes / waves)
    actual, ideal = full_waves * full_duration + last_duration, waves * full_duration
    return actual / ideal - 1


def serial_round_trips(launch: LaunchFigures, card: Card) -> float:
    """Return how many round trips follow one another in the whole launch: one block's, for every wave."""
    assert launch.round_trips is not None
    return launch.round_trips * max(count(launch, card), 1)
