"""Everything that needs a real GPU: its description, and the launch."""

import functools
from typing import Any, NamedTuple

import torch


class Device(NamedTuple):
    """What a launch plan knows of the GPU. The tests shrink it, to reach every variant with tiny tensors."""

    processors: int
    # From this size up, bandwidth matters more than launches: 8 MB is 3 us of an H100's, about one launch.
    large_bytes: int = 8_000_000


_REGISTERS_PER_PROCESSOR = 65536
# Limits per thread. The first keeps 512 threads on a processor, enough to hide memory's latency. The second
# is the hardware's, under which nothing spills. Most kernels stay below the first unasked.
FEW_REGISTERS, ALL_REGISTERS = 128, 255

MAX_PROGRAMS = 2**31 - 1  # in one launch

H100 = Device(processors=132)


class Launch(NamedTuple):
    kernel: Any
    programs: int
    warps: int
    arguments: tuple[Any, ...]  # the kernel's last arguments, which depend on the plan alone
    registers: int = ALL_REGISTERS


@functools.cache
def describe(index: int) -> Device:
    """Describe CUDA device `index`. The interpreter's CPU tensors, at -1, get the plans of an H100."""
    return H100 if index < 0 else Device(torch.cuda.get_device_properties(index).multi_processor_count)


@functools.cache
def options(warps: int, registers: int) -> dict[str, int]:
    """Return the compiler's options.

    Left to choose its own register limit, ptxas sometimes spills to fit one more program on a processor.
    """
    limit = min(registers, _REGISTERS_PER_PROCESSOR // (32 * warps))
    # Fused multiply-adds are not the default after Triton 3.9.
    return {"num_warps": warps, "maxnreg": limit, "enable_fp_fusion": True}


def launch(plan: Launch, index: int, *arguments: Any) -> None:
    """Queue a kernel on the current stream of CUDA device `index`."""
    kernel, programs, warps, planned, registers = plan
    if index < 0 or index == torch.cuda.current_device():
        kernel[(programs,)](*arguments, *planned, **options(warps, registers))
    else:
        with torch.cuda.device(index):
            kernel[(programs,)](*arguments, *planned, **options(warps, registers))
