"""One frame's variables and globals, as the look-ahead reads them. Each read is recorded in `Facts`."""

from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import nn

from . import peek
from .analysis import Expression, Loop
from .bytecode import Op
from .facts import SCALARS, UNKNOWN, Facts, global_of, is_tracked_by_id, variables_of


class Scope:
    """Each method returns UNKNOWN where the real operation might run the model's code."""

    def __init__(self, frame: FrameType, facts: Facts) -> None:
        self.facts = facts
        self.assigned: dict[str, Any] = {}  # The look-ahead's assignments go here, not into the frame.
        self._frame, self._variables = frame, variables_of(frame)
        self._recorded: set[str] = set()

    def variable(self, name: str) -> Any:
        if name in self.assigned:
            return self.assigned[name]
        value = self._variables.get(name, UNKNOWN)
        if name not in self._recorded:
            self._recorded.add(name)
            self.facts.record_variable(name, value)
        return value

    def global_name(self, name: str) -> Any:
        value = global_of(self._frame, name)
        self.facts.record_global(name, value)
        return value

    def attribute(self, owner: Any, name: str) -> Any:
        return self._ask(peek.attribute, owner, name)

    def _ask(self, question: Callable[..., Any], owner: Any, *arguments: Any) -> Any:
        value = self.facts.read(question, owner, *arguments)
        if value is not UNKNOWN and not is_tracked_by_id(owner):  # such as an attribute set on a tensor
            self.facts.can_be_rechecked = False
        return value

    def call(self, function: Any, arguments: list[Any]) -> Any:
        """`getattr` and `hasattr` are the only calls that the look-ahead makes."""
        if len(arguments) < 2 or type(arguments[1]) is not str:
            return UNKNOWN
        if function is hasattr:
            return self._ask(peek.has_attribute, *arguments) if len(arguments) == 2 else UNKNOWN
        return self._ask(peek.attribute, *arguments) if len(arguments) <= 3 else UNKNOWN

    def item(self, container: Any, key: Any) -> Any:
        return self.facts.read(peek.item, container, key)

    def compare(self, symbol: str, left: Any, right: Any) -> Any:
        # Facts record neither whether two tensors are the same object, nor what a set holds.
        if (type(left) not in SCALARS and type(right) not in SCALARS) or type(right) is set:
            self.facts.can_be_rechecked = False
        return peek.compare(symbol, left, right)

    def evaluate(self, expression: Expression) -> Any:
        """Make a value again that the frame has on its stack."""
        op, argument, operands = expression
        if op is Op.ATTRIBUTE:
            return self.attribute(self.evaluate(operands[0]), argument)
        if op is Op.LOAD_LOCAL or op is Op.LOAD_CELL:
            return self.variable(argument)
        if op is Op.LOAD_GLOBAL:
            return self.global_name(argument)
        if op is Op.LOAD_CONSTANT:
            return argument
        if op is Op.ITEM:
            return self.item(*map(self.evaluate, operands))
        if op is Op.CALL and self.evaluate(operands[0]) is getattr:
            return self.call(getattr, [self.evaluate(operand) for operand in operands[1:]])
        return UNKNOWN

    def remaining_items(self, loop: Loop) -> Any:
        """Return the list of items that a running loop has yet to yield.

        The loop's iterator is on the stack, out of sight. So its position is found by searching the container
        for the last loop variable's current value, which has to occur exactly once.
        """
        current = self.variable(loop.variables[-1])
        if not is_tracked_by_id(current):
            self.facts.can_be_rechecked = False
        items = self._items(loop.iterable, variable_count=len(loop.variables))
        if items is UNKNOWN:
            return UNKNOWN
        positions = [index for index, (_, value) in enumerate(items) if value is current]
        return [item for item, _ in items[positions[0] + 1 :]] if len(positions) == 1 else UNKNOWN

    def _items(self, iterable: Expression, variable_count: int) -> Any:
        """Return each item of a loop, paired with the value that it gives the last of the loop's variables.

        Three forms are known: `layers`, `layers.items()`, and `enumerate` of either.
        """
        if iterable.op is not Op.CALL:
            return [(value, value) for value in self.facts.read(peek.elements, self.evaluate(iterable))]
        function, *arguments = iterable.operands
        callee = self.evaluate(function)
        if iterable.argument.keywords or variable_count < 2:
            return UNKNOWN
        if callee is enumerate and len(arguments) == 1:
            inner = self._items(arguments[0], variable_count - 1)
            return (
                UNKNOWN if inner is UNKNOWN else [((i, item), value) for i, (item, value) in enumerate(inner)]
            )
        if variable_count == 2 and getattr(callee, "__func__", None) is nn.ModuleDict.items:
            return [
                ((name, child), child)
                for name, child in self.facts.read(peek.named_children, callee.__self__)
            ]
        return UNKNOWN
