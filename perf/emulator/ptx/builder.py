"""A kernel as micro-ops, and the builder that gives out its registers."""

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
from .parse import Instruction, Variable

_NUMBER = re.compile(r"[-+]?\d")
# By the start of an opcode. The first match counts, and all other instructions compute.
_ROLES = {
    "mov": native.Role.MOVES,
    "ld.": native.Role.LOADS,
    "st.": native.Role.STORES,
    "atom": native.Role.STORES,
    "cp.async.wait": native.Role.AWAITS_COPIES,
    "cp.async": native.Role.COPIES,
}


@dataclass
class Program:
    name: str
    parameters: list[Variable]
    parameter_offsets: list[int]
    static_shared_bytes: int
    ops: list[native.Op] = field(default_factory=list)
    origins: list[Instruction] = field(default_factory=list)  # of each op
    starts: list[int] = field(default_factory=list)  # the first op of each instruction
    constants: dict[int, int] = field(default_factory=dict)  # value: register
    registers: int = len(native.SPECIAL_REGISTERS)
    _rows: dict[tuple[str, ...], NDArray[np.intp]] = field(default_factory=dict)

    @functools.cached_property
    def code(self) -> ctypes.Array[native.Op]:
        """The finished ops, as the core takes them."""
        return (native.Op * len(self.ops))(*self.ops)

    def rows(self, *prefixes: str) -> NDArray[np.intp]:
        """Return the first op of each instruction whose opcode starts with one of these."""
        if prefixes not in self._rows:
            found = [start for start in self.starts if self.origins[start].opcode.startswith(prefixes)]
            self._rows[prefixes] = np.array(found, np.intp)
        return self._rows[prefixes]


def lay_out(variables: Sequence[Variable]) -> tuple[list[int], int]:
    """Return each variable's offset, and the end of the last."""
    offsets, end = [], 0
    for variable in variables:
        offsets.append(-(-end // variable.alignment) * variable.alignment)
        end = offsets[-1] + variable.size
    return offsets, end


class Builder:
    """Appends the micro-ops of one instruction after another. Operands are register numbers."""

    def __init__(self, entry: str, parameters: list[Variable], shared: list[Variable]) -> None:
        offsets, _ = lay_out(parameters)
        shared = sorted(shared, key=lambda variable: not variable.size)
        shared_offsets, shared_bytes = lay_out(shared)
        self.program = Program(entry, parameters, offsets, shared_bytes)
        self.symbols = {
            v.name: at for v, at in zip(parameters + shared, offsets + shared_offsets, strict=True)
        }
        self.scope = ""  # Each function has registers of its own.
        self._registers: dict[tuple[str, str], int] = {}
        self._temporaries = 0
        self._guard = -1

    def begin(self, instruction: Instruction) -> None:
        self._instruction, self._temporaries = instruction, 0
        self._guard = self.operand(instruction.guard) if instruction.guard else -1
        roles = (role for start, role in _ROLES.items() if instruction.opcode.startswith(start))
        self._role = next(roles, native.Role.COMPUTES)
        self.program.starts.append(len(self.program.ops))

    def register(self, name: str, scope: str | None = None) -> int:
        key = self.scope if scope is None else scope, name
        if key not in self._registers:
            self._registers[key] = self._new_register()
        return self._registers[key]

    def constant(self, value: int) -> int:
        value &= 2**64 - 1
        if value not in self.program.constants:
            self.program.constants[value] = self._new_register()
        return self.program.constants[value]

    def temporary(self) -> int:
        """Return a register that lasts until the next instruction."""
        self._temporaries += 1
        return self.register(str(self._temporaries), "temporary")

    def operand(self, text: str, type: str = "") -> int:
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
    ) -> native.Op:
        op = native.Op(role=self._role, guard=self._guard, negated=self._instruction.negated, **fields)
        op.handler = native.handler(name) if name else None
        op.outputs[: len(outputs)], op.inputs[: len(inputs)] = outputs, inputs
        self.program.ops.append(op)
        self.program.origins.append(self._instruction)
        return op

    def compute(self, name: str, *inputs: int, rounding: int = 0) -> int:
        """Emit an op whose result is a temporary."""
        result = self.temporary()
        self.emit(name, [result], inputs, rounding=rounding)
        return result

    def assign(self, destination: str, value: int) -> None:
        """Put `value` in a named register: at no cost, if it is the temporary that was just computed."""
        ops = self.program.ops
        is_latest = value == self._registers.get(("temporary", str(self._temporaries)))
        if is_latest and ops[-1].outputs[0] == value:
            ops[-1].outputs[0] = self.register(destination)
        else:
            self.emit("mov.u64", [self.register(destination)], [value])

    def _new_register(self) -> int:
        self.program.registers += 1
        return self.program.registers - 1


def _bits(text: str, type: str) -> int:
    prefix = text[:2].lower()
    if prefix in ("0f", "0d"):
        if type in ("f32", "f64") and (prefix == "0f") != (type == "f32"):
            raise Unsupported(f"the literal {text} as {type}")
        return int(text[2:], 16)
    if type in ("f32", "f64"):
        return int.from_bytes(struct.pack("<f" if type == "f32" else "<d", float(text)), "little")
    return int(text.rstrip("U"), 0)
