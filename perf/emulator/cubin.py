"""Reads a cubin that holds one kernel, with the `cuobjdump` that comes with Triton."""

import functools
import re
import subprocess
import tempfile
from collections.abc import Sequence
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


# Machine instructions from sm_75 to sm_100 have 128 bits, of which the lowest 9 name the operation.
_GLOBAL_LOAD = 0x181  # LDG
_FENCES = {0x186, 0x11D, 0x141, 0x143, 0x144, 0x147, 0x149}  # STG, BAR, BSYNC, CALL, BRA, BRX
_BRANCH, _EXIT = 0x147, 0x14D
_SCOREBOARDS = 6


def instructions(cubin: bytes) -> list[int]:
    """Return the machine code. The disassembler would take a second for each kernel."""
    words = [int(word, 16) for word in code(cubin)[1].split()]
    return [
        sum(word << 32 * place for place, word in enumerate(words[start : start + 4]))
        for start in range(0, len(words), 4)
    ]


def branch_targets(machine_code: Sequence[int], capability: int) -> set[int]:
    """Return the indices of the instructions that a branch leads to."""

    def distance(bits: int) -> int:  # in words, from the next instruction
        words = (bits >> 34 & 2**47 - 1) - (bits >> 34 & 2**47)
        return words if capability < 90 else words << 8 | bits >> 16 & 0xFF

    return {
        index + 1 + distance(bits) // 4 for index, bits in enumerate(machine_code) if bits & 0x1FF == _BRANCH
    }


def longest_wait(cubin: bytes, capability: int) -> int:
    """Return the most round trips to global memory in any stretch of code with no branch, barrier or store.

    It is 1 if the assembler issues all of a tile's loads before it uses any. A load raises one of six
    counters, called scoreboards, and each instruction has a mask of those that must first fall to zero.
    """
    longest, now, ready = 0, 0, [0] * _SCOREBOARDS
    machine_code = instructions(cubin)
    # After the last exit come the functions that were not inlined, which handle rare cases.
    end = max(index for index, bits in enumerate(machine_code) if bits & 0x1FF == _EXIT)
    targets = branch_targets(machine_code, capability)
    for index, bits in enumerate(machine_code[:end]):
        operation, raised, awaited = bits & 0x1FF, bits >> 110 & 7, bits >> 116 & 63
        if operation in _FENCES or index in targets:
            now, ready = 0, [0] * _SCOREBOARDS
        now = max([now, *(ready[board] for board in range(_SCOREBOARDS) if awaited >> board & 1)])
        if operation == _GLOBAL_LOAD:
            longest = max(longest, now + 1)
            if raised < _SCOREBOARDS:
                ready[raised] = now + 1
    return longest
