"""Recognises a norm whose result waits for a shortcut that has yet to be computed.

    out = self.bn2(out)
    out += self.shortcut(x)      # a convolution and another norm
    out = F.relu(out)

`bn2` cannot be deferred, because the shortcut's code runs before the add. The shortcut's norm can take
the add instead, with `out` as its residual, but its fused kernel writes a new tensor where `+=` would write
into `out`. Nobody can tell the difference if `+=` is the only use of `out`, which is what this file proves.
`bn2` then wraps its result in an `AwaitingShortcut`, to tell the other norm so.
"""

from .analysis import FunctionAnalysis
from .bytecode import LOADS, Op

_MAX_BRANCHES = 4  # on one path. Each doubles the paths to check.


def only_use_is_iadd(
    function: FunctionAnalysis,
    start: int,
    variables: set[str],
    stack: list[bool],
    branches: int = _MAX_BRANCHES,
) -> bool:
    """Whether every path from `start` leads to `result += ...`, and nothing else reads the result.

    Any code may run on the way, so this evaluates nothing. It tracks only which `variables` hold the result,
    and which slots of the `stack` do. It changes both.
    """
    if any(map(function.is_live_on_error, variables)):
        return False
    for position in range(start, len(function.instructions)):
        op, argument, target, _ = function.instructions[position]
        if op is Op.JUMP or op is Op.BRANCH:  # as around an optional shortcut, `if self.has_shortcut:`
            if target is None or target <= position or branches == 0:
                return False
            if op is Op.BRANCH and (not stack or stack.pop()):
                return False
            paths = (target,) if op is Op.JUMP else (target, position + 1)
            return all(only_use_is_iadd(function, at, {*variables}, [*stack], branches - 1) for at in paths)
        if op in LOADS:
            stack.append(op is Op.LOAD_LOCAL and argument in variables)
        elif op is Op.STORE:
            if not stack or stack.pop():  # The value is, or may be, the result.
                return False
            variables.discard(argument)
        elif op is Op.ADD and argument and stack[-2:] == [True, False]:
            return not any(stack[:-2]) and not any(function.is_live(name, position + 1) for name in variables)
        elif op is Op.ATTRIBUTE or op is Op.CALL:
            operands = argument.total + 1 if op is Op.CALL else 1
            if operands > len(stack) or any(stack[-operands:]):
                return False
            stack[-operands:] = [False]
        else:
            return False
    return False
