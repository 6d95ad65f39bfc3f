"""What a launch loses to a last, part-filled wave of blocks, and to waiting for memory.

A wave is as many blocks as the card holds at once. It takes as long as its bytes do, or as one block's round
trips to memory if those are longer; `hypot` blends the two. Both are stated in bytes, so this is a way to
compare plans, and no time.
"""

import math

from ..emulator.cards import Card
from .records import LaunchFigures


def count(launch: LaunchFigures, card: Card) -> float:
    assert launch.resident is not None
    return launch.programs / (launch.resident * card.sm_count)


def last_wave_cost(launch: LaunchFigures, card: Card) -> float:
    """Return by what share the launch is slower than if its last wave ran at the pace of a full one.

    800 long-running blocks on 792 places give nearly 1, since the last 8 take as long as a whole wave.
    """
    assert launch.round_trips is not None
    waves = count(launch, card)
    full, rest = divmod(waves, 1)
    if not (full and rest):
        return 0.0
    latency = (launch.round_trips + 1) * card.round_trip_bytes  # One more stands for set-up and stores.
    full_wave, last_wave = (math.hypot(latency, share * launch.bytes / waves) for share in (1, rest))
    return (full * full_wave + last_wave) / (waves * full_wave) - 1


def serial_round_trips(launch: LaunchFigures, card: Card) -> float:
    """Return how many round trips to memory follow one another, over all waves."""
    assert launch.round_trips is not None
    return launch.round_trips * max(count(launch, card), 1)
