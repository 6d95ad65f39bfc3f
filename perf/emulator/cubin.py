"""Reads a cubin, which is a kernel's machine code, with the `cuobjdump` that comes with Triton.

Each cubin must hold exactly one kernel.
"""

import functools
import re
import subprocess
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

import triton


class Resources(NamedTuple):
    """What one thread takes."""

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
    """Return the kernel's name, and its instructions in hexadecimal.

    Compare these, and not whole cubins, because the rest of a cubin holds file names.
    """
    ((name, words),) = re.findall(r"^\.text\.(\w+)\n.*\n((?:0x.*\n)+)", _dump(cubin, "-elf"), re.MULTILINE)
    return name, words


# A machine instruction from sm_75 to sm_100 has 128 bits. These fields are read here:
#
#     bits 0 to 8       the operation
#     bits 34 to 81     a branch's signed distance. From sm_90 on, bits 16 to 23 are 8 further low bits of it
#     bits 110 to 112   the scoreboard that the instruction raises until its result arrives; 7 for none
#     bits 116 to 121   a mask of the scoreboards that must be back at zero before the instruction can issue
_OPERATION_MASK = 0x1FF
_GLOBAL_LOAD = 0x181  # LDG
_BRANCH, _EXIT = 0x147, 0x14D
# The operations that end a straight stretch of code: STG, BAR, BSYNC, CALL, BRA and BRX.
_FENCES = {0x186, 0x11D, 0x141, 0x143, 0x144, 0x147, 0x149}
_SCOREBOARDS = 6
_WORDS_PER_INSTRUCTION = 4  # of 32 bits each


def instructions(cubin: bytes) -> list[int]:
    """Return each instruction as one integer. The disassembler would take a second for each kernel."""
    _, hexadecimal = code(cubin)
    words = [int(word, 16) for word in hexadecimal.split()]
    return [
        sum(word << 32 * index for index, word in enumerate(words[start : start + _WORDS_PER_INSTRUCTION]))
        for start in range(0, len(words), _WORDS_PER_INSTRUCTION)
    ]


def branch_targets(machine_code: Sequence[int], capability: int) -> set[int]:
    """Return the indices of the instructions that a branch leads to."""

    def distance(bits: int) -> int:
        """Return how many words a branch jumps, counted from the instruction after it."""
        field = bits >> 34
        words = (field & 2**47 - 1) - (field & 2**47)  # 48 bits, in two's complement
        return words if capability < 90 else words << 8 | bits >> 16 & 0xFF

    return {
        index + 1 + distance(bits) // _WORDS_PER_INSTRUCTION
        for index, bits in enumerate(machine_code)
        if bits & _OPERATION_MASK == _BRANCH
    }


def longest_wait(cubin: bytes, capability: int) -> int:
    """Return the most round trips to global memory in any stretch of code with no branch, barrier or store.

    The result is 1 if the assembler issues all of a tile's loads before it uses any of them:

        load a, load b, use a, use b     1 round trip: both loads are in flight together
        load a, use a, load b, use b     2 round trips: b is issued only after a has arrived

    The machine code shows where a warp waits. A load raises one of six counters, called *scoreboards*, until
    its data arrives. Each instruction names the scoreboards that it waits for.
    """
    machine_code = instructions(cubin)
    # After the last exit come the functions that were not inlined, which handle rare cases.
    end = max(index for index, bits in enumerate(machine_code) if bits & _OPERATION_MASK == _EXIT)
    targets = branch_targets(machine_code, capability)
    # Time is counted in round trips, from the start of the current stretch.
    longest, time, ready_at = 0, 0, [0] * _SCOREBOARDS
    for index, bits in enumerate(machine_code[:end]):
        operation, raised, awaited_mask = bits & _OPERATION_MASK, bits >> 110 & 7, bits >> 116 & 63
        if operation in _FENCES or index in targets:
            time, ready_at = 0, [0] * _SCOREBOARDS
        time = max([time, *(ready_at[board] for board in range(_SCOREBOARDS) if awaited_mask >> board & 1)])
        if operation == _GLOBAL_LOAD:
            longest = max(longest, time + 1)
            if raised < _SCOREBOARDS:
                ready_at[raised] = time + 1
    return longest
