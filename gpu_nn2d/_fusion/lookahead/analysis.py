"""What a function's bytecode tells before it runs: its call sites, its loops and its live variables.

Python shows a frame's variables, but not its stack. While `self.relu(self.bn(x))` waits for the norm,
`self.relu` is already on that stack. So this file records how each value on the stack was made, as an
`Expression` such as "attribute `relu` of the local `self`", and `Scope.evaluate` makes the value again.
"""

import inspect
from types import CodeType
from typing import Any, NamedTuple

from .bytecode import LOADS, Op, translate

_OPERAND_COUNTS = {Op.ATTRIBUTE: 1, Op.ITEM: 2, Op.ADD: 2, Op.COMPARE: 2}
# A function that uses one of these names may read any of its variables at any time.
_READS_ANY_VARIABLE = frozenset({"locals", "vars", "eval", "exec", "f_locals", "breakpoint", "set_trace"})
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Expression(NamedTuple):
    """The instruction that made a value, and the expressions of the values that it popped."""

    op: Op
    argument: Any = None
    operands: tuple["Expression", ...] = ()  # A call's first is what it called.


_UNKNOWN = Expression(Op.OTHER)


class CallSite(NamedTuple):
    callee: Expression
    stack_below: tuple[Expression, ...]  # what lies under the call on the stack, as far down as is known
    resume_at: int  # the index of the instruction after the call


class Loop(NamedTuple):
    """A `for` loop whose position can be told from its variables, since its body assigns none of them."""

    iterable: Expression
    variables: tuple[str, ...]


class FunctionAnalysis:
    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.instructions, calls, self._handlers = translate(code)
        self.loops: dict[int, Loop] = {}  # by the index of the loop's FOR_ITER
        # By the `f_lasti` of a frame that waits there. It stays empty, which keeps the look-ahead out, for a
        # generator, for the body of a module or a class, and for a function that may call `locals()`.
        self.call_sites: dict[int, CallSite] = {}
        self._liveness: dict[tuple[str, int], bool] = {}
        is_plain_function = code.co_flags & inspect.CO_OPTIMIZED and not code.co_flags & _SUSPENDS
        if is_plain_function and _READS_ANY_VARIABLE.isdisjoint(code.co_names):
            sites = self._find_calls_and_loops()
            self.call_sites = {offset: sites[index] for offset, index in calls.items()}

    def _find_calls_and_loops(self) -> dict[int, CallSite]:
        """Model the stack through straight-line code. At a jump's target, or any other op, forget it."""
        sites = {}
        stack: list[Expression] = []
        jump_targets = {instruction.target for instruction in self.instructions}.union(self._handlers)

        def pop(count: int) -> tuple[Expression, ...]:
            return tuple(reversed([stack.pop() if stack else _UNKNOWN for _ in range(count)]))

        for index, (op, argument, _, _) in enumerate(self.instructions):
            if index in jump_targets:
                stack.clear()
            if op in LOADS:
                stack.append(Expression(op, argument))
            elif op in _OPERAND_COUNTS:
                stack.append(Expression(op, argument, pop(_OPERAND_COUNTS[op])))
            elif op is Op.COMBINE:
                pop(argument)
                stack.append(_UNKNOWN)
            elif op is Op.CALL:
                operands = pop(argument.total + 1)
                sites[index] = CallSite(callee=operands[0], stack_below=tuple(stack), resume_at=index + 1)
                stack.append(Expression(op, argument, operands))
            else:
                if op is Op.GET_ITER:
                    self._note_loop(index + 1, *pop(1))
                stack.clear()
        return sites

    def _note_loop(self, head: int, iterable: Expression) -> None:
        """Record the loop that starts at instruction `head`, if it qualifies as a `Loop`."""
        if self.instructions[head].op is not Op.FOR_ITER:
            return
        body = self.instructions[head + 1 : self.instructions[head].target]
        variables: tuple[str, ...] = ()
        count = 1  # of the loop's variables. `for i, (name, layer) in ...` unpacks twice, and has three.
        while len(variables) < count:
            op, argument, _, _ = body.pop(0)
            if op is Op.UNPACK:
                count += argument - 1
            elif op is Op.STORE:
                variables += (argument,)
            else:
                return
        assigned = {later.argument for later in body if later.op in (Op.STORE, Op.TOUCH_LOCAL)}
        if (
            variables
            and assigned.isdisjoint(variables)
            and _is_independent_of(iterable, assigned.union(variables))
        ):
            self.loops[head] = Loop(iterable, variables)

    def is_live(self, variable: str, start: int) -> bool:
        """Whether any path from instruction `start` may read `variable` before assigning it."""
        if (variable, start) not in self._liveness:
            self._liveness[variable, start] = self._search_for_read(variable, start)
        return self._liveness[variable, start]

    def is_live_on_error(self, variable: str) -> bool:
        return any(self.is_live(variable, handler) for handler in self._handlers)

    def _search_for_read(self, variable: str, start: int) -> bool:
        to_visit, visited = [start], set()
        while to_visit:
            index = to_visit.pop()
            if index in visited or index == len(self.instructions):
                continue
            visited.add(index)
            op, argument, target, _ = self.instructions[index]
            if op in (Op.LOAD_LOCAL, Op.TOUCH_LOCAL) and argument == variable:
                return True
            if op is Op.STORE and argument == variable:
                continue
            to_visit += self._handlers  # Assume that any instruction may raise into any handler.
            if target is not None:
                to_visit.append(target)
            if op not in (Op.JUMP, Op.RETURN, Op.EXIT):
                to_visit.append(index + 1)
        return False


def _is_independent_of(expression: Expression, variables: set[str]) -> bool:
    """Whether the expression is fully known, and reads none of these local variables."""
    if expression is _UNKNOWN or (expression.op is Op.LOAD_LOCAL and expression.argument in variables):
        return False
    return all(_is_independent_of(operand, variables) for operand in expression.operands)


# By id, since hashing a code object reads all of it. Each entry keeps its code alive, so no id is reused.
_analyses: dict[int, FunctionAnalysis] = {}
_MAX_ANALYSES = 1024


def analysis_of(code: CodeType) -> FunctionAnalysis:
    analysis = _analyses.get(id(code))
    if analysis is None:
        if len(_analyses) >= _MAX_ANALYSES:
            _analyses.clear()
        analysis = _analyses[id(code)] = FunctionAnalysis(code)
    return analysis
