"""The few callables that may be handed a deferred batch norm, and what each does with it."""

import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._originals import Originals, has_foreign_forward, is_original
from .deferred import ADDS

# What a callable does. Anything else that `role_of` returns is a name, which these must never equal.
ACTIVATES = "is an activation"
ADDS_TWO = "is an add"
PASSES = "returns its argument"

MODULE_CALL = nn.Module._wrapped_call_impl  # `__call__`, unless that was overridden or patched
_CALL_IMPL = nn.Module._call_impl

# Every spelling of each op, and the functions beneath them. If one has been replaced, the op is not fused.
_RELU = Originals("nn.functional.relu relu relu_ Tensor.relu Tensor.relu_")
_RELU6 = Originals(
    "nn.functional.relu6 _C._nn.relu6 _C._nn.relu6_ nn.functional.hardtanh _C._nn.hardtanh _C._nn.hardtanh_"
)
_LEAKY_RELU = Originals("nn.functional.leaky_relu _C._nn.leaky_relu _C._nn.leaky_relu_")
_SILU = Originals("nn.functional.silu _C._nn.silu _C._nn.silu_")
_HARDSWISH = Originals("nn.functional.hardswish _C._nn.hardswish _C._nn.hardswish_")
_GELU = Originals("nn.functional.gelu _C._nn.gelu")
_ADD = Originals("add Tensor.add Tensor.add_ Tensor.__add__ Tensor.__radd__ Tensor.__iadd__")
_DROPOUT = Originals("nn.functional.dropout nn.functional.dropout2d")

_FUNCTIONS: dict[Any, tuple[str, Originals]] = {
    **dict.fromkeys((F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_), (ACTIVATES, _RELU)),
    **dict.fromkeys((F.relu6, F.hardtanh), (ACTIVATES, _RELU6)),
    F.leaky_relu: (ACTIVATES, _LEAKY_RELU),
    F.silu: (ACTIVATES, _SILU),
    F.hardswish: (ACTIVATES, _HARDSWISH),
    F.gelu: (ACTIVATES, _GELU),
    **dict.fromkeys(ADDS, (ADDS_TWO, _ADD)),
}
_FUNCTIONS_BY_ID = {id(function): entry for function, entry in _FUNCTIONS.items()}  # Not all callables hash.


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


class _Forward(NamedTuple):
    """What is known of a module's `forward`."""

    role: Callable[[Any], str | None]  # of the module, or None for an unknown one
    calls: Originals | None = None
    through: str | None = "F"  # the global variable by which it reaches what it calls


# By the place where `forward` was defined, so that no library has to be imported, and so that a subclass
# or a patch counts only if it leaves `forward` alone.
_FORWARDS = {
    "torch.nn.modules.activation": {
        "ReLU": _Forward(_activates, _RELU),
        "Hardtanh": _Forward(_activates, _RELU6),
        "LeakyReLU": _Forward(_activates, _LEAKY_RELU),
        "SiLU": _Forward(_activates, _SILU),
        "Hardswish": _Forward(_activates, _HARDSWISH),
        "GELU": _Forward(_activates, _GELU),
    },
    "torch.nn.modules.linear": {"Identity": _Forward(lambda module: PASSES, through=None)},
    "torch.nn.modules.container": {"Sequential": _Forward(_chains, through=None)},
    "torch.nn.modules.dropout": dict.fromkeys(("Dropout", "Dropout2d"), _Forward(_drops("p"), _DROPOUT)),
    "torchvision.ops.stochastic_depth": {
        "StochasticDepth": _Forward(_drops("p"), through="stochastic_depth")
    },
    "timm.layers.drop": {
        "DropPath": _Forward(_drops("drop_prob"), through="drop_path"),
        "DropBlock2d": _Forward(_drops("drop_prob"), through=None),
    },
    "timm.layers.activations": dict.fromkeys(("GELU", "GELUTanh"), _Forward(_activates, _GELU)),
    "transformers.activations": {
        "SiLUActivation": _Forward(_activates, _SILU, through="nn"),
        "GELUActivation": _Forward(_wraps_gelu, _GELU, through=None),
    },
}
_KNOWN = {
    (home, f"{name}.forward"): known for home, group in _FORWARDS.items() for name, known in group.items()
}


def role_of(callee: Any) -> str:
    """Return ACTIVATES, ADDS_TWO, PASSES, or else a description of the callable."""
    kind = type(callee)
    if kind.__call__ is MODULE_CALL:
        return _role_of_module(callee)
    name = callee.__name__ if kind in (FunctionType, type(len)) else "a function"
    if id(callee) not in _FUNCTIONS_BY_ID:
        return name
    role, calls = _FUNCTIONS_BY_ID[id(callee)]
    replaced = calls.replaced()
    return _describe(name, f"may run a replaced {replaced}") if replaced else role


def _role_of_module(module: nn.Module) -> str:
    kind, state = type(module), module.__dict__
    if "forward" in state and has_foreign_forward(module):
        return _describe(kind.__name__, "has a forward of its own")
    forward = getattr(kind, "forward", None)  # A ScriptModule's class raises.
    if type(forward) is not FunctionType or kind._call_impl is not _CALL_IMPL or "_call_impl" in state:
        return kind.__name__
    namespace = forward.__globals__
    known = _KNOWN.get((namespace.get("__name__", ""), forward.__qualname__))
    if known is None:
        return kind.__name__
    if (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
    ):
        return _describe(kind.__name__, "has a hook")
    if state.get("_compiled_call_impl") is not None:
        return _describe(kind.__name__, "is compiled")

    role, calls, through = known
    replaced = calls and calls.replaced()
    if through is not None:
        value = namespace.get(through)
        if value is not F and value is not nn and not is_original(value, through, namespace["__name__"]):
            replaced = f"{namespace['__name__']}.{through}"
    if replaced:
        return _describe(kind.__name__, f"may run a replaced {replaced}")
    return role(module) or kind.__name__


def _describe(name: str, fault: str) -> str:
    return sys.intern(f"{name}, which {fault}")  # Facts compare answers by identity.
