"""The stand-ins that a batch norm returns when an add or an activation is about to take its result."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from .._backends.tracing import is_ordinary
from .._ops.layout import layout_of

Activation = str | nn.Module | None
# Takes the input, the residual, the activation, and why no more was fused.
Run = Callable[[Tensor, Tensor | None, Activation, str], Tensor]

_leaky_relu_of = functools.lru_cache(maxsize=64)(nn.LeakyReLU)
_GELUS: dict[str, Activation] = {"none": "gelu", "tanh": nn.GELU("tanh")}


def _named(name: str) -> Callable[..., Activation]:
    return lambda inplace=False: name


def _leaky_relu(negative_slope: Any = 0.01, inplace: bool = False) -> Activation:
    return _leaky_relu_of(negative_slope) if type(negative_slope) in (int, float) else None


def _hardtanh(min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Activation:
    return "relu6" if (min_val, max_val) == (0, 6) else None


# Each takes the function's other arguments, and returns None if no kernel computes that.
ACTIVATIONS: dict[Any, Callable[..., Activation]] = {
    **dict.fromkeys((F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_), _named("relu")),
    F.relu6: _named("relu6"),
    F.silu: _named("silu"),
    F.hardswish: _named("hardswish"),
    F.hardtanh: _hardtanh,
    F.leaky_relu: _leaky_relu,
    F.gelu: lambda approximate="none": _GELUS.get(approximate),
}
ADDS = (torch.add, Tensor.add, Tensor.__add__, Tensor.add_, operator.add)
METHODS = {name: getattr(Tensor, name) for name in ("relu", "relu_", "add", "add_")}
_DROPOUTS = (F.dropout, F.dropout2d)


class Deferred:
    """A batch norm that runs when its add, or else its activation, arrives.

    The look-ahead has shown that nothing else receives this object. Should something do so all the same,
    torch functions get the unfused result, and other uses fail, since this is no tensor.
    """

    __slots__ = ("_input", "_reason", "_residual", "_run", "_unfused", "_waits_for_activation")

    def __init__(self, run: Run, input: Tensor, waits_for_activation: bool, reason: str) -> None:
        self._run = run
        self._input: Tensor | None = input
        self._waits_for_activation = waits_for_activation
        self._reason = reason
        self._residual: Tensor | None = None
        self._unfused: Tensor | None = None

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else None
        if type(first) is Deferred and first._input is not None:
            if function in ACTIVATIONS:
                activation = ACTIVATIONS[function](*args[1:], **kwargs)
                if activation is not None:
                    return first._finish(activation, "")
            elif function in _DROPOUTS and not (kwargs["training"] and kwargs["p"]):
                return first
        if function in ADDS and len(args) == 2 and not kwargs:
            if type(first) is Deferred:
                return first._add(args[1], function, reflected=False)
            if function is not Tensor.add_:
                return args[1]._add(first, function, reflected=True)

        reason = f"no kernel for this call of {getattr(function, '__name__', function)}"
        for leaf in tree_leaves((args, kwargs)):
            if type(leaf) is Deferred:
                leaf._give_up(reason)
        args, kwargs = tree_map_only(Deferred, lambda leaf: leaf._unfused, (args, kwargs))
        return function(*args, **kwargs)

    def __add__(self, other: Any) -> Any:
        return self._add(other, operator.add, reflected=False)

    def __radd__(self, other: Any) -> Any:
        return self._add(other, operator.add, reflected=True)

    def __iadd__(self, other: Any) -> Any:
        return self._add(other, operator.iadd, reflected=False)

    def __getattr__(self, name: str) -> Any:
        if name not in METHODS:
            raise AttributeError(f"a deferred batch norm has no {name!r}; gpu_nn2d.revert turns fusion off")
        return lambda *args, **kwargs: self.__torch_function__(METHODS[name], (), (self, *args), kwargs)

    def _add(self, other: Any, function: Callable[[Any, Any], Any], reflected: bool) -> Any:
        x = self._input
        if x is None or self._residual is not None or not _fits(x, other, reflected):
            z = self._give_up("what is added differs from the result in type, shape, dtype or layout")
            return function(other, z) if reflected else function(z, other)
        self._residual = other
        return self if self._waits_for_activation else self._finish(None, self._reason)

    def _finish(self, activation: Activation, reason: str) -> Tensor:
        x, residual = self._input, self._residual
        if x is None:
            raise RuntimeError("a fused batch norm's result was used twice; gpu_nn2d.revert turns fusion off")
        self._input = self._residual = None  # A dead variable may hold this object for long.
        return self._run(x, residual, activation, reason)

    def _give_up(self, reason: str) -> Tensor:
        if self._unfused is None:
            self._unfused = self._finish(None, reason)
        return self._unfused


class Unshared:
    """A batch norm's finished result, whose one and only use will be `result += shortcut`.

    Nothing else can see the tensor, so the sum need not be written into it. If the shortcut ends in a
    batch norm too, that one can therefore take the tensor as its residual.
    """

    __slots__ = ("_tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __iadd__(self, other: Any) -> Any:
        if type(other) is Deferred:
            return other._add(self._tensor, operator.iadd, reflected=True)
        return operator.iadd(self._tensor, other)


def _fits(x: Tensor, residual: Any, reflected: bool) -> bool:
    """Whether the sum would have the batch norm's own shape, dtype and layout."""
    return (
        is_ordinary(residual)
        and residual.shape == x.shape
        and residual.dtype is x.dtype
        and residual.device == x.device
        # A sum takes the layout of its left operand.
        and (not reflected or residual.is_contiguous(memory_format=layout_of(x)))
    )
