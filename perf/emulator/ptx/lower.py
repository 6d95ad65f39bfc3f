"""Turns a parsed module into one flat list of micro-ops, with branches resolved and calls inlined."""

import functools

from . import arithmetic, transfers
from .builder import Builder, LoweredKernel
from .errors import Unsupported
from .native import Kind, MicroOp
from .opcodes import Opcode, bits_of
from .parse import Function, Instruction, Module, items, parse

_END = Instruction("exit", (), None, False, "")
_RETURN = "return"  # the label after a function's last instruction

# PTX passes a call's arguments and results through `.param` variables. Here each 8 bytes of such a variable
# are a register. When a function is inlined, its aliases map each of its own parameter names to the caller's
# scope and the caller's name for that variable.
_Aliases = dict[str, tuple[str, str]]


@functools.lru_cache(maxsize=256)
def load(ptx: str) -> LoweredKernel:
    """Return the kernel in this PTX as micro-ops."""
    module = parse(ptx)
    builder = Builder(module.entry.name, module.entry.parameters, module.shared)
    for name, text in module.strings.items():
        builder.add_string(name, text)
    _function(builder, module, module.entry, {})
    builder.begin(_END)
    builder.emit(None, [], [], kind=Kind.EXIT)
    return builder.kernel


def _function(builder: Builder, module: Module, function: Function, aliases: _Aliases) -> None:
    """Append the micro-ops of a function's body. A return is a branch to the end of the body."""
    caller, builder.scope = builder.scope, function.name
    labels: dict[str, int] = {}
    branches: list[tuple[MicroOp, str]] = []
    for statement in (*function.body, _RETURN):
        if isinstance(statement, str):
            if statement in labels:
                raise Unsupported(f"a second label {statement}")
            labels[statement] = len(builder.kernel.ops)
            continue
        builder.begin(statement)
        opcode, operands = Opcode(statement.opcode), statement.operands
        try:
            if opcode.name in ("bra", "ret"):
                branches.append(
                    (builder.emit(None, [], [], kind=Kind.BRANCH), operands[0] if operands else _RETURN)
                )
            elif opcode.name == "exit":
                builder.emit(None, [], [], kind=Kind.EXIT)
            elif opcode.name == "trap":
                builder.emit("trap", [], [])
            elif opcode.name == "call":
                _call(builder, module, statement)
            elif _is_call_parameter(builder, opcode, operands):
                _call_parameter(builder, opcode, operands, aliases)
            else:
                transfers.RULES.get(opcode.name, arithmetic.translate)(builder, opcode, *operands)
            opcode.take("uni")
            opcode.finish()
        except (Unsupported, KeyError, TypeError, ValueError) as error:
            raise Unsupported(f"{function.name}: `{statement}`: {error}") from error
    for branch, label in branches:
        branch.offset = labels[label]
    builder.scope = caller


def _call(builder: Builder, module: Module, call: Instruction) -> None:
    if call.guard:
        raise Unsupported("a predicated call")
    (name,) = (operand for operand in call.operands if not operand.startswith("("))
    actual = [item for operand in call.operands if operand.startswith("(") for item in items(operand)]
    if name == "__assertfail":  # CUDA's own function. Its first argument is the message.
        builder.emit("fail_assertion", [], [builder.register(f"{actual[0]}[0]")])
        return
    callee = module.functions[name]
    formal = [variable.name for variable in callee.results + callee.parameters]
    builder.assign("_", builder.constant(0))  # a micro-op with no effect, so that the call is counted
    aliases = {own: (builder.scope, given) for own, given in zip(formal, actual, strict=True)}
    _function(builder, module, callee, aliases)


def _is_call_parameter(builder: Builder, opcode: Opcode, operands: tuple[str, ...]) -> bool:
    """Return whether this accesses a `.param` variable of a call, and not a parameter of the kernel."""
    if opcode.name not in ("ld", "st") or "param" not in opcode.modifiers:
        return False
    base, _ = transfers.split_address(operands[opcode.name == "ld"])
    return not base.startswith("%") and base not in builder.symbols


def _call_parameter(builder: Builder, opcode: Opcode, operands: tuple[str, ...], aliases: _Aliases) -> None:
    """Load or store a call's `.param` variable, by extracting or inserting bits of its registers."""
    address, values = operands[::-1] if opcode.name == "ld" else operands
    base, offset = transfers.split_address(address)
    scope, name = aliases.get(base, (builder.scope, base))
    bits = bits_of(opcode.type)
    opcode.drop("param", "v2", "v4")
    for index, value in enumerate(items(values)):
        word, bit = divmod(8 * offset + index * bits, 64)
        slot = builder.register(f"{name}[{word}]", scope)
        field = builder.constant(bit), builder.constant(bits)  # its position and its length
        if opcode.name == "ld":
            builder.assign(
                value, builder.compute("bfe.s64" if opcode.type[0] == "s" else "bfe.u64", slot, *field)
            )
        else:
            builder.emit("bfi", [slot], [builder.operand(value, opcode.type), slot, *field])
