"""The arithmetic that both backends' launch plans use."""

import math

SECTOR_BYTES = 32  # the least that memory delivers
BYTES_IN_FLIGHT = 14_000  # on each SM, to keep memory busy: an H100 moves 12.5 KB an SM during one load


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def round_up(size: int, block: int) -> int:
    return cdiv(size, block) * block


def power_of_two(size: int) -> int:
    """The smallest one that is at least `size`."""
    return 1 << (size - 1).bit_length()


def floor_power_of_two(size: int) -> int:
    """The largest one that is at most `size`, or 1."""
    return 1 << max(size, 1).bit_length() - 1


# One round trip to memory, as a share of the time that a full wave's loads take to arrive. On an H100 that
# is 1.65 MB worth of bandwidth against some 4 MB in flight.
_LATENCY = 0.4
_TAIL = 0.09  # What a last, part-filled wave may cost, where any cut keeps to that.
_MOST_WAVES = 8  # Beyond this, a last wave costs little however empty it is.


def steps_per_program(
    steps: int, groups: int, *, processors: int, resident: range, min_steps: int = 1, setup_steps: float = 1
) -> int:
    """Cut each of `groups` loops of `steps` turns into programs, and return the turns that one takes.

    `resident` is how many programs an SM may hold at once, which only the compiler knows exactly. The
    cheapest cut is usually one wave: 8 groups of 1,000 steps on 132 SMs that hold 4 become 504 programs of
    16 steps. Programs get at least `min_steps`, to spread their set-up, unless that would leave more than
    half of the SMs without one.
    """
    places = processors * resident.start
    most_splits = max(steps // min_steps, cdiv(cdiv(processors, 2), groups))
    shortest = cdiv(steps, most_splits)
    if 2 * groups * cdiv(steps, shortest) < processors:  # Rounding up has lost some splits.
        shortest = max(shortest - 1, 1)

    def turn_time(programs: int, held: int) -> tuple[float, float]:
        """Return the time of one turn of all waves, and what it would be if the last wave kept the pace."""
        full_waves, rest = divmod(programs, processors * held)
        last_wave = math.hypot(_LATENCY, rest / places) if rest else 0
        if not full_waves:
            return last_wave, last_wave
        full_wave = math.hypot(_LATENCY, processors * held / places)
        return full_waves * full_wave + last_wave, programs / (processors * held) * full_wave

    def cost(span: int) -> tuple[bool, float]:
        times = [turn_time(groups * cdiv(steps, span), held) for held in resident]
        has_tail = any(time > (1 + _TAIL) * paced for time, paced in times)
        return has_tail, max(time for time, _ in times) * (span + setup_steps)

    splits = {max(1, waves * places // groups) for waves in range(1, _MOST_WAVES + 1)} | {1, 2, 3}
    return min(sorted({max(shortest, cdiv(steps, count)) for count in splits}, reverse=True), key=cost)
