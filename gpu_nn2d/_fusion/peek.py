"""Evaluates small pieces of Python without running any of the user's code.

Each function returns UNKNOWN where the real operation might run some: a property, an overloaded operator,
a custom container.
"""

import functools
import operator
from collections.abc import Mapping
from types import FrameType, FunctionType, ModuleType
from typing import Any

from torch import nn

from .program import Expression, Loop

UNKNOWN: Any = object()
_MISSING: Any = object()

_SCALARS = frozenset({bool, int, float, str, type(None)})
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


def evaluate(expression: Expression, frame: FrameType, variables: Mapping[str, Any]) -> Any:
    if expression is None:
        return UNKNOWN
    kind = expression[0]
    if kind == "attribute":
        return attribute(evaluate(expression[2], frame, variables), expression[1])
    if kind == "local" or kind == "cell":
        return variables.get(expression[1], UNKNOWN)
    if kind == "builtin_or_global":
        return global_name(frame, expression[1])
    if kind == "constant":
        return expression[1]
    if kind == "item":
        return item(evaluate(expression[2], frame, variables), evaluate(expression[3], frame, variables))
    if kind == "call" and evaluate(expression[2], frame, variables) is getattr:
        return call_getattr([evaluate(operand, frame, variables) for operand in expression[3:]])
    return UNKNOWN


def call_getattr(arguments: list[Any]) -> Any:
    return attribute(*arguments) if len(arguments) in (2, 3) and type(arguments[1]) is str else UNKNOWN


def global_name(frame: FrameType, name: str) -> Any:
    value = frame.f_globals.get(name, UNKNOWN)
    return frame.f_builtins.get(name, UNKNOWN) if value is UNKNOWN else value


def attribute(owner: Any, name: str, default: Any = UNKNOWN) -> Any:
    """Return `getattr(owner, name, default)`."""
    place = _place_of(type(owner), name)  # type: ignore[arg-type]
    if place == "module":
        state = owner.__dict__
        if name in state:
            return state[name]
        for store in ("_modules", "_parameters", "_buffers"):  # a name is in one at most
            if name in state[store]:
                return state[store][name]
        return default
    if place == "namespace":
        return owner.__dict__.get(name, UNKNOWN)
    return getattr(owner, name, default) if place == "plain" and owner is not UNKNOWN else UNKNOWN


@functools.lru_cache(maxsize=4096)
def _place_of(kind: type, name: str) -> str | None:
    """Return how instances of `kind` find `name`, or None if that may run code."""
    if kind is ModuleType:
        return "namespace"

    def inherited(name: str) -> Any:
        return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), _MISSING)

    if inherited("__getattribute__") is not object.__getattribute__:
        return None
    found, fallback = inherited(name), inherited("__getattr__")
    if found is not _MISSING:
        return (
            "plain" if type(found) in (FunctionType, staticmethod) or not hasattr(found, "__get__") else None
        )
    if fallback is _MISSING:
        return "plain"
    return "module" if fallback is vars(nn.Module)["__getattr__"] else None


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
    if kind in _SCALARS or kind in _COLLECTIONS:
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
    if type(left) not in _SCALARS:
        return UNKNOWN
    if symbol in ("in", "not in"):
        known = type(right) in _COLLECTIONS and _SCALARS.issuperset(map(type, right))
        return (left in right) == (symbol == "in") if known else UNKNOWN
    try:
        return _COMPARISONS[symbol](left, right) if type(right) in _SCALARS else UNKNOWN
    except TypeError:
        return UNKNOWN


def remaining(loop: Loop, frame: FrameType, variables: Mapping[str, Any]) -> Any:
    """Return the list of items that a running loop has yet to yield."""
    current = variables.get(loop.variables[-1], UNKNOWN)
    assert loop.iterable is not None
    if loop.iterable[0] != "call":
        items = values = _elements(evaluate(loop.iterable, frame, variables))
    else:
        _, keywords, function, *arguments = loop.iterable
        callee = evaluate(function, frame, variables)
        if keywords or len(loop.variables) != 2:
            return UNKNOWN
        if callee is enumerate and len(arguments) == 1:
            values = _elements(evaluate(arguments[0], frame, variables))
            items = list(enumerate(values))
        elif getattr(callee, "__func__", None) is nn.ModuleDict.items:
            items, values = list(callee()), list(callee.__self__._modules.values())
        else:
            return UNKNOWN
    positions = [index for index, value in enumerate(values) if value is current]
    return items[positions[0] + 1 :] if len(positions) == 1 else UNKNOWN


def _elements(container: Any) -> list[Any]:
    kind = type(container)
    if getattr(kind, "__iter__", None) in _ITERATES_CHILDREN:
        return list(container._modules.values())
    return list(container) if kind in (tuple, list) else []
