"""What a function's bytecode tells before it runs: its pending operands, loops and live variables."""

import inspect
from types import CodeType
from typing import Any, NamedTuple

from .bytecode import Instruction, translate

# How a value on the stack was made, as (instruction kind, its argument, *operands). None: unknown.
# Python offers no way to read a frame's stack, but these can be evaluated again.
Expression = tuple[Any, ...] | None

_LOADS = ("local", "cell", "builtin_or_global", "constant")
_OPERAND_COUNTS = {"attribute": 1, "item": 2, "add": 2, "compare": 2}
_READS_ANY_VARIABLE = frozenset({"locals", "vars", "eval", "exec", "f_locals", "breakpoint", "set_trace"})
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Site(NamedTuple):
    """A call that a frame is waiting on."""

    callee: Expression
    below: tuple[Expression, ...]  # the known top of the stack under the call
    resume: int


class Loop(NamedTuple):
    iterable: Expression
    variables: tuple[str, ...]


class Program:
    """One function. `sites` is empty if its variables cannot be followed."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.instructions, calls, self._handlers = translate(code)
        self.loops: dict[int, Loop] = {}
        self.sites: dict[int, Site] = {}
        self._live: dict[tuple[str, int], bool] = {}
        is_function = code.co_flags & inspect.CO_OPTIMIZED and not code.co_flags & _SUSPENDS
        if is_function and _READS_ANY_VARIABLE.isdisjoint(code.co_names):
            sites = self._scan()
            self.sites = {offset: sites[index] for offset, index in calls.items()}

    def _scan(self) -> dict[int, Site]:
        """Follow the top of the stack through straight code, forgetting it at anything else."""
        sites = {}
        stack: list[Expression] = []
        joins = {instruction.target for instruction in self.instructions}.union(self._handlers)

        def take(count: int) -> list[Expression]:
            return [stack.pop() if stack else None for _ in range(count)][::-1]

        for index, (kind, argument, *_) in enumerate(self.instructions):
            if index in joins:
                stack.clear()
            if kind in _LOADS:
                stack.append((kind, argument))
            elif kind in _OPERAND_COUNTS:
                stack.append((kind, argument, *take(_OPERAND_COUNTS[kind])))
            elif kind == "combine":
                take(argument)
                stack.append(None)
            elif kind == "call":
                callee, *arguments = take(argument[0] + 1)
                sites[index] = Site(callee, tuple(stack), index + 1)
                stack.append((kind, argument[1], callee, *arguments))
            else:
                if kind == "iterate":
                    self._note_loop(index + 1, *take(1))
                stack.clear()
        return sites

    def _note_loop(self, head: int, iterable: Expression) -> None:
        """Record a loop whose position can be told from its variables: its body assigns none of them."""
        kind, _, end, _ = self.instructions[head]
        if kind != "next" or iterable is None:
            return
        body = self.instructions[head + 1 : end]
        count = body.pop(0).argument if body[0].kind == "unpack" else 1
        variables = tuple(argument for kind, argument, *_ in body[:count] if kind == "store")
        assigned = {argument for kind, argument, *_ in body[count:] if kind in ("store", "touch")}
        if len(variables) == count and _is_steady(iterable, assigned.union(variables)):  # noqa: SIM102
            if assigned.isdisjoint(variables):
                self.loops[head] = Loop(iterable, variables)

    def is_live(self, variable: str, start: int) -> bool:
        """Whether any path from instruction `start` may read `variable` before assigning it."""
        live = self._live.get((variable, start))
        if live is None:
            live = self._live[variable, start] = _may_read(self.instructions, self._handlers, variable, start)
        return live

    def is_live_on_error(self, variable: str) -> bool:
        return any(self.is_live(variable, handler) for handler in self._handlers)


def _is_steady(expression: Expression, assigned: set[str]) -> bool:
    if expression is None or (expression[0] == "local" and expression[1] in assigned):
        return False
    return all(_is_steady(operand, assigned) for operand in expression[2:])


def _may_read(instructions: list[Instruction], handlers: list[int], variable: str, start: int) -> bool:
    pending, seen = [start], set()
    while pending:
        index = pending.pop()
        if index in seen or index == len(instructions):
            continue
        seen.add(index)
        kind, argument, target, _ = instructions[index]
        if kind in ("local", "touch", "store") and argument == variable:
            if kind == "store":
                continue
            return True
        pending += handlers
        if target is not None:
            pending.append(target)
        if kind not in ("jump", "leave", "end"):
            pending.append(index + 1)
    return False


# By identity, since hashing a code object reads all of it. Each entry keeps its code alive.
_programs: dict[int, Program] = {}
_MAX_PROGRAMS = 1024


def program_of(code: CodeType) -> Program:
    program = _programs.get(id(code))
    if program is None:
        if len(_programs) >= _MAX_PROGRAMS:
            _programs.clear()
        program = _programs[id(code)] = Program(code)
    return program
