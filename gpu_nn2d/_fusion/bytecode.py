"""Translates CPython's bytecode into a few instructions that are the same in every version.

A callable takes one stack slot here, and a loop's iterator none. Any opcode that is not listed becomes
"other", which ends a look-ahead.
"""

import dis
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

# A new version may change the meaning of an old opcode, so it joins only once it has been tested.
IS_SUPPORTED = sys.implementation.name == "cpython" and sys.version_info < (3, 15)


class Instruction(NamedTuple):
    kind: str
    argument: Any = None
    target: int | None = None  # the index that it may jump to
    handler: int | None = None  # tells `try` blocks apart. Python 3.10 has opcodes for their edges instead


class Bytecode(NamedTuple):
    instructions: list[Instruction]
    calls: dict[int, int]  # from a waiting frame's `f_lasti` to the index of its call
    handlers: list[int]  # where exceptions may land


def _table(**groups: str) -> dict[str, str]:
    return {opname: kind for kind, opnames in groups.items() for opname in opnames.split()}


# "local", "store" and "touch" name a fast local. "cell" reads a variable that closures share.
_KINDS = _table(
    skip="NOP RESUME EXTENDED_ARG PUSH_NULL PRECALL TO_BOOL END_FOR POP_ITER NOT_TAKEN KW_NAMES",
    local="LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_BORROW",
    cell="LOAD_DEREF",
    store="STORE_FAST",
    builtin_or_global="LOAD_GLOBAL",
    constant="LOAD_CONST LOAD_SMALL_INT",
    attribute="LOAD_ATTR LOAD_METHOD",
    item="BINARY_SUBSCR",
    compare="COMPARE_OP",
    pop="POP_TOP",
    unpack="UNPACK_SEQUENCE",
    iterate="GET_ITER",
    next="FOR_ITER",
    jump="JUMP_FORWARD JUMP_BACKWARD JUMP_ABSOLUTE",
    leave="RETURN_VALUE",
    end="RETURN_CONST RAISE_VARARGS RERAISE",
)
_PAIRS = {
    "LOAD_FAST_LOAD_FAST": ("local", "local"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("local", "local"),
    "STORE_FAST_LOAD_FAST": ("store", "local"),
    "STORE_FAST_STORE_FAST": ("store", "store"),
}
_OPERATORS = {
    "+": ("add", False),  # whether in place
    "+=": ("add", True),
    "[]": ("item", None),
}
_OLD_OPERATORS = {"BINARY_ADD": "+", "INPLACE_ADD": "+="}
_BUILDERS = ("BUILD_TUPLE", "BUILD_LIST", "BUILD_SLICE")


def translate(code: CodeType) -> Bytecode:
    listing = dis.Bytecode(code)
    originals = list(listing)
    ends = [original.offset for original in originals[1:]] + [len(code.co_code)]
    blocks = getattr(listing, "exception_entries", ())
    handlers = [block.target for block in blocks]
    handler_of = {offset: block.target for block in blocks for offset in range(block.start, block.end, 2)}

    instructions: list[Instruction] = []
    index_of, calls = {}, {}
    keywords: tuple[str, ...] = ()
    for original, end in zip(originals, ends, strict=True):
        index_of[original.offset] = len(instructions)
        target = original.argval if original.opcode in dis.hasjrel + dis.hasjabs else None
        handler = handler_of.get(original.offset)
        if original.opname.startswith("SETUP_") and target is not None:
            handlers.append(target)
        if original.opname == "KW_NAMES":
            keywords = code.co_consts[original.arg or 0]
        elif original.opname in ("CALL_KW", "CALL_FUNCTION_KW"):
            keywords = instructions.pop().argument  # the constant just before
            index_of[original.offset] = len(instructions)

        if original.opname in ("CALL", "CALL_KW", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_METHOD"):
            # `f_lasti` may point into the cache entries that follow the opcode.
            calls.update(dict.fromkeys(range(original.offset, end), len(instructions)))
            instructions.append(Instruction("call", (original.arg, keywords), None, handler))
            keywords = ()
        else:
            instructions.extend(Instruction(*parts, target, handler) for parts in _translate_one(original))

    resolved = [i if i.target is None else i._replace(target=index_of[i.target]) for i in instructions]
    return Bytecode(resolved, calls, [index_of[offset] for offset in handlers])


def _translate_one(original: dis.Instruction) -> Iterator[tuple[str, Any]]:
    name, argument = original.opname, original.argval
    if name in _KINDS:
        if _KINDS[name] != "skip":
            yield _KINDS[name], argument
    elif name in _PAIRS:
        yield from zip(_PAIRS[name], argument, strict=True)
    elif name == "BINARY_OP" or name in _OLD_OPERATORS:
        yield _OPERATORS.get(_OLD_OPERATORS.get(name, original.argrepr), ("combine", 2))
    elif name.startswith(("BINARY_", "INPLACE_")) and name != "BINARY_SLICE":
        yield "combine", 2  # takes that many values and leaves one
    elif name in _BUILDERS:
        yield "combine", argument
    elif name == "IS_OP":
        yield "compare", "is not" if argument else "is"
    elif name == "CONTAINS_OP":
        yield "compare", "not in" if argument else "in"
    elif name.startswith("POP_JUMP_"):
        yield "branch", name.partition("_IF_")[2]  # TRUE, FALSE, NONE or NOT_NONE
    elif original.opcode in dis.haslocal:
        for variable in argument if isinstance(argument, tuple) else (argument,):
            yield "touch", variable
    else:
        yield "other", None
