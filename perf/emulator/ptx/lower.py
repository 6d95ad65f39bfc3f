"""Turns a module into a program: resolves branches, and inlines calls."""

import functools

from . import arithmetic, transfers
from .builder import Builder, Program
from .errors import Unsupported
from .native import Kind, Op
from .opcodes import Opcode, bits_of
from .parse import Function, Instruction, Module, items, parse

_END = Instruction("exit", (), None, False, "")
_RETURN = "return"  # the label after a function's last instruction

# The arguments and results of calls live in registers of 8 bytes. A function's formal names map to the scope
# and the name that its caller used.
_Aliases = dict[str, tuple[str, str]]


@functools.lru_cache(maxsize=256)
def load(ptx: str) -> Program:
    module = parse(ptx)
    builder = Builder(module.entry.name, module.entry.parameters, module.shared)
    _function(builder, module, module.entry, {})
    builder.begin(_END)
    builder.emit(None, [], [], kind=Kind.EXIT)
    return builder.program


def _function(b: Builder, module: Module, function: Function, aliases: _Aliases) -> None:
    caller, b.scope = b.scope, function.name
    labels: dict[str, int] = {}
    branches: list[tuple[Op, str]] = []
    for statement in (*function.body, _RETURN):
        if isinstance(statement, str):
            if statement in labels:
                raise Unsupported(f"a second label {statement}")
            labels[statement] = len(b.program.ops)
            continue
        b.begin(statement)
        op, operands = Opcode(statement.opcode), statement.operands
        try:
            if op.name in ("bra", "ret"):
                branches.append(
                    (b.emit(None, [], [], kind=Kind.BRANCH), operands[0] if operands else _RETURN)
                )
            elif op.name == "exit":
                b.emit(None, [], [], kind=Kind.EXIT)
            elif op.name == "call":
                _call(b, module, statement)
            elif _is_call_parameter(b, op, operands):
                _call_parameter(b, op, operands, aliases)
            else:
                transfers.RULES.get(op.name, arithmetic.translate)(b, op, *operands)
            op.take("uni")
            op.finish()
        except (Unsupported, KeyError, TypeError, ValueError) as error:
            raise Unsupported(f"{function.name}: `{statement}`: {error}") from error
    for branch, label in branches:
        branch.offset = labels[label]
    b.scope = caller


def _call(b: Builder, module: Module, call: Instruction) -> None:
    if call.guard:
        raise Unsupported("a predicated call")
    (name,) = (operand for operand in call.operands if not operand.startswith("("))
    callee = module.functions[name]
    actual = [item for operand in call.operands if operand.startswith("(") for item in items(operand)]
    formal = [variable.name for variable in callee.results + callee.parameters]
    b.assign("_", b.constant(0))  # an op that counts the call
    _function(b, module, callee, {f: (b.scope, a) for f, a in zip(formal, actual, strict=True)})


def _is_call_parameter(b: Builder, op: Opcode, operands: tuple[str, ...]) -> bool:
    if op.name not in ("ld", "st") or "param" not in op.modifiers:
        return False
    base, _ = transfers.split_address(operands[op.name == "ld"])
    return not base.startswith("%") and base not in b.symbols


def _call_parameter(b: Builder, op: Opcode, operands: tuple[str, ...], aliases: _Aliases) -> None:
    address, values = operands[::-1] if op.name == "ld" else operands
    base, offset = transfers.split_address(address)
    scope, name = aliases.get(base, (b.scope, base))
    bits = bits_of(op.type)
    op.drop("param", "v2", "v4")
    for index, value in enumerate(items(values)):
        word, bit = divmod(8 * offset + index * bits, 64)
        slot, field = b.register(f"{name}[{word}]", scope), (b.constant(bit), b.constant(bits))
        if op.name == "ld":
            b.assign(value, b.compute("bfe.s64" if op.type[0] == "s" else "bfe.u64", slot, *field))
        else:
            b.emit("bfi", [slot], [b.operand(value, op.type), slot, *field])
