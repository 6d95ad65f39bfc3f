"""Reads a cubin that holds one kernel, with the `cuobjdump` that comes with Triton."""

import functools
import re
import subprocess
import tempfile
from typing import NamedTuple

import triton


class Resources(NamedTuple):
    """Of each thread."""

    registers: int
    spill_bytes: int  # the stack, which holds spills and arrays that did not stay in registers


@functools.lru_cache(maxsize=64)
def _dump(cubin: bytes, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def resources(cubin: bytes) -> Resources:
    ((registers, stack),) = re.findall(r"REG:(\d+) STACK:(\d+)", _dump(cubin, "-res-usage"))
    return Resources(int(registers), int(stack))


def parameter_sizes(cubin: bytes) -> list[int]:
    """Return the bytes of each parameter, from the table by which the driver copies them."""
    found = re.findall(r"Ordinal : (\w+)\s+Offset  : \w+\s+Size    : (\w+)", _dump(cubin, "-elf"))
    return [size for _, size in sorted((int(ordinal, 16), int(size, 16)) for ordinal, size in found)]


def code(cubin: bytes) -> tuple[str, str]:
    """Return the kernel's name and its instructions, in hexadecimal. The rest of a cubin holds file names."""
    ((name, words),) = re.findall(r"^\.text\.(\w+)\n.*\n((?:0x.*\n)+)", _dump(cubin, "-elf"), re.MULTILINE)
    return name, words
