"""What a launch plan knows of the GPU. Both backends plan from this description and nothing else."""

import functools
from typing import NamedTuple

import torch

# The bytes that each SM must have requested, and not yet received, to keep DRAM busy. During one load's wait
# an H100 moves 12.5 KB per SM: 3.0 TB/s * 0.55 us / 132 SMs. The rest is margin.
BYTES_IN_FLIGHT = 14_000
RESERVED_SHARED_BYTES = 1024  # The driver takes this much shared memory for each resident block.


class Gpu(NamedTuple):
    """The tests shrink these figures, so that tiny tensors get the plans of large ones."""

    sm_count: int
    # The most shared memory that a block may take. It leaves room for two blocks on an SM, so that one can
    # load while the other computes. Only CuPy's plans read it: Triton allocates shared memory itself.
    block_shared_bytes: int
    # A launch that moves fewer bytes ends before DRAM is saturated, so it is planned for latency.
    saturation_bytes: int

    @classmethod
    def of(cls, sm_count: int, shared_bytes_per_sm: int) -> "Gpu":
        return cls(
            sm_count=sm_count,
            block_shared_bytes=shared_bytes_per_sm // 2 - RESERVED_SHARED_BYTES,
            saturation_bytes=sm_count * BYTES_IN_FLIGHT,
        )


H100 = Gpu.of(sm_count=132, shared_bytes_per_sm=228 * 1024)


def query(device: torch.device) -> Gpu:
    """Ask the driver."""
    properties = torch.cuda.get_device_properties(device)
    return Gpu.of(properties.multi_processor_count, properties.shared_memory_per_multiprocessor)


@functools.cache
def describe(device: torch.device) -> Gpu:
    """Return the GPU to plan for. CPU tensors, which Triton's interpreter takes, get an H100's plans."""
    return query(device) if device.type == "cuda" else H100
