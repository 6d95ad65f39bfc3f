"""The GPUs for which plans can be made and checked when none is at hand.

A `Card` has the hardware limits that the audit needs. A launch plan knows less: only the card's `gpu`.
"""

from typing import NamedTuple

from gpu_nn2d._gpu import RESERVED_SHARED_BYTES, Gpu
from gpu_nn2d._plan_tools import cdiv, round_up

_REGISTERS = 65536  # on an SM
_REGISTER_GRAIN = 8  # A thread's registers are rounded up to this.
_SCHEDULERS = 4  # Each has a quarter of the SM's registers, for warps of its own.


class Card(NamedTuple):
    name: str
    capability: int  # the compute capability: 90 for sm_90
    sm_count: int
    # What one SM holds at most.
    max_threads: int
    max_blocks: int
    shared_bytes: int
    # The bytes that the card could move while one load waits for DRAM, which takes about 0.55 us. The audit
    # uses this figure to state a latency in bytes.
    round_trip_bytes: int

    @property
    def gpu(self) -> Gpu:
        """What the launch plans would know of this card."""
        return Gpu.of(self.sm_count, self.shared_bytes)

    def resident_blocks(self, threads: int, registers: int, shared_bytes: int) -> int:
        """Return how many blocks of a kernel fit on one SM at a time."""
        warp_registers = 32 * round_up(registers, _REGISTER_GRAIN)
        warps_by_registers = _SCHEDULERS * (_REGISTERS // _SCHEDULERS // warp_registers)
        warps = min(warps_by_registers, self.max_threads // 32)
        by_shared_memory = self.shared_bytes // (shared_bytes + RESERVED_SHARED_BYTES)
        return min(self.max_blocks, warps // cdiv(threads, 32), by_shared_memory)


H100_CARD = Card(
    "H100",
    capability=90,
    sm_count=132,
    max_threads=2048,
    max_blocks=32,
    shared_bytes=228 * 1024,
    round_trip_bytes=1_650_000,
)
A100_CARD = Card(
    "A100",
    capability=80,
    sm_count=108,
    max_threads=2048,
    max_blocks=32,
    shared_bytes=164 * 1024,
    round_trip_bytes=950_000,
)
L4_CARD = Card(
    "L4",
    capability=89,
    sm_count=58,
    max_threads=1536,
    max_blocks=24,
    shared_bytes=100 * 1024,
    round_trip_bytes=150_000,
)
T4_CARD = Card(
    "T4",
    capability=75,
    sm_count=40,
    max_threads=1024,
    max_blocks=16,
    shared_bytes=64 * 1024,
    round_trip_bytes=150_000,
)

CARDS = {card.name.lower(): card for card in (H100_CARD, A100_CARD, L4_CARD, T4_CARD)}
