"""The GPUs for which plans can be made and checked with none at hand."""

from typing import NamedTuple

from gpu_nn2d._gpu import RESERVED_SHARED_BYTES, Gpu
from gpu_nn2d._plan_tools import cdiv, round_up

_REGISTERS = 65536  # on an SM
_REGISTER_GRAIN = 8  # A thread's registers are rounded up to this.
_SCHEDULERS = 4  # Each has a quarter of the SM's registers, for warps of its own.


class Card(NamedTuple):
    name: str
    capability: int
    sm_count: int
    # What one SM holds at most.
    threads: int
    blocks: int
    shared_bytes: int
    # What the card could move while a load waits for DRAM: about 0.55 us of its bandwidth.
    round_trip_bytes: int

    @property
    def gpu(self) -> Gpu:
        """What the launch plans would know of this card."""
        return Gpu.of(self.sm_count, self.shared_bytes)

    def resident_blocks(self, threads: int, registers: int, shared_bytes: int) -> int:
        """Return how many blocks of a kernel fit on one SM at a time."""
        warp_registers = 32 * round_up(registers, _REGISTER_GRAIN)
        warps = min(_SCHEDULERS * (_REGISTERS // _SCHEDULERS // warp_registers), self.threads // 32)
        by_shared_memory = self.shared_bytes // (shared_bytes + RESERVED_SHARED_BYTES)
        return min(self.blocks, warps // cdiv(threads, 32), by_shared_memory)


H100 = Card("H100", 90, 132, threads=2048, blocks=32, shared_bytes=228 * 1024, round_trip_bytes=1_650_000)
A100 = Card("A100", 80, 108, threads=2048, blocks=32, shared_bytes=164 * 1024, round_trip_bytes=950_000)
L4 = Card("L4", 89, 58, threads=1536, blocks=24, shared_bytes=100 * 1024, round_trip_bytes=150_000)
T4 = Card("T4", 75, 40, threads=1024, blocks=16, shared_bytes=64 * 1024, round_trip_bytes=150_000)

CARDS = {card.name.lower(): card for card in (H100, A100, L4, T4)}
