"""Steps through one frame's next instructions, to see what they do with a norm's result.

It works on a copy of the frame's variables and stack, in which `RESULT` marks the result. Attributes and
conditions are really evaluated, where that runs none of the model's code. Calls are only looked up in the
table of patterns, never made. Anything else raises `Stop`. For `out = self.bn(x); return self.relu(out)`:

    instruction             stack afterwards     variables
    (the call returns)      RESULT
    STORE out                                    out = RESULT
    LOAD_LOCAL self         self
    ATTRIBUTE relu          ReLU()
    LOAD_LOCAL out          ReLU(), RESULT
    CALL                    an activation takes RESULT, and `out` is never read again: the two can be fused
    RETURN                  the activation's result is now RESULT, and the look-ahead goes on in the caller
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..._backends.tracing import ORDINARY_TYPES
from ..deferred import AwaitingShortcut
from ..patterns import IN_PLACE_FUNCTIONS, TENSOR_METHODS
from ..steps import Role, Steps, can_fuse, is_complete
from . import peek
from .bytecode import Instruction, Op
from .callees import OtherCode, role_of
from .callers import Caller, Obstructed, Stop
from .facts import UNKNOWN, Facts
from .shortcut import only_use_is_iadd

RESULT: Any = object()  # the norm's result, or that of the last step so far

_MAX_JUMPS = 64  # This ends the look-ahead in a `while True: pass`.

_USED_AGAIN = "its result is used again"
_OTHER_CODE = "other code runs before any add or activation"
_OTHER_HANDLER = "a try or with block starts or ends before any add or activation"


class _ResultMethod:
    """A tensor method that is bound to the result, such as `out.relu`."""

    def __init__(self, name: str) -> None:
        self._name = name  # It is private, or `peek.attribute` would find it for `out.relu.name`.


def _refers_to_result(value: Any) -> bool:
    return value is RESULT or type(value) is _ResultMethod


@dataclass
class Findings:
    """What the frames so far do with the result."""

    steps: Steps = ()
    # How many of them may be fused. It is one short after the add of `out.add_(skip); relu(out)`, because
    # `out` is read again. Such an add is fused only along with its activation.
    safe_count: int = 0
    awaits_shortcut: bool = False  # as in `Decision`
    facts: Facts | None = None  # as they were after the last safe step


class Interpreter:
    def __init__(self, caller: Caller, findings: Findings) -> None:
        self._function, self._scope, self._findings = caller.function, caller.scope, findings
        self._position = caller.site.resume_at  # the index of the next instruction
        # Only the top of the stack is known. Popping more than that gives UNKNOWN.
        self._stack = [*map(caller.scope.evaluate, caller.site.stack_below), RESULT]
        # A deferred norm runs, and may raise, at any of its steps. So the `try` block around
        # those must be the one around the norm's own call.
        self._handler = caller.function.instructions[self._position - 1].handler
        self._loop_items: dict[int, list[Any]] = {}  # what each loop has yet to yield, by its FOR_ITER
        self._jumps = 0
        self._finished = False

    def run(self) -> None:
        """Run until no more can be fused, or until the frame returns the result. Else raise `Stop`."""
        while not self._finished:
            instruction = self._function.instructions[self._position]
            self._position += 1
            if instruction.op not in _METHODS or self._jumps >= _MAX_JUMPS:
                raise Stop(_OTHER_CODE)
            _METHODS[instruction.op](self, instruction)

    # The stack.

    def _push(self, value: Any) -> None:
        if value is UNKNOWN:  # Working it out for real might run any code.
            raise Stop(_OTHER_CODE)
        self._stack.append(value)

    def _pop(self) -> Any:
        return self._stack.pop() if self._stack else UNKNOWN

    def _pop_many(self, count: int) -> list[Any]:
        """Return the top `count` values, in the order in which they were pushed."""
        values = self._stack[-count:]
        del self._stack[-count:]
        return [UNKNOWN] * (count - len(values)) + values

    # Instructions that only move or read values.

    def _load_variable(self, instruction: Instruction) -> None:
        self._push(self._scope.variable(instruction.argument))

    def _load_global(self, instruction: Instruction) -> None:
        self._push(self._scope.global_name(instruction.argument))

    def _load_constant(self, instruction: Instruction) -> None:
        self._push(instruction.argument)

    def _store(self, instruction: Instruction) -> None:
        value = self._scope.assigned[instruction.argument] = self._pop()
        if type(value) is _ResultMethod:  # `f = out.relu` would hide a reference to the result.
            raise Stop(_OTHER_CODE)

    def _discard(self, instruction: Instruction) -> None:
        self._pop()

    def _unpack(self, instruction: Instruction) -> None:
        values = self._pop()
        if type(values) is not tuple or len(values) != instruction.argument:
            raise Stop(_OTHER_CODE)
        self._stack.extend(reversed(values))

    def _attribute(self, instruction: Instruction) -> None:
        owner, name = self._pop(), instruction.argument
        if owner is not RESULT:
            self._push(self._scope.attribute(owner, name))
        elif name in TENSOR_METHODS:
            self._push(_ResultMethod(name))
        else:
            raise Stop(f"its result's .{name} is used next")

    def _item(self, instruction: Instruction) -> None:
        self._push(self._scope.item(*self._pop_many(2)))

    def _compare(self, instruction: Instruction) -> None:
        self._push(self._scope.compare(instruction.argument, *self._pop_many(2)))

    # Control flow.

    def _jump(self, instruction: Instruction) -> None:
        assert instruction.target is not None
        self._position = instruction.target
        self._jumps += 1

    def _branch(self, instruction: Instruction) -> None:
        condition, value = instruction.argument, self._pop()
        if value is not UNKNOWN and condition in ("NONE", "NOT_NONE"):
            is_taken = (value is None) == (condition == "NONE")
        else:
            truth = self._scope.facts.read(peek.truth, value)
            if truth is UNKNOWN:
                raise Stop("a condition that cannot be read ahead comes first")
            is_taken = truth == (condition == "TRUE")
        if is_taken:
            self._jump(instruction)

    def _next_item(self, instruction: Instruction) -> None:
        """This is how the look-ahead gets from a norm to the next layer of a `Sequential`."""
        head = self._position - 1
        if head not in self._loop_items:
            loop = self._function.loops.get(head)
            self._loop_items[head] = self._scope.remaining_items(loop) if loop else UNKNOWN
        items = self._loop_items[head]
        if items is UNKNOWN:
            raise Stop("it is called in a loop whose next item cannot be told")
        if items:
            self._push(items.pop(0))
        else:
            assert instruction.target is not None
            del self._loop_items[head]
            self._position = instruction.target

    def _return(self, instruction: Instruction) -> None:
        if self._handler is not None:
            raise Stop(_OTHER_HANDLER)
        if self._pop() is not RESULT:
            raise Stop(_OTHER_CODE)
        self._finished = True

    # Calls, and the `+` operator.

    def _call(self, instruction: Instruction) -> None:
        callee, *operands = self._pop_many(instruction.argument.total + 1)
        in_place = False
        if type(callee) is _ResultMethod:  # `out.add_(skip)` is `Tensor.add_(out, skip)`.
            callee, operands = TENSOR_METHODS[callee._name], [RESULT, *operands]
            in_place = callee in IN_PLACE_FUNCTIONS
        if (callee is getattr or callee is hasattr) and not any(map(_refers_to_result, operands)):
            self._push(self._scope.call(callee, operands))
        else:
            self._apply(instruction, callee, operands, len(instruction.argument.keywords), in_place)

    def _add_operator(self, instruction: Instruction) -> None:
        self._apply(instruction, operator.add, self._pop_many(2), keywords=0, in_place=instruction.argument)

    def _apply(
        self, instruction: Instruction, callee: Any, operands: list[Any], keywords: int, in_place: bool
    ) -> None:
        """Follow `callee(*operands)`, where the last `keywords` operands are passed by name."""
        role = self._scope.facts.read(role_of, callee)
        uses = sum(map(_refers_to_result, operands))
        is_first = len(operands) > keywords and operands[0] is RESULT
        if role is Role.PASS_THROUGH and len(operands) == 1 and not keywords:
            self._stack.append(operands[0])
        elif not uses:
            if instruction.op is Op.CALL and Role.ADD not in self._findings.steps:
                self._findings.awaits_shortcut = self._shortcut_follows()
            is_other = type(role) is OtherCode
            raise Stop(f"{role.description} runs before its result is used" if is_other else _OTHER_CODE)
        elif type(role) is OtherCode:
            message = f"its result goes to {role.description}"
            if role.blocked is None:
                raise Stop(message)
            raise Obstructed(
                message, role.blocked if can_fuse((*self._findings.steps, role.blocked)) else None
            )
        elif uses > 1:
            raise Stop(_USED_AGAIN)
        elif role is Role.ADD and len(operands) == 2 and not keywords:
            left, right = operands
            self._follow_add(instruction, left, right, in_place)
        elif role not in (Role.ADD, Role.PASS_THROUGH) and is_first:
            self._take_step(instruction, role)
        else:  # It is in the table, but is not called as a pattern needs.
            raise Stop(_OTHER_CODE)

    def _follow_add(self, instruction: Instruction, left: Any, right: Any, in_place: bool) -> None:
        if left is not RESULT and right is not RESULT:  # The operand is a method, as in `x + out.relu`.
            raise Stop(_OTHER_CODE)
        other = right if left is RESULT else left
        if type(other) is AwaitingShortcut:
            # In `other += result`, nothing else can see `other` (shortcut.py), so a new tensor will do.
            in_place = False
        elif other is not UNKNOWN and type(other) not in ORDINARY_TYPES:
            raise Stop(f"what is added to its result is a {type(other).__name__}")
        elif left is not RESULT and in_place:
            raise Stop("its result is added into another tensor, in place")
        # An UNKNOWN operand is allowed. The stand-in checks the real one, and runs unfused if it has to.
        self._take_step(instruction, Role.ADD, in_place)

    def _take_step(self, instruction: Instruction, role: Role, in_place_add: bool = False) -> None:
        """Add an op whose operands have been popped to the findings, and push its result."""
        findings = self._findings
        if instruction.handler != self._handler:
            raise Stop(_OTHER_HANDLER)
        if role in findings.steps:
            raise Stop(f"a second {role.value} follows")
        if not can_fuse((*findings.steps, role)):
            raise Stop(f"the {role.value} that follows cannot be fused there")
        # After `out += skip`, every other reference to `out` sees the sum. So those may live on until the
        # activation. After `out + skip` they would need the norm's own result.
        used_again = self._is_used_again()
        if used_again and not in_place_add:
            raise Stop(_USED_AGAIN)
        findings.steps += (role,)
        if not used_again:
            findings.safe_count, findings.facts = len(findings.steps), self._scope.facts.copy()
        self._finished = is_complete(findings.steps)
        self._stack.append(RESULT)

    def _result_variables(self) -> set[str]:
        return {name for name, value in self._scope.assigned.items() if value is RESULT}

    def _is_used_again(self) -> bool:
        """Whether a later instruction may read the result, now that this one has popped its operands."""
        return any(map(_refers_to_result, self._stack)) or any(
            self._function.is_live(name, self._position) for name in self._result_variables()
        )

    def _shortcut_follows(self) -> bool:
        """Whether the unknown call that has just been popped leads on to `result += ...`."""
        if any(type(value) is _ResultMethod for value in self._stack):
            return False
        is_result = [value is RESULT for value in self._stack] + [False]  # The call pushes its own value.
        return only_use_is_iadd(self._function, self._position, self._result_variables(), is_result)


_METHODS: dict[Op, Callable[[Interpreter, Instruction], None]] = {
    Op.LOAD_LOCAL: Interpreter._load_variable,
    Op.LOAD_CELL: Interpreter._load_variable,
    Op.LOAD_GLOBAL: Interpreter._load_global,
    Op.LOAD_CONSTANT: Interpreter._load_constant,
    Op.STORE: Interpreter._store,
    Op.POP: Interpreter._discard,
    Op.UNPACK: Interpreter._unpack,
    Op.ATTRIBUTE: Interpreter._attribute,
    Op.ITEM: Interpreter._item,
    Op.COMPARE: Interpreter._compare,
    Op.JUMP: Interpreter._jump,
    Op.BRANCH: Interpreter._branch,
    Op.FOR_ITER: Interpreter._next_item,
    Op.RETURN: Interpreter._return,
    Op.CALL: Interpreter._call,
    Op.ADD: Interpreter._add_operator,
}
