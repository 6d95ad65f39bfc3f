"""The few callables that may be handed a deferred batch norm, and what each does with it."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch.nn.functional as F
from torch import nn

from .deferred import ACTIVATIONS, ADDS

# What a callable does. Anything else that `role_of` returns is a name, which these must never equal.
ACTIVATES = "is an activation"
ADDS_TWO = "is an add"
PASSES = "returns its argument"

MODULE_CALL = nn.Module._wrapped_call_impl  # `__call__`, unless that was overridden or patched


def _activates(module: Any) -> str:
    return ACTIVATES


def _drops(rate: str) -> Callable[[Any], str | None]:
    return lambda module: None if module.training and getattr(module, rate) else PASSES


def _wraps_gelu(module: Any) -> str | None:
    return ACTIVATES if module.act is F.gelu else None


def _chains(module: Any) -> str | None:
    for child in module._modules.values():
        if role_of(child) is not PASSES:
            return None
    return PASSES if type(module).__iter__ is nn.Sequential.__iter__ else None


# By the place where `forward` was defined, so that no library has to be imported, and so that a subclass
# or a patch counts only if it leaves `forward` alone.
_FORWARDS: dict[str, dict[str, Callable[[Any], str | None]]] = {
    "torch.nn.modules.activation": dict.fromkeys(
        ("ReLU", "Hardtanh", "LeakyReLU", "SiLU", "Hardswish", "GELU"), _activates
    ),
    "torch.nn.modules.linear": {"Identity": lambda module: PASSES},
    "torch.nn.modules.container": {"Sequential": _chains},
    "torch.nn.modules.dropout": dict.fromkeys(("Dropout", "Dropout2d"), _drops("p")),
    "torchvision.ops.stochastic_depth": {"StochasticDepth": _drops("p")},
    "timm.layers.drop": {"DropPath": _drops("drop_prob"), "DropBlock2d": _drops("drop_prob")},
    "timm.layers.activations": dict.fromkeys(("GELU", "GELUTanh"), _activates),
    "transformers.activations": {"SiLUActivation": _activates, "GELUActivation": _wraps_gelu},
}
_RULES = {
    (module, f"{name}.forward"): rule for module, rules in _FORWARDS.items() for name, rule in rules.items()
}
_FUNCTIONS = {
    **{id(function): ACTIVATES for function in ACTIVATIONS},
    **{id(function): ADDS_TWO for function in ADDS},
}


@functools.lru_cache(maxsize=1024)
def _rule_for(forward: Any) -> Callable[[Any], str | None] | None:
    if type(forward) is not FunctionType or hasattr(forward, "__wrapped__"):  # a wrapper copies the names
        return None
    return _RULES.get((forward.__module__, forward.__qualname__))


def role_of(callee: Any) -> str:
    """Return ACTIVATES, ADDS_TWO, PASSES, or else a description of the callable."""
    kind = type(callee)
    if kind.__call__ is not MODULE_CALL:
        name = callee.__name__ if kind in (FunctionType, type(len)) else "a function"
        return _FUNCTIONS.get(id(callee), name)

    state = callee.__dict__
    rule = None if "forward" in state else _rule_for(kind.forward)
    if rule is None:
        return kind.__name__
    if (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
    ):
        return f"{kind.__name__}, which has a hook"
    if state.get("_compiled_call_impl") is not None:
        return f"{kind.__name__}, which is compiled"
    return rule(callee) or kind.__name__
