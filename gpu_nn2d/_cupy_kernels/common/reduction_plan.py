"""Plans the reductions of reduction.cuh: within a block, and over the partials that blocks have left."""

from typing import NamedTuple

from ..._plan_tools import cdiv, floor_power_of_two, next_power_of_two
from ..._schedule import accumulator
from ..planning import MAX_THREADS, WARP, Divisor, ImageBatch

_TABLE_VALUES = 5  # as in reduction.cuh
_MERGED_PARTIALS_PER_THREAD = 16  # In MERGE_AND_APPLY, this many take a thread two round trips to memory.


class BlockReduction(NamedTuple):
    """Mirrors `BlockReduction` in common/reduction.cuh."""

    segments: int
    rows: int
    team_size: int
    width: Divisor


class MergePlan(NamedTuple):
    """Mirrors `MergePlan` in common/reduction.cuh."""

    channels: int
    partial_count: int
    block_channels: Divisor
    reduction: BlockReduction

    @classmethod
    def of(cls, channels: int, partial_count: int, block: int = MAX_THREADS) -> "MergePlan":
        """A channel gets a thread for every two partials, up to a whole block."""
        rows = min(floor_power_of_two(block), next_power_of_two(cdiv(partial_count, 2)))
        block_channels = block // rows
        return cls(
            channels=channels,
            partial_count=partial_count,
            block_channels=Divisor.of(block_channels),
            reduction=block_reduction(segments=block_channels, rows=rows, width=1, block=block),
        )

    @property
    def grid(self) -> int:
        return cdiv(self.channels, self.block_channels.value)


def shared_bytes(dense: ImageBatch, block: int, reduced_values: int) -> int:
    """Return the size of a block's table and of its scratch, to which each thread brings `reduced_values`."""
    return (block * _TABLE_VALUES + (block + 1) * reduced_values) * accumulator(dense.dtype).itemsize


def block_reduction(*, segments: int, rows: int, width: int, block: int) -> BlockReduction:
    return BlockReduction(segments, rows, _team_size(segments, block), Divisor.of(width))


def _team_size(segments: int, block: int) -> int:
    """Return the largest team that a block can give to each of its segments."""
    return min(WARP, floor_power_of_two(block // segments))


def mergeable_partials(segments: int, block: int) -> int:
    """Return how many partials of each segment a block of MERGE_AND_APPLY can afford to merge."""
    return _MERGED_PARTIALS_PER_THREAD * _team_size(segments, block)
