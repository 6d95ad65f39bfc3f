"""Evaluates small pieces of Python without running any of the user's code.

Each function returns UNKNOWN where the real operation might run some: a property, an overloaded operator,
a custom container.
"""

import operator
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from ..._originals import is_original
from .facts import SCALARS, UNKNOWN

_PLAIN_GETATTRIBUTE = object.__getattribute__
_MODULE_GETATTR = nn.Module.__getattr__
_ABSENT = object()

_COLLECTIONS = frozenset({tuple, list, dict, set, frozenset})
_COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
# Containers are recognised by their methods, so that a subclass counts unless it overrides the method.
_ITERATES_CHILDREN = (nn.Sequential.__iter__, nn.ModuleList.__iter__)
_INDEXES_CHILDREN = (nn.Sequential.__getitem__, nn.ModuleList.__getitem__, nn.ModuleDict.__getitem__)
_COUNTS_CHILDREN = (nn.Sequential.__len__, nn.ModuleList.__len__, nn.ModuleDict.__len__)


def attribute(owner: Any, name: str, default: Any = UNKNOWN) -> Any:
    """Return `getattr(owner, name, default)`.

    Nothing about the class is cached. A class can change, and one made for a single module, as by
    `weight_norm`, would keep that module alive.
    """
    cls: Any = type(owner)
    if cls is ModuleType:
        return owner.__dict__.get(name, UNKNOWN)
    if owner is UNKNOWN or cls.__getattribute__ is not _PLAIN_GETATTRIBUTE:
        return UNKNOWN
    for base in cls.__mro__:
        if name in base.__dict__:
            found = type(base.__dict__[name])
            # A property, or any other descriptor, would run code.
            is_plain = found in (FunctionType, staticmethod) or not hasattr(found, "__get__")
            return getattr(owner, name, default) if is_plain else UNKNOWN
    fallback = getattr(cls, "__getattr__", None)
    if fallback is not _MODULE_GETATTR and not _passes_on_to_torch(owner, name):
        return getattr(owner, name, default) if fallback is None else UNKNOWN
    state = owner.__dict__
    if name in state:
        return state[name]
    for store in ("_modules", "_parameters", "_buffers"):  # A name is in one of the three at most.
        if name in state[store]:
            return state[store][name]
    return default


def has_attribute(owner: Any, name: str) -> Any:
    """Return `hasattr(owner, name)`."""
    value = attribute(owner, name, _ABSENT)
    return UNKNOWN if value is UNKNOWN else value is not _ABSENT


def _passes_on_to_torch(owner: Any, name: str) -> bool:
    """The `__getattr__` of diffusers' models looks in their config, and then calls `nn.Module`'s."""
    chain = [vars(base)["__getattr__"] for base in type(owner).__mro__ if "__getattr__" in vars(base)]
    if len(chain) < 2 or chain[1] is not _MODULE_GETATTR:
        return False
    is_diffusers = is_original(chain[0], "__getattr__", "diffusers.models.modeling_utils")
    return is_diffusers and not hasattr(owner.__dict__.get("_internal_dict"), name)


def item(container: Any, key: Any) -> Any:
    """Return `container[key]`."""
    cls = type(container)
    if type(key) in (int, str) and (
        cls in (tuple, list, dict) or getattr(cls, "__getitem__", None) in _INDEXES_CHILDREN
    ):
        try:
            return container[key]
        except (LookupError, TypeError):
            pass
    return UNKNOWN


def truth(value: Any) -> Any:
    """Return `bool(value)`."""
    cls = type(value)
    if cls in SCALARS or cls in _COLLECTIONS:
        return bool(value)
    if issubclass(cls, nn.Module) and not hasattr(cls, "__bool__"):  # noqa: SIM102
        if getattr(cls, "__len__", None) in (None, *_COUNTS_CHILDREN):
            return bool(value)
    return UNKNOWN


def compare(symbol: str, left: Any, right: Any) -> Any:
    """Apply an operator such as "<", "is" or "in"."""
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


def named_children(module: nn.Module) -> list[Any]:
    return list(module._modules.items())


def elements(container: Any) -> list[Any]:
    """Return `list(container)`, or nothing for an unknown class of container."""
    cls = type(container)
    if getattr(cls, "__iter__", None) in _ITERATES_CHILDREN:
        return list(container._modules.values())
    return list(container) if cls in (tuple, list) else []
