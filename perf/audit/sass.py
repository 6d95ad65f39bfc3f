"""Turns cubins into lists of instructions."""

import itertools
import re
import struct
import subprocess
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

import triton

LOAD, STORE = "load", "store"

_INSTRUCTION_BYTES = 16
_LINE = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(@!?U?P\w+\s+)?([A-Z0-9_.]+)([^;]*);")
_ACCESSES = {"LDG": LOAD, "LDGSTS": LOAD, "STG": STORE}
_WIDTHS = {"128": 16, "64": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}
_SECTION_HEADER = struct.Struct("<IIQQQQ")  # name, type, flags, address, offset, size
_EXECUTABLE = 4  # an ELF section flag


class Instruction(NamedTuple):
    opcode: str
    access: str | None  # LOAD or STORE, of global memory
    width: int
    jump: int | None  # the index of a branch's target
    falls_through: bool


Code = list[Instruction]


def _text(cubin: bytes) -> bytes:
    """Return the code of a cubin that holds one kernel."""
    (table,), (entry_bytes, count) = (
        struct.unpack_from("<Q", cubin, 0x28),
        struct.unpack_from("<HH", cubin, 0x3A),
    )
    headers = (_SECTION_HEADER.unpack_from(cubin, table + index * entry_bytes) for index in range(count))
    (text,) = (
        cubin[offset : offset + size] for _, _, flags, _, offset, size in headers if flags & _EXECUTABLE
    )
    return text


def disassemble(cubins: Sequence[bytes]) -> list[Code]:
    """Takes them all at once, because starting the disassembler costs as much as compiling a kernel."""
    texts = [_text(cubin) for cubin in cubins]
    with tempfile.NamedTemporaryFile() as file:
        file.write(b"".join(texts))
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "--binary", "SM90a", "--no-dataflow", file.name]
        lines = _LINE.findall(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    bounds = [0, *itertools.accumulate(len(text) // _INSTRUCTION_BYTES for text in texts)]
    if len(lines) != bounds[-1]:
        raise RuntimeError(f"nvdisasm listed {len(lines)} of {bounds[-1]} instructions")
    return [_reachable(_decode(lines[start:stop], start)) for start, stop in itertools.pairwise(bounds)]


def parse(listing: str) -> Code:
    """Parse the listing of one kernel that starts at address 0."""
    return _reachable(_decode(_LINE.findall(listing), 0))


def _decode(lines: Sequence[tuple[str, str, str]], first: int) -> Code:
    code = []
    for index, (predicate, opcode, operands) in enumerate(lines):
        name, *modifiers = opcode.split(".")
        # A long loop is left by a conditional call that never returns. BRA.DIV leads to a slow path.
        leaves_loop = name == "CALL" and predicate and lines[index + 1][:2] == ("", "BRA")
        jump = None
        if leaves_loop or (name == "BRA" and "DIV" not in modifiers):
            jump = int(operands.split()[-1], 16) // _INSTRUCTION_BYTES - first
        ends = name in ("BRA", "EXIT", "RET") and not predicate and "," not in operands
        width = next((_WIDTHS[each] for each in modifiers if each in _WIDTHS), 4)
        code.append(Instruction(opcode, _ACCESSES.get(name), width, jump, not ends))
    return code


def _reachable(code: Code) -> Code:
    """Drop padding, and the subroutines that handle rare cases."""
    seen, pending = set(), [0]
    while pending:
        index = pending.pop()
        if index not in seen and index < len(code):
            seen.add(index)
            if code[index].opcode.startswith("BRX"):
                raise RuntimeError("the audit cannot follow the indirect branch in a kernel")
            pending += [index + 1] if code[index].falls_through else []
            pending += [jump] if (jump := code[index].jump) is not None else []
    moved = {old: new for new, old in enumerate(sorted(seen))}
    return [
        each._replace(jump=None if each.jump is None else moved[each.jump])
        for each in map(code.__getitem__, moved)
    ]
