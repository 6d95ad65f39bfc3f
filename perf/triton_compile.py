"""Compiles the Triton kernels for a GPU that is not there. Needs a process without TRITON_INTERPRET."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from gpu_nn2d.triton_kernels import device


class Compiled(NamedTuple):
    plan: device.Launch
    arguments: tuple[Any, ...]
    kernel: Any  # Triton's CompiledKernel: see `.asm["ptx"]`, `.asm["cubin"]` and `.hash`


class _AbsentGpu:
    def __init__(self, capability: int) -> None:
        self.capability = capability

    def get_current_device(self) -> int:
        return self.capability  # Triton keeps one target per device, so each architecture is a device.

    def get_current_stream(self, index: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)


def compile_launch(plan: device.Launch, arguments: tuple[Any, ...], capability: int = 90) -> Compiled:
    """Compile the specialisation that `device.launch` would run. Meta tensors will do."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("Triton cannot compile while TRITON_INTERPRET is set")
    with mock.patch.object(triton.runtime.driver, "_active", _AbsentGpu(capability)):
        kernel = plan.kernel.warmup(
            *arguments, *plan.arguments, grid=(plan.programs,), **device.options(plan.warps, plan.registers)
        )
    if f".target sm_{capability}" not in kernel.asm["ptx"]:
        raise RuntimeError(f"{kernel.name} was not compiled for sm_{capability}")
    return Compiled(plan, arguments, kernel)


@contextmanager
def collecting() -> Iterator[list[tuple[device.Launch, tuple[Any, ...]]]]:
    """Collect the plan and arguments of each launch in the block, and run nothing."""
    launches: list[tuple[device.Launch, tuple[Any, ...]]] = []
    with mock.patch.object(device, "launch", lambda plan, _, *arguments: launches.append((plan, arguments))):
        yield launches


def cuobjdump(cubin: bytes, option: str) -> str:
    """Run the `cuobjdump` that comes with Triton."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def registers_and_spills(cubin: bytes) -> tuple[int, int]:
    """Return the registers per thread, and the bytes of stack, which only spills use."""
    usage = re.search(r"REG:(\d+) STACK:(\d+)", cuobjdump(cubin, "-res-usage"))
    assert usage is not None
    return int(usage[1]), int(usage[2])
