"""Looks up a function or a module in the table of patterns, and checks that nothing has tampered with it."""

import functools
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch.nn.functional as F
from torch import nn

from ..._originals import has_foreign_forward, is_original
from ..._torch_private import MODULE_CALL, MODULE_CALL_IMPL
from ..events import is_observers
from ..patterns import GATE_LAYERS, PATTERNS, KnownModule, Pattern
from ..steps import Role


@dataclass(frozen=True)
class OtherCode:
    """A callable that must not be given a stand-in."""

    description: str  # for `explain`, such as "Conv2d" or "ReLU, which has a hook"
    blocked: Role | None = None  # what it would be, but for such a hook


# `Facts` compare answers by identity, so the same description has to give the same object.
_other = functools.lru_cache(maxsize=1024)(OtherCode)


def _forward_key(path: str) -> tuple[str, str]:
    home, _, name = path.rpartition(".")
    return home, f"{name}.forward"


# Functions go by id, because not every callable can be hashed.
_FUNCTIONS: dict[int, Pattern] = {id(function): row for row in PATTERNS for function in row.callables()}
_MODULES: dict[tuple[str, str], list[tuple[Pattern, KnownModule]]] = {}
for _row in PATTERNS:
    for _known in _row.modules:
        _MODULES.setdefault(_forward_key(_known.path), []).append((_row, _known))
_GATE_LAYERS = frozenset([*_MODULES, *map(_forward_key, GATE_LAYERS)])


def role_of(callee: Any) -> Role | OtherCode:
    """Return what calling `callee` would do with a norm's result."""
    cls = type(callee)
    if cls.__call__ is MODULE_CALL:
        return _role_of_module(callee)
    name = callee.__name__ if cls in (FunctionType, BuiltinFunctionType) else "a function"
    pattern = _FUNCTIONS.get(id(callee))
    if pattern is None:
        return _other(name)
    replaced = pattern.originals and pattern.originals.replaced()
    return _other(f"{name}, which may run a replaced {replaced}", pattern.role) if replaced else pattern.role


def _role_of_module(module: nn.Module) -> Role | OtherCode:
    """Every remembered decision calls this again, so it reads `__dict__` and avoids `Module.__getattr__`."""
    cls = type(module)
    forward = getattr(cls, "forward", None)  # A ScriptModule's class raises.
    if type(forward) is not FunctionType:
        return _other(cls.__name__)
    namespace = forward.__globals__
    for pattern, known in _MODULES.get((namespace.get("__name__", ""), forward.__qualname__), ()):
        if known.only_if is None or known.only_if(module):
            fault = _interception(module) or _replaced_code(pattern, known, namespace)
            break
    else:
        return _other(cls.__name__)
    role = pattern.role
    if fault:
        return _other(f"{cls.__name__}, which {fault}", role)
    if known.calls_children:
        for child in module._modules.values():
            if role_of(child) is not role:
                return _other(cls.__name__)
    elif role is Role.SQUEEZE_EXCITE:
        for name, child in module._modules.items():
            if not _is_gate_layer(child):
                return _other(f"{cls.__name__}, whose {name} may run other code", role)
    return role


def _interception(module: nn.Module) -> str:
    """Return what makes a call of this module run more than its class's `forward`, or ""."""
    state = module.__dict__
    if "forward" in state and has_foreign_forward(module):
        return "has a forward of its own"
    if type(module)._call_impl is not MODULE_CALL_IMPL or "_call_impl" in state:
        return "has a call of its own"
    if state["_backward_hooks"] or state["_backward_pre_hooks"]:
        return "has a hook"
    if state["_forward_hooks"] or state["_forward_pre_hooks"]:  # noqa: SIM102
        if not all(
            map(is_observers, [*state["_forward_hooks"].values(), *state["_forward_pre_hooks"].values()])
        ):
            return "has a hook"
    return "" if state.get("_compiled_call_impl") is None else "is compiled"


def _replaced_code(pattern: Pattern, known: KnownModule, namespace: dict[str, Any]) -> str:
    replaced = pattern.originals and pattern.originals.replaced()
    if known.via is not None:
        value = namespace.get(known.via)
        if value is not F and value is not nn and not is_original(value, known.via, namespace["__name__"]):
            replaced = f"{namespace['__name__']}.{known.via}"
    return f"may run a replaced {replaced}" if replaced else ""


def _is_gate_layer(module: Any) -> bool:
    cls = type(module)
    forward = getattr(cls, "forward", None)
    return (
        type(forward) is FunctionType
        and (forward.__globals__.get("__name__", ""), forward.__qualname__) in _GATE_LAYERS
        and cls.__call__ is MODULE_CALL
        and not _interception(module)
        and (not module._modules or all(map(_is_gate_layer, module._modules.values())))
    )
