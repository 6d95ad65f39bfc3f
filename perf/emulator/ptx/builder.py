"""A kernel as micro-ops, and the builder that appends them and hands out their registers.

Every operand of a micro-op is the number of a register. That holds for constants and for special registers
such as %tid.x too, so the core has only one kind of operand.
"""

import ctypes
import functools
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from . import native
from .errors import Unsupported
from .parse import Declaration, Instruction

_NUMBER = re.compile(r"[-+]?\d")
# An instruction's role in the count of round trips (core/trips.h), by the start of its opcode. The first
# match counts, and every other instruction has the role COMPUTES.
_ROLES = {
    "mov": native.Role.MOVES,
    "ld.": native.Role.LOADS,
    "st.": native.Role.STORES,
    "atom": native.Role.STORES,
    "cp.async.wait": native.Role.AWAITS_COPIES,
    "cp.async": native.Role.COPIES,
}


@dataclass
class LoweredKernel:
    """A kernel in the form that the core executes."""

    name: str
    parameters: list[Declaration]
    parameter_offsets: list[int]
    static_shared_bytes: int
    ops: list[native.MicroOp] = field(default_factory=list)
    origins: list[Instruction] = field(default_factory=list)  # the instruction of each micro-op
    starts: list[int] = field(default_factory=list)  # the first micro-op of each instruction
    constants: dict[int, int] = field(default_factory=dict)  # the register of each value
    registers: int = len(native.SPECIAL_REGISTERS)  # how many there are
    strings: list[ctypes.Array[ctypes.c_char]] = field(default_factory=list)  # The core has their addresses.
    _rows: dict[tuple[str, ...], NDArray[np.intp]] = field(default_factory=dict)

    @functools.cached_property
    def code(self) -> ctypes.Array[native.MicroOp]:
        """The finished micro-ops, as an array for the core."""
        return (native.MicroOp * len(self.ops))(*self.ops)

    def rows(self, *prefixes: str) -> NDArray[np.intp]:
        """Return the first micro-op of each instruction whose opcode starts with one of these prefixes."""
        if prefixes not in self._rows:
            found = [start for start in self.starts if self.origins[start].opcode.startswith(prefixes)]
            self._rows[prefixes] = np.array(found, np.intp)
        return self._rows[prefixes]


def lay_out(variables: Sequence[Declaration]) -> tuple[list[int], int]:
    """Return the aligned offset of each variable, and the end of the last one."""
    offsets, end = [], 0
    for variable in variables:
        offsets.append(-(-end // variable.alignment) * variable.alignment)
        end = offsets[-1] + variable.size
    return offsets, end


class Builder:
    """Appends the micro-ops of one instruction after another."""

    def __init__(self, entry: str, parameters: list[Declaration], shared: list[Declaration]) -> None:
        offsets, _ = lay_out(parameters)
        # Dynamic shared memory, whose size is declared as 0, goes after the static arrays.
        shared = sorted(shared, key=lambda variable: not variable.size)
        shared_offsets, shared_bytes = lay_out(shared)
        self.kernel = LoweredKernel(entry, parameters, offsets, shared_bytes)
        self.symbols = {
            variable.name: offset
            for variable, offset in zip(parameters + shared, offsets + shared_offsets, strict=True)
        }
        self.scope = ""  # Each function has registers of its own.
        self._registers: dict[tuple[str, str], int] = {}
        self._temporaries = 0
        self._guard = -1

    def add_string(self, name: str, text: bytes) -> None:
        """Make `name` the address of a string. The core may print it, but a kernel may not load from it."""
        self.kernel.strings.append(ctypes.create_string_buffer(text))
        self.symbols[name] = ctypes.addressof(self.kernel.strings[-1])

    def begin(self, instruction: Instruction) -> None:
        """Start an instruction. The micro-ops that follow take its predicate and its role."""
        self._instruction, self._temporaries = instruction, 0
        self._guard = self.operand(instruction.guard) if instruction.guard else -1
        roles = (role for start, role in _ROLES.items() if instruction.opcode.startswith(start))
        self._role = next(roles, native.Role.COMPUTES)
        self.kernel.starts.append(len(self.kernel.ops))

    def register(self, name: str, scope: str | None = None) -> int:
        """Return the number of a named register, by default one of the current function."""
        key = self.scope if scope is None else scope, name
        if key not in self._registers:
            self._registers[key] = self._new_register()
        return self._registers[key]

    def constant(self, value: int) -> int:
        value &= 2**64 - 1
        if value not in self.kernel.constants:
            self.kernel.constants[value] = self._new_register()
        return self.kernel.constants[value]

    def temporary(self) -> int:
        """Return a register that lasts until the next instruction."""
        self._temporaries += 1
        return self.register(str(self._temporaries), "temporary")

    def operand(self, text: str, type: str = "") -> int:
        """Return the register for a source: a register's name, a symbol, a literal or a negated predicate."""
        if text in native.SPECIAL_REGISTERS:
            return native.SPECIAL_REGISTERS.index(text)
        if text in self.symbols:
            return self.constant(self.symbols[text])
        if _NUMBER.match(text):
            return self.constant(_bits(text, type))
        if text.startswith("!"):
            return self.compute("xor", self.operand(text[1:]), self.constant(1))
        return self.register(text)

    def emit(
        self, name: str | None, outputs: Sequence[int], inputs: Sequence[int], **fields: int
    ) -> native.MicroOp:
        """Append a micro-op. `name` is its handler's, or None for a branch, a barrier or an exit."""
        op = native.MicroOp(role=self._role, guard=self._guard, negated=self._instruction.negated, **fields)
        op.handler = native.handler(name) if name else None
        op.outputs[: len(outputs)], op.inputs[: len(inputs)] = outputs, inputs
        self.kernel.ops.append(op)
        self.kernel.origins.append(self._instruction)
        return op

    def compute(self, name: str, *inputs: int, rounding: int = 0) -> int:
        """Append a micro-op, and return the temporary register that holds its result."""
        result = self.temporary()
        self.emit(name, [result], inputs, rounding=rounding)
        return result

    def assign(self, destination: str, value: int) -> None:
        """Put `value` in a named register.

        If the last micro-op has just computed `value`, it is changed to write there, which saves a move.
        """
        ops = self.kernel.ops
        is_latest = value == self._registers.get(("temporary", str(self._temporaries)))
        if is_latest and ops[-1].outputs[0] == value:
            ops[-1].outputs[0] = self.register(destination)
        else:
            self.emit("mov.u64", [self.register(destination)], [value])

    def _new_register(self) -> int:
        self.kernel.registers += 1
        return self.kernel.registers - 1


def _bits(text: str, type: str) -> int:
    """Return the bit pattern of a literal. PTX writes exact floats in hexadecimal: 0f3F800000 is 1.0."""
    prefix = text[:2].lower()
    if prefix in ("0f", "0d"):
        if type in ("f32", "f64") and (prefix == "0f") != (type == "f32"):
            raise Unsupported(f"the literal {text} as {type}")
        return int(text[2:], 16)
    if type in ("f32", "f64"):
        return int.from_bytes(struct.pack("<f" if type == "f32" else "<d", float(text)), "little")
    return int(text.rstrip("U"), 0)
