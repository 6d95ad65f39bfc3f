"""Looks up a function or a module in the table of patterns, and checks that nothing has tampered with it."""

import functools
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch.nn.functional as F
from torch import nn

from ..._originals import has_foreign_forward, is_original
from ..._torch_private import MODULE_CALL, MODULE_CALL_IMPL
from ..patterns import PATTERNS, KnownModule, Pattern, Role


@dataclass(frozen=True)
class OtherCode:
    """A callable that must not be given a stand-in."""

    description: str  # for `explain`, such as "Conv2d" or "ReLU, which has a hook"


# `Facts` compare answers by identity, so the same description has to give the same object.
_other = functools.lru_cache(maxsize=1024)(OtherCode)


def _forward_key(module: KnownModule) -> tuple[str, str]:
    home, _, name = module.path.rpartition(".")
    return home, f"{name}.forward"


# Functions go by id, because not every callable can be hashed.
_FUNCTIONS: dict[int, Pattern] = {id(function): row for row in PATTERNS for function in row.callables()}
_MODULES = {_forward_key(module): (row, module) for row in PATTERNS for module in row.modules}


def role_of(callee: Any) -> Role | OtherCode:
    """Return what calling `callee` would do with a batch norm's result."""
    cls = type(callee)
    if cls.__call__ is MODULE_CALL:
        return _role_of_module(callee)
    name = callee.__name__ if cls in (FunctionType, BuiltinFunctionType) else "a function"
    pattern = _FUNCTIONS.get(id(callee))
    if pattern is None:
        return _other(name)
    replaced = pattern.originals and pattern.originals.replaced()
    return _other(f"{name}, which may run a replaced {replaced}") if replaced else pattern.role


def _role_of_module(module: nn.Module) -> Role | OtherCode:
    """Every remembered decision calls this again, so it reads `__dict__` and avoids `Module.__getattr__`."""
    cls, state = type(module), module.__dict__
    if "forward" in state and has_foreign_forward(module):
        return _other(f"{cls.__name__}, which has a forward of its own")
    forward = getattr(cls, "forward", None)  # A ScriptModule's class raises.
    if type(forward) is not FunctionType or cls._call_impl is not MODULE_CALL_IMPL or "_call_impl" in state:
        return _other(cls.__name__)
    namespace = forward.__globals__
    entry = _MODULES.get((namespace.get("__name__", ""), forward.__qualname__))
    if entry is None:
        return _other(cls.__name__)
    if (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
    ):
        return _other(f"{cls.__name__}, which has a hook")
    if state.get("_compiled_call_impl") is not None:
        return _other(f"{cls.__name__}, which is compiled")

    pattern, known = entry
    replaced = pattern.originals and pattern.originals.replaced()
    if known.via is not None:
        value = namespace.get(known.via)
        if value is not F and value is not nn and not is_original(value, known.via, namespace["__name__"]):
            replaced = f"{namespace['__name__']}.{known.via}"
    if replaced:
        return _other(f"{cls.__name__}, which may run a replaced {replaced}")
    if known.calls_children:
        for child in module._modules.values():
            if role_of(child) is not pattern.role:
                return _other(cls.__name__)
    return pattern.role if known.only_if is None or known.only_if(module) else _other(cls.__name__)
