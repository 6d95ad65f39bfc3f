"""The arithmetic that both backends' launch plans use."""

import math
from typing import NamedTuple

SECTOR_BYTES = 32  # the smallest piece that DRAM and L2 deliver
LINE_BYTES = 128  # a cache line


def cdiv(size: int, divisor: int) -> int:
    """Divide, rounding up."""
    return -(-size // divisor)


def round_up(size: int, multiple: int) -> int:
    return cdiv(size, multiple) * multiple


def next_power_of_two(size: int) -> int:
    """Return the smallest power of two that is at least `size`."""
    return 1 << (size - 1).bit_length()


def floor_power_of_two(size: int) -> int:
    """Return the largest power of two that is at most `size`, or 1."""
    return 1 << max(size, 1).bit_length() - 1


class MagicNumber(NamedTuple):
    multiplier: int
    shift: int


def magic_number(divisor: int, bits: int) -> MagicNumber:
    """Return the constants that turn a division into a multiplication (Granlund and Montgomery).

    For every `n < 2**bits`, `n // divisor == (n * multiplier) >> (bits + shift)`. On a GPU that takes 3
    instructions, and a division by a run-time value about 25. The multiplier has `bits + 1` bits. Triton's
    kernels use `bits=31`, so that it fits a register. CuPy's use `bits=32`, and add the top bit's term apart.
    """
    shift = (divisor - 1).bit_length()
    return MagicNumber(multiplier=2 ** (bits + shift) // divisor + 1, shift=shift)


# One round trip to DRAM, as a share of the time that a full wave's loads take to arrive. On an H100 the round
# trip is worth 1.65 MB of bandwidth, and a wave has some 4 MB in flight.
_LATENCY = 0.4
_MAX_TAIL_COST = 0.09  # Prefer splits whose last, part-filled wave adds no more than this share of the time.
_MAX_WAVES = 8  # `iterations_per_program` tries the splits that just fill 1, 2, ... up to this many waves.


class _IterationTime(NamedTuple):
    """The modelled time of one loop iteration of every program in a grid."""

    actual: float
    without_tail: float  # if the last, part-filled wave ran as efficiently as a full one


def iterations_per_program(
    iterations: int,
    loops: int,
    *,
    sm_count: int,
    resident: range,
    min_iterations: int = 1,
    max_iterations: int | None = None,
    setup_iterations: float = 1,
) -> int:
    """Split independent loops over programs so as to fill the GPU, and return the length of each piece.

    There are `loops` loops of `iterations` iterations. `resident` is how many programs an SM may hold at
    once: a range, since it depends on the registers that the compiler takes. The fastest split is usually one
    wave. For example, 132 SMs that hold 4 programs have room for 528, so 8 loops of 1,000 iterations become
    504 programs of 16.

    A program's set-up costs as much as `setup_iterations`. To spread that cost each program gets at least
    `min_iterations`, unless more than half of the SMs would then have no program. `max_iterations`, if given,
    is a hard limit, and overrides that minimum.
    """
    wave_programs = sm_count * resident.start
    max_splits = max(iterations // min_iterations, cdiv(cdiv(sm_count, 2), loops))
    shortest = cdiv(iterations, max_splits)
    if 2 * loops * cdiv(iterations, shortest) < sm_count:  # Rounding the length up has lost some splits.
        shortest = max(shortest - 1, 1)

    def iteration_time(programs: int, per_sm: int) -> _IterationTime:
        """A wave is bound by latency when nearly empty and by bandwidth when full. `hypot` blends the two."""
        full_waves, rest = divmod(programs, sm_count * per_sm)
        last_wave = math.hypot(_LATENCY, rest / wave_programs) if rest else 0
        if not full_waves:
            return _IterationTime(actual=last_wave, without_tail=last_wave)
        full_wave = math.hypot(_LATENCY, sm_count * per_sm / wave_programs)
        return _IterationTime(
            actual=full_waves * full_wave + last_wave, without_tail=programs / (sm_count * per_sm) * full_wave
        )

    def cost(length: int) -> tuple[bool, float]:
        """Rank splits with a costly last wave last, and the rest by their time at the worst occupancy."""
        times = [iteration_time(loops * cdiv(iterations, length), per_sm) for per_sm in resident]
        has_tail = any(time.actual > (1 + _MAX_TAIL_COST) * time.without_tail for time in times)
        return has_tail, max(time.actual for time in times) * (length + setup_iterations)

    # The candidates just fill a whole number of waves, or cut each loop into very few pieces.
    splits = {max(1, waves * wave_programs // loops) for waves in range(1, _MAX_WAVES + 1)} | {1, 2, 3}
    fewest_pieces = cdiv(iterations, max_iterations or iterations)
    longest = cdiv(iterations, fewest_pieces)
    lengths = {min(max(shortest, cdiv(iterations, count)), longest) for count in splits}
    return min(sorted(lengths, reverse=True), key=cost)  # A tie goes to the longer programs.
