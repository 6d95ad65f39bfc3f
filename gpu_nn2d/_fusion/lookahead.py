"""Finds out what will happen to a function's return value, by stepping ahead in the frames above it.

The steps have no effects. They end at the first instruction that might run other code, or show the value
to anything but an add or an activation.
"""

import operator
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn

from .._backends.tracing import ORDINARY_TYPES
from .._ops.prepared import Cache
from . import peek
from .callees import ACTIVATES, ADDS_TWO, MODULE_CALL, PASSES, role_of
from .deferred import METHODS, Unshared
from .facts import UNKNOWN, Facts
from .peek import Scope
from .program import Program, program_of

_RESULT: Any = object()  # stands for the batch norm's result

_CALL_IMPL = nn.Module._call_impl.__code__
_WRAPPED_CALL_IMPL = MODULE_CALL.__code__
_HOOK_RUNNERS = [constant for constant in _CALL_IMPL.co_consts if type(constant) is type(_CALL_IMPL)]
_MAX_JUMPS = 64  # ends `while True: pass`
_MOST_SITES = 8  # that are remembered for one layer, as for a head that runs on each level of a pyramid

_USED_AGAIN = "its result is used again"
_OTHER_CODE = "other code runs before any add or activation"
_OTHER_HANDLER = "a try or with block starts or ends before any add or activation"
FAILED = "the look-ahead failed"


class _Stop(Exception):
    """Says why the look-ahead cannot go on."""


class _Method:
    """A tensor method, bound to the result."""

    def __init__(self, name: str) -> None:
        self._name = name


class Decision(NamedTuple):
    """What is certain to be done next to a value."""

    adds: bool  # an add, after which the value itself is dead
    activates: bool  # an activation, perhaps after an add, after which the value is dead
    awaits_shortcut: bool  # other calls, and then `value += ...`, after which the value itself is dead
    reason: str  # why no activation


# By the layer's id. That only narrows the search: a decision's facts alone say whether it applies.
_remembered: Cache[list[tuple[Facts, Decision]]] = Cache()


def decide(layer: nn.Module, frame: FrameType) -> Decision:
    """Return what will happen to the result of `layer`, which `frame` is about to return."""
    earlier = _remembered.get(id(layer), ())
    for facts, decision in earlier:
        try:
            if facts.hold(frame):
                return decision
        except Exception:  # Something that was read has changed beyond recognition.
            continue
    ahead = _LookAhead(frame)
    if ahead.facts.is_complete:
        _remembered.add(id(layer), [(ahead.facts, ahead.decision), *earlier][:_MOST_SITES])
    return ahead.decision


class _LookAhead:
    adds = activates = awaits_shortcut = _has_added = False
    reason = ""

    def __init__(self, frame: FrameType) -> None:
        self.facts = Facts(frame)
        try:
            while not self.activates:
                frame = self._return_from(frame)
        except _Stop as stop:
            self.reason = stop.args[0]
        except Exception as error:  # Nothing has run yet, so the model can always go on unfused.
            self.adds = self.activates = self.awaits_shortcut = self.facts.is_complete = False
            self.reason = f"{FAILED} with {type(error).__name__}"
        self.decision = Decision(self.adds, self.activates, self.awaits_shortcut, self.reason)

    def _return_from(self, frame: FrameType) -> FrameType:
        """Step through the caller of `frame` until it activates or returns the value, and return it."""
        code, caller = frame.f_code, self.facts.caller_of(frame)
        through_module = caller is not None and caller.f_code is _CALL_IMPL
        if through_module:
            wrapper = self.facts.caller_of(caller)  # type: ignore[arg-type]
            caller = (
                self.facts.caller_of(wrapper) if wrapper and wrapper.f_code is _WRAPPED_CALL_IMPL else None
            )
        if caller is None:
            raise _Stop("its result leaves the model")

        program = program_of(caller.f_code)
        site = program.sites.get(caller.f_lasti)
        if site is None:
            if caller.f_code in _HOOK_RUNNERS:
                raise _Stop("a hook is set on it, or on a module that returns its result")
            if caller.f_globals.get("__name__") == "gpu_nn2d._explain.run":
                raise _Stop("its result leaves the model")
            raise _Stop(f"its result goes to code that cannot be followed, in {caller.f_code.co_name}")

        # C code has no frame. So check that the caller called `frame` itself, and not `map` or the like.
        scope = Scope(caller, self.facts)
        if not self.facts.read(_runs, scope.evaluate(site.callee), code, through_module):
            raise _Stop(f"it is called indirectly, in {caller.f_code.co_name}")
        self._step(program, site.resume, scope, [*map(scope.evaluate, site.below), _RESULT])
        return caller

    def _step(self, program: Program, index: int, scope: Scope, stack: list[Any]) -> None:
        """Run instructions on copies of the variables and of the known top of the stack."""
        instructions = program.instructions
        holders: list[str] = []  # variables that were given the result
        loops: dict[int, Any] = {}
        jumps = 0
        # The batch norm will run at the add or the activation. Whoever would catch its errors must be there.
        own_handler = instructions[index - 1].handler
        while jumps < _MAX_JUMPS:
            kind, argument, target, handler = instructions[index]
            index += 1
            if kind == "local" or kind == "cell":
                value = scope.variable(argument)
            elif kind == "store":
                value = scope.assigned[argument] = stack.pop() if stack else UNKNOWN
                if value is _RESULT:
                    holders.append(argument)
                elif type(value) is _Method:
                    break
                continue
            elif kind == "attribute":
                owner = stack.pop() if stack else UNKNOWN
                value = _method(argument) if owner is _RESULT else scope.attribute(owner, argument)
            elif kind == "call" or kind == "add":
                role, operands, in_place = _operation(kind, argument, stack, scope)
                if role is PASSES:
                    stack.append(operands[0])
                    continue
                if role is not ACTIVATES and role is not ADDS_TWO:
                    stack.append(UNKNOWN)
                    if kind == "call" and not self._has_added:
                        names = {name for name in holders if scope.assigned[name] is _RESULT}
                        self.awaits_shortcut = _only_use_is_iadd(program, index, names, stack)
                    raise _Stop(f"{role} runs before its result is used")
                if handler != own_handler:
                    raise _Stop(_OTHER_HANDLER)
                shared = any(map(_holds_result, stack)) if stack else False
                for name in holders:
                    shared = shared or (scope.assigned[name] is _RESULT and program.is_live(name, index))
                self._consume(role, shared, in_place)
                if self.activates:
                    return
                value = _RESULT
            elif kind == "leave":
                if own_handler is not None:
                    raise _Stop(_OTHER_HANDLER)
                if stack and stack[-1] is _RESULT:
                    return
                break
            elif kind == "next":
                if index not in loops:
                    loops[index] = _remaining(program, index - 1, scope)
                if not loops[index]:
                    del loops[index]
                    index = target  # type: ignore[assignment]
                    continue
                value = loops[index].pop(0)
            elif kind == "jump" or kind == "branch":
                if kind == "jump" or _is_taken(argument, stack.pop() if stack else UNKNOWN, scope):
                    index = target  # type: ignore[assignment]
                    jumps += 1
                continue
            elif kind == "builtin_or_global":
                value = scope.global_name(argument)
            elif kind == "constant":
                value = argument
            elif kind == "pop":
                del stack[-1:]
                continue
            elif kind == "unpack" and stack and type(stack[-1]) is tuple and len(stack[-1]) == argument:
                stack.extend(reversed(stack.pop()))
                continue
            elif kind == "item":
                value = scope.item(*_take(stack, 2))
            elif kind == "compare":
                value = scope.compare(argument, *_take(stack, 2))
            else:
                break
            if value is UNKNOWN:
                break
            stack.append(value)
        raise _Stop(_OTHER_CODE)

    def _consume(self, role: str, shared: bool, in_place: bool) -> None:
        if role is ADDS_TWO and self._has_added:
            raise _Stop("a second add follows")
        # An add in place changes all references alike, so they may stay until the activation.
        if shared and not (role is ADDS_TWO and in_place):
            raise _Stop(_USED_AGAIN)
        if role is ACTIVATES:
            self.activates = True
        else:
            self._has_added, self.adds = True, not shared


def _runs(callee: Any, code: CodeType, through_module: bool) -> bool:
    """Whether a call of `callee` runs `code`: at once or, with `through_module`, by `Module.__call__`."""
    if through_module:
        kind = type(callee)
        forward = getattr(kind, "forward", None)
        callee = callee.__dict__.get("forward", forward) if kind.__call__ is MODULE_CALL else None
    return type(callee) in (MethodType, FunctionType) and callee.__code__ is code


def _holds_result(value: Any) -> bool:
    return value is _RESULT or type(value) is _Method


def _take(stack: list[Any], count: int) -> list[Any]:
    taken = stack[-count:]
    del stack[-count:]
    return taken if len(taken) == count else [UNKNOWN] * (count - len(taken)) + taken


def _method(name: str) -> _Method:
    if name not in METHODS:
        raise _Stop(f"its result's .{name} is used next")
    return _Method(name)


def _operation(kind: str, argument: Any, stack: list[Any], scope: Scope) -> tuple[str, list[Any], bool]:
    """Take a call or an add off the stack. Return its role, its operands, and whether it is in place."""
    if kind == "add":
        role, operands, in_place = scope.facts.read(role_of, operator.add), _take(stack, 2), argument
        keywords = ()
    else:
        count, keywords = argument
        callee, *operands = _take(stack, count + 1)
        in_place = False
        if type(callee) is _Method:
            callee, operands, in_place = METHODS[callee._name], [_RESULT, *operands], callee._name == "add_"
        if callee is getattr and not any(map(_holds_result, operands)):
            value = scope.call_getattr(operands)
            if value is UNKNOWN:
                raise _Stop(_OTHER_CODE)
            return PASSES, [value], False
        role = scope.facts.read(role_of, callee)

    uses = sum(map(_holds_result, operands))
    is_first = len(operands) > len(keywords) and operands[0] is _RESULT
    if role is ACTIVATES:
        if uses == 1 and is_first:
            return role, operands, in_place
    elif role is PASSES:
        if len(operands) == 1 and not keywords:
            return role, operands, in_place
    elif role is ADDS_TWO:
        if uses == 1 and len(operands) == 2 and not keywords:
            other = operands[is_first]
            if type(other) is Unshared:
                return role, operands, False
            if other is not UNKNOWN and type(other) not in ORDINARY_TYPES:
                raise _Stop(f"what is added to its result is a {type(other).__name__}")
            if is_first or (operands[1] is _RESULT and not in_place):
                return role, operands, in_place
            raise _Stop("its result is added into another tensor, in place")
    elif uses:
        raise _Stop(f"its result goes to {role}")
    else:
        return role, operands, in_place
    raise _Stop(_USED_AGAIN if uses > 1 else _OTHER_CODE)


def _only_use_is_iadd(program: Program, index: int, holders: set[str], values: list[Any]) -> bool:
    """Whether straight code leads from `index` to `result += ...`, and nothing else reads the result.

    Any code may run on the way, so this relies on no value: the stack only says which slot is the result.
    """
    if any(type(value) is _Method for value in values) or any(map(program.is_live_on_error, holders)):
        return False
    stack = [value is _RESULT for value in values]
    for after, (kind, argument, *_) in enumerate(program.instructions[index:], index + 1):
        if kind in ("local", "cell", "builtin_or_global", "constant"):
            stack.append(kind == "local" and argument in holders)
        elif kind == "store" and stack and not stack.pop():
            holders.discard(argument)
        elif kind == "add" and argument and stack[-2:] == [True, False]:
            return not any(stack[:-2]) and not any(program.is_live(name, after) for name in holders)
        elif kind == "attribute" or kind == "call":
            if any(_take(stack, argument[0] + 1 if kind == "call" else 1)):
                break
            stack.append(False)
        else:
            break
    return False


def _is_taken(condition: str, value: Any, scope: Scope) -> bool:
    if value is not UNKNOWN and condition in ("NONE", "NOT_NONE"):
        return (value is None) == (condition == "NONE")
    truth = scope.facts.read(peek.truth, value)
    if truth is UNKNOWN:
        raise _Stop("a condition that cannot be read ahead comes first")
    return truth == (condition == "TRUE")


def _remaining(program: Program, head: int, scope: Scope) -> list[Any]:
    items = scope.remaining(program.loops[head]) if head in program.loops else UNKNOWN
    if items is UNKNOWN:
        raise _Stop("it is called in a loop whose next item cannot be told")
    return items
