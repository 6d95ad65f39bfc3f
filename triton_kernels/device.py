"""What a launch plan knows of the GPU, and what it consists of."""

import functools
from typing import Any, NamedTuple

import torch

from .._plan_tools import BYTES_IN_FLIGHT


class Device(NamedTuple):
    """What a launch plan knows of the GPU. The tests shrink it, to reach every variant with tiny tensors."""

    processors: int
    # A launch that moves less is over before the GPU is busy, so its latency matters and its bandwidth not.
    busy_bytes: int

    @classmethod
    def of(cls, processors: int) -> "Device":
        return cls(processors, busy_bytes=processors * BYTES_IN_FLIGHT)


_REGISTERS_PER_PROCESSOR = 65536
# Limits per thread. The first keeps 512 threads on a processor, enough to hide memory's latency. The second
# is the hardware's, under which nothing spills. Most kernels stay below the first unasked.
FEW_REGISTERS, ALL_REGISTERS = 128, 255

MAX_PROGRAMS = 2**31 - 1  # in one launch

H100 = Device.of(processors=132)


class Launch(NamedTuple):
    kernel: Any
    programs: int
    warps: int
    arguments: tuple[Any, ...]  # the kernel's last arguments, which depend on the plan alone
    registers: int = ALL_REGISTERS

    def by_name(self, **named: Any) -> list[Any]:
        """Return the kernel's first arguments in order, with None for each one that is not named."""
        names = self.kernel.arg_names[: len(self.kernel.arg_names) - len(self.arguments)]
        if unknown := named.keys() - names:
            raise TypeError(f"{self.kernel.__name__} has no parameter {min(unknown)}")
        return [named.get(name) for name in names]


@functools.cache
def describe(where: torch.device) -> Device:
    """The interpreter's CPU tensors get the plans of an H100."""
    if where.type != "cuda":
        return H100
    return Device.of(torch.cuda.get_device_properties(where).multi_processor_count)


@functools.cache
def options(warps: int, registers: int) -> dict[str, int]:
    """Return the compiler's options.

    Left to choose its own register limit, ptxas sometimes spills to fit one more program on a processor.
    """
    limit = min(registers, _REGISTERS_PER_PROCESSOR // (32 * warps))
    return {
        "num_warps": warps,
        "maxnreg": limit,
        "enable_fp_fusion": True,  # It is not the default after Triton 3.9.
        "sanitize_overflow": False,  # Triton would build these checks and then, outside debugging, drop them.
    }
