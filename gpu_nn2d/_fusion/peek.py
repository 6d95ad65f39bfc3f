"""Evaluates small pieces of Python without running any of the user's code.

Each function returns UNKNOWN where the real operation might run some: a property, an overloaded operator,
a custom container.
"""

import operator
from types import FrameType, FunctionType, ModuleType
from typing import Any

from torch import nn

from .facts import SCALARS, UNKNOWN, Facts, global_of, is_followed, variables_of
from .program import Expression, Loop

_PLAIN_GETATTRIBUTE = object.__getattribute__
_MODULE_GETATTR = nn.Module.__getattr__

_COLLECTIONS = frozenset({tuple, list, dict, set, frozenset})
_COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
# By method, so that a subclass counts unless it overrides the method.
_ITERATES_CHILDREN = (nn.Sequential.__iter__, nn.ModuleList.__iter__)
_INDEXES_CHILDREN = (nn.Sequential.__getitem__, nn.ModuleList.__getitem__, nn.ModuleDict.__getitem__)
_COUNTS_CHILDREN = (nn.Sequential.__len__, nn.ModuleList.__len__, nn.ModuleDict.__len__)


class Scope:
    """One frame's variables and globals. All that is read through it is noted in `facts`."""

    def __init__(self, frame: FrameType, facts: Facts) -> None:
        self.facts = facts
        self.assigned: dict[str, Any] = {}  # by the look-ahead, in place of the frame's own
        self._frame, self._variables = frame, variables_of(frame)
        self._noted: set[str] = set()

    def variable(self, name: str) -> Any:
        if name in self.assigned:
            return self.assigned[name]
        value = self._variables.get(name, UNKNOWN)
        if name not in self._noted:
            self._noted.add(name)
            self.facts.note_variable(name, value)
        return value

    def global_name(self, name: str) -> Any:
        value = global_of(self._frame, name)
        self.facts.note_global(name, value)
        return value

    def attribute(self, owner: Any, name: str, *default: Any) -> Any:
        value = self.facts.read(attribute, owner, name, *default)
        if value is not UNKNOWN and not is_followed(owner):  # such as an attribute that was set on a tensor
            self.facts.is_complete = False
        return value

    def call_getattr(self, arguments: list[Any]) -> Any:
        return (
            self.attribute(*arguments) if len(arguments) in (2, 3) and type(arguments[1]) is str else UNKNOWN
        )

    def item(self, container: Any, key: Any) -> Any:
        return self.facts.read(item, container, key)

    def compare(self, symbol: str, left: Any, right: Any) -> Any:
        # Facts know neither whether two tensors are one, nor what a set holds.
        if (type(left) not in SCALARS and type(right) not in SCALARS) or type(right) is set:
            self.facts.is_complete = False
        return compare(symbol, left, right)

    def evaluate(self, expression: Expression) -> Any:
        if expression is None:
            return UNKNOWN
        kind = expression[0]
        if kind == "attribute":
            return self.attribute(self.evaluate(expression[2]), expression[1])
        if kind == "local" or kind == "cell":
            return self.variable(expression[1])
        if kind == "builtin_or_global":
            return self.global_name(expression[1])
        if kind == "constant":
            return expression[1]
        if kind == "item":
            return self.item(self.evaluate(expression[2]), self.evaluate(expression[3]))
        if kind == "call" and self.evaluate(expression[2]) is getattr:
            return self.call_getattr([self.evaluate(operand) for operand in expression[3:]])
        return UNKNOWN

    def remaining(self, loop: Loop) -> Any:
        """Return the list of items that a running loop has yet to yield."""
        current = self.variable(loop.variables[-1])
        if not is_followed(current):  # The loop's position is told from this object's identity.
            self.facts.is_complete = False
        assert loop.iterable is not None
        if loop.iterable[0] != "call":
            items = values = self._elements(self.evaluate(loop.iterable))
        else:
            _, keywords, function, *arguments = loop.iterable
            callee = self.evaluate(function)
            if keywords or len(loop.variables) != 2:
                return UNKNOWN
            if callee is enumerate and len(arguments) == 1:
                values = self._elements(self.evaluate(arguments[0]))
                items = list(enumerate(values))
            elif getattr(callee, "__func__", None) is nn.ModuleDict.items:
                items = self.facts.read(_named_children, callee.__self__)
                values = [child for _, child in items]
            else:
                return UNKNOWN
        positions = [index for index, value in enumerate(values) if value is current]
        return items[positions[0] + 1 :] if len(positions) == 1 else UNKNOWN

    def _elements(self, container: Any) -> list[Any]:
        return self.facts.read(_elements, container)


def attribute(owner: Any, name: str, default: Any = UNKNOWN) -> Any:
    """Return `getattr(owner, name, default)`.

    Nothing about the class is cached. A class can change, and one made for a single module, as by
    `weight_norm`, would keep that module alive.
    """
    kind: Any = type(owner)
    if kind is ModuleType:
        return owner.__dict__.get(name, UNKNOWN)
    if owner is UNKNOWN or kind.__getattribute__ is not _PLAIN_GETATTRIBUTE:
        return UNKNOWN
    for base in kind.__mro__:
        if name in base.__dict__:
            found = type(base.__dict__[name])
            is_plain = found in (FunctionType, staticmethod) or not hasattr(found, "__get__")
            return getattr(owner, name, default) if is_plain else UNKNOWN
    fallback = getattr(kind, "__getattr__", None)
    if fallback is not _MODULE_GETATTR:
        return getattr(owner, name, default) if fallback is None else UNKNOWN
    state = owner.__dict__
    if name in state:
        return state[name]
    for store in ("_modules", "_parameters", "_buffers"):  # A name is in one of the three at most.
        if name in state[store]:
            return state[store][name]
    return default


def item(container: Any, key: Any) -> Any:
    kind = type(container)
    if type(key) in (int, str) and (
        kind in (tuple, list, dict) or getattr(kind, "__getitem__", None) in _INDEXES_CHILDREN
    ):
        try:
            return container[key]
        except (LookupError, TypeError):
            pass
    return UNKNOWN


def truth(value: Any) -> Any:
    kind = type(value)
    if kind in SCALARS or kind in _COLLECTIONS:
        return bool(value)
    if issubclass(kind, nn.Module) and not hasattr(kind, "__bool__"):  # noqa: SIM102
        if getattr(kind, "__len__", None) in (None, *_COUNTS_CHILDREN):
            return bool(value)
    return UNKNOWN


def compare(symbol: str, left: Any, right: Any) -> Any:
    if left is UNKNOWN or right is UNKNOWN:
        return UNKNOWN
    if symbol in ("is", "is not"):
        return (left is right) == (symbol == "is")
    if type(left) not in SCALARS:
        return UNKNOWN
    if symbol in ("in", "not in"):
        known = type(right) in _COLLECTIONS and SCALARS.issuperset(map(type, right))
        return (left in right) == (symbol == "in") if known else UNKNOWN
    try:
        return _COMPARISONS[symbol](left, right) if type(right) in SCALARS else UNKNOWN
    except TypeError:
        return UNKNOWN


def _named_children(module: nn.Module) -> list[Any]:
    return list(module._modules.items())


def _elements(container: Any) -> list[Any]:
    kind = type(container)
    if getattr(kind, "__iter__", None) in _ITERATES_CHILDREN:
        return list(container._modules.values())
    return list(container) if kind in (tuple, list) else []
