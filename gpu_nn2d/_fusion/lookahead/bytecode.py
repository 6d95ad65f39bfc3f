"""Translates CPython's bytecode into a small instruction set that is the same for every version.

This is the only file that knows real opcodes. Their details are evened out: a callable takes one stack slot
here, where CPython may use two, and a loop's iterator takes none.
"""

import dis
import enum
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

# A new version may change the meaning of an old opcode, so it is allowed only once it has been tested.
IS_SUPPORTED = sys.implementation.name == "cpython" and sys.version_info < (3, 15)


class Op(enum.IntEnum):
    """The comments say what `Instruction.argument` holds."""

    LOAD_LOCAL = enum.auto()  # the variable's name
    LOAD_CELL = enum.auto()  # the name of a variable that closures share
    LOAD_GLOBAL = enum.auto()  # the name of a global or a built-in
    LOAD_CONSTANT = enum.auto()  # its value
    STORE = enum.auto()  # the local variable's name
    TOUCH_LOCAL = enum.auto()  # the name of a local that is used in any other way, as by `del`
    ATTRIBUTE = enum.auto()  # its name
    ITEM = enum.auto()
    COMPARE = enum.auto()  # the operator, such as "<" or "is not"
    ADD = enum.auto()  # whether it is `+=`
    COMBINE = enum.auto()  # how many values it turns into one, as any other operator or a tuple display does
    CALL = enum.auto()  # `CallArguments`
    POP = enum.auto()
    UNPACK = enum.auto()  # the number of values
    GET_ITER = enum.auto()
    FOR_ITER = enum.auto()  # It pushes the next item, or jumps to `target` at the end.
    JUMP = enum.auto()
    BRANCH = enum.auto()  # when it jumps: if the popped value is "TRUE", "FALSE", "NONE" or "NOT_NONE"
    RETURN = enum.auto()  # It returns the top of the stack.
    EXIT = enum.auto()  # It raises, or returns a constant.
    OTHER = enum.auto()  # any opcode that is not listed here


LOADS = frozenset({Op.LOAD_LOCAL, Op.LOAD_CELL, Op.LOAD_GLOBAL, Op.LOAD_CONSTANT})


class CallArguments(NamedTuple):
    total: int
    keywords: tuple[str, ...]  # the names of the last arguments


class Instruction(NamedTuple):
    op: Op
    argument: Any = None
    target: int | None = None  # the index of the instruction that it may jump to
    # It is equal for instructions in the same `try` or `with` block. Under Python 3.10 it is always None, but
    # there such a block starts and ends with opcodes of its own, which become `Op.OTHER`.
    handler: int | None = None


class Bytecode(NamedTuple):
    instructions: list[Instruction]
    calls: dict[int, int]  # from the `f_lasti` of a frame that waits on a call, to that call's index
    handlers: list[int]  # the indices at which exceptions may land


_OPNAMES = {
    Op.LOAD_LOCAL: "LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_BORROW",
    Op.LOAD_CELL: "LOAD_DEREF",
    Op.LOAD_GLOBAL: "LOAD_GLOBAL",
    Op.LOAD_CONSTANT: "LOAD_CONST LOAD_SMALL_INT",
    Op.STORE: "STORE_FAST",
    Op.ATTRIBUTE: "LOAD_ATTR LOAD_METHOD",
    Op.ITEM: "BINARY_SUBSCR",
    Op.COMPARE: "COMPARE_OP",
    Op.POP: "POP_TOP",
    Op.UNPACK: "UNPACK_SEQUENCE",
    Op.GET_ITER: "GET_ITER",
    Op.FOR_ITER: "FOR_ITER",
    Op.JUMP: "JUMP_FORWARD JUMP_BACKWARD JUMP_ABSOLUTE",
    Op.RETURN: "RETURN_VALUE",
    Op.EXIT: "RETURN_CONST RAISE_VARARGS RERAISE",
}
_ONE_TO_ONE = {opname: op for op, opnames in _OPNAMES.items() for opname in opnames.split()}
# These do nothing that the look-ahead models.
_SKIPPED = "NOP RESUME EXTENDED_ARG PUSH_NULL PRECALL TO_BOOL END_FOR POP_ITER NOT_TAKEN KW_NAMES".split()  # noqa: SIM905
# A call with `*args` or `**kwargs` has another opcode, and is not followed.
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_METHOD")
# From Python 3.13, one opcode may do the work of two.
_PAIRS = {
    "LOAD_FAST_LOAD_FAST": (Op.LOAD_LOCAL, Op.LOAD_LOCAL),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": (Op.LOAD_LOCAL, Op.LOAD_LOCAL),
    "STORE_FAST_LOAD_FAST": (Op.STORE, Op.LOAD_LOCAL),
    "STORE_FAST_STORE_FAST": (Op.STORE, Op.STORE),
}
_OPERATORS = {"+": (Op.ADD, False), "+=": (Op.ADD, True), "[]": (Op.ITEM, None)}
_PYTHON_310_OPERATORS = {"BINARY_ADD": "+", "INPLACE_ADD": "+="}
_BUILDERS = ("BUILD_TUPLE", "BUILD_LIST", "BUILD_SLICE")


def translate(code: CodeType) -> Bytecode:
    """CPython counts positions in bytes, called offsets here. The result counts them in instructions."""
    listing = dis.Bytecode(code)
    originals = list(listing)
    end_offsets = [original.offset for original in originals[1:]] + [len(code.co_code)]
    try_blocks = getattr(listing, "exception_entries", ())
    handler_offsets = [block.target for block in try_blocks]
    handler_at = {offset: block.target for block in try_blocks for offset in range(block.start, block.end, 2)}

    instructions: list[Instruction] = []
    index_at, calls = {}, {}
    keywords: tuple[str, ...] = ()
    for original, end_offset in zip(originals, end_offsets, strict=True):
        index_at[original.offset] = len(instructions)
        target = original.argval if original.opcode in dis.hasjrel + dis.hasjabs else None
        handler = handler_at.get(original.offset)
        if original.opname.startswith("SETUP_") and target is not None:  # Python 3.10's `try` and `with`
            handler_offsets.append(target)

        # A call's keywords come just before it: in an opcode of their own, or as a constant on the stack.
        if original.opname == "KW_NAMES":
            keywords = code.co_consts[original.arg or 0]
        elif original.opname in ("CALL_KW", "CALL_FUNCTION_KW"):
            keywords = instructions.pop().argument
            index_at[original.offset] = len(instructions)

        if original.opname in _CALLS:
            # `f_lasti` may point into the inline cache that follows the opcode.
            calls.update(dict.fromkeys(range(original.offset, end_offset), len(instructions)))
            arguments = CallArguments(total=original.arg or 0, keywords=keywords)
            instructions.append(Instruction(Op.CALL, arguments, handler=handler))
            keywords = ()
        else:
            for op, argument in _translate_one(original):
                instructions.append(Instruction(op, argument, target, handler))

    resolved = [
        instruction
        if instruction.target is None
        else instruction._replace(target=index_at[instruction.target])
        for instruction in instructions
    ]
    return Bytecode(resolved, calls, handlers=[index_at[offset] for offset in handler_offsets])


def _translate_one(original: dis.Instruction) -> Iterator[tuple[Op, Any]]:
    """Yield the op and argument of each instruction that an opcode becomes: none, one or two."""
    name, argument = original.opname, original.argval
    if name in _SKIPPED:
        return
    if name in _ONE_TO_ONE:
        yield _ONE_TO_ONE[name], argument
    elif name in _PAIRS:
        yield from zip(_PAIRS[name], argument, strict=True)
    elif name == "BINARY_OP" or name in _PYTHON_310_OPERATORS:
        yield _OPERATORS.get(_PYTHON_310_OPERATORS.get(name, original.argrepr), (Op.COMBINE, 2))
    elif name.startswith(("BINARY_", "INPLACE_")) and name != "BINARY_SLICE":
        yield Op.COMBINE, 2
    elif name in _BUILDERS:
        yield Op.COMBINE, argument
    elif name == "IS_OP":
        yield Op.COMPARE, "is not" if argument else "is"
    elif name == "CONTAINS_OP":
        yield Op.COMPARE, "not in" if argument else "in"
    elif name.startswith("POP_JUMP_"):
        yield Op.BRANCH, name.partition("_IF_")[2]
    elif original.opcode in dis.haslocal:
        for variable in argument if isinstance(argument, tuple) else (argument,):
            yield Op.TOUCH_LOCAL, variable
    else:
        yield Op.OTHER, None
