"""Tells whether torch's functions are still torch's.

Tools replace them to change a model without editing it. Guided backpropagation, for one, sets `F.relu` to
an `autograd.Function` of its own. A kernel in that function's place would skip it without a word.
"""

import operator
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType
from typing import Any

import torch


def is_original(function: Any, name: str, package: str = "torch") -> bool:
    """Whether `package` defined this function under `name`. `functools.wraps` copies neither clue."""
    if type(function) is FunctionType:
        home = function.__globals__.get("__name__", "")
        if home == "torch._jit_internal":  # `F.max_pool2d` is a closure that picks one of two functions.
            return function.__name__ == name
        return function.__code__.co_name == name and f"{home}.".startswith(f"{package}.")
    return type(function) in (BuiltinFunctionType, MethodDescriptorType) and function.__name__ == name


def has_foreign_forward(module: torch.nn.Module) -> bool:
    """Whether the instance has a `forward` other than its class's, as accelerate's hooks give it.

    Removing such a hook leaves the class's own `forward` bound on the instance, which does not count.
    """
    own = module.__dict__.get("forward")
    return own is not None and not (
        type(own) is MethodType
        and own.__self__ is module
        and own.__func__ is getattr(type(module), "forward", None)
    )


class Originals:
    """Watches functions that call or stand for one another, by their paths under `torch`.

    Give at least two paths, since `attrgetter` returns no tuple for one.
    """

    def __init__(self, paths: str) -> None:
        self._paths = paths.split()
        self._read = operator.attrgetter(*self._paths)
        self._originals = tuple(
            function if is_original(function, path.rpartition(".")[2]) else None
            for path, function in zip(self._paths, self._read(torch), strict=True)
        )

    def replaced(self) -> str:
        """Return the name of one that has been replaced, now or before gpu_nn2d was imported, or ""."""
        current = self._read(torch)
        if current == self._originals:
            return ""
        changed = map(operator.is_not, current, self._originals)
        return next(f"torch.{path}" for path, differs in zip(self._paths, changed, strict=True) if differs)
