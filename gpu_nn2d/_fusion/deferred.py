"""The stand-ins that a batch norm returns when an add or an activation is about to take its result."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._backends.tracing import is_ordinary
from .._ops.layout import layout_of
from .patterns import (
    ACTIVATION_FUNCTIONS,
    ADD_FUNCTIONS,
    DROPOUT_FUNCTIONS,
    IN_PLACE_FUNCTIONS,
    TENSOR_METHODS,
    Activation,
)
from .stand_in import StandIn

# Runs the batch norm. It takes the residual, the activation, and the reason why no more was fused.
RunNorm = Callable[[Tensor | None, Activation, str], Tensor]


class Deferred(StandIn):
    """The result of a batch norm that has yet to run. It runs when the last op that it waits for arrives.

    The look-ahead has shown that only those ops receive this object. If anything else uses it all the same,
    such as a debugger or the `__add__` of an unexpected operand, the batch norm runs unfused at that moment.
    The object is in one of three states:

        waiting       `_run_norm` is set. If the add has arrived already, so is `_residual`.
        has a value   `_result` is set, because an in-place op or an inspection made the norm run.
        fused away    Neither is set. The fused op returned a new value, and this one was never stored.
    """

    __slots__ = ("_input", "_reason", "_residual", "_result", "_run_norm", "_waits_for_activation")

    def __init__(
        self,
        run: RunNorm,
        input: Tensor,
        waits_for_activation: bool,
        reason: str,
        residual: Tensor | None = None,
    ) -> None:
        self._run_norm: RunNorm | None = run
        self._input: Any = input
        self._waits_for_activation = waits_for_activation
        self._reason = reason  # why it waits for no activation
        self._residual = residual
        self._result: Tensor | None = None

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # The functions of `F` pass on `inplace`, `p` and `training` by keyword, however they were called.
        kwargs = kwargs or {}
        first = args[0] if args else None
        if type(first) is Deferred and first._run_norm is not None:
            if function in ACTIVATION_FUNCTIONS:
                activation = ACTIVATION_FUNCTIONS[function](*args[1:], **kwargs)
                if activation is not None:
                    in_place = kwargs.get("inplace") or function in IN_PLACE_FUNCTIONS
                    return first._resolve(first._residual, activation, "", in_place)
            elif function in DROPOUT_FUNCTIONS and not (kwargs["training"] and kwargs["p"]):
                return first
        if function in ADD_FUNCTIONS and len(args) == 2 and not kwargs:
            if type(first) is Deferred:
                return first._add(args[1], function, reflected=False)
            if function is not Tensor.add_ and type(args[1]) is Deferred:
                return args[1]._add(first, function, reflected=True)

        return super().__torch_function__(function, types, args, kwargs)

    def __add__(self, other: Any) -> Any:
        return self._add(other, operator.add, reflected=False)

    def __radd__(self, other: Any) -> Any:
        return self._add(other, operator.add, reflected=True)

    def __iadd__(self, other: Any) -> Any:
        return self._add(other, operator.iadd, reflected=False)

    def __getattr__(self, name: str) -> Any:
        if name not in TENSOR_METHODS:
            return super().__getattr__(name)
        return lambda *args, **kwargs: self.__torch_function__(
            TENSOR_METHODS[name], (), (self, *args), kwargs
        )

    def __repr__(self) -> str:
        """Debuggers and tracebacks print every variable, also a dead one, so that must not raise."""
        is_lost = self._run_norm is None and self._result is None
        return "<a batch norm's result, which gpu_nn2d has fused away>" if is_lost else repr(self._tensor())

    def _add(self, other: Any, function: Callable[[Any, Any], Any], reflected: bool) -> Any:
        """Handle `function(self, other)` or, if `reflected`, `function(other, self)`."""
        run, x = self._run_norm, self._input
        if run is None or self._residual is not None or not _sum_keeps_format(x, other, reflected):
            z = self._tensor("what is added differs from the result in type, shape, dtype or layout")
            return function(other, z) if reflected else function(z, other)
        in_place = function in IN_PLACE_FUNCTIONS and not reflected
        if not self._waits_for_activation:
            return self._resolve(other, None, self._reason, in_place)
        if in_place:
            self._residual = other
            return self
        self._run_norm = self._input = None  # A new stand-in, for the sum, takes over.
        return Deferred(run, x, True, self._reason, other)

    def _resolve(
        self, residual: Tensor | None, activation: Activation, reason: str, in_place: object
    ) -> Tensor:
        """Run the batch norm, and return its result.

        After an in-place op the model's variable would hold that result. So with `in_place` this object keeps
        it, for a debugger that looks.
        """
        y = self._run_norm(residual, activation, reason)  # type: ignore[misc]
        self._run_norm = self._input = self._residual = None  # An unused variable may keep this object alive.
        if in_place:
            self._result = y
        return y

    def _tensor(self, reason: str = "its result was inspected") -> Tensor:
        if self._run_norm is not None:
            return self._resolve(self._residual, None, reason, in_place=True)
        if self._result is None:
            raise RuntimeError(
                "this batch norm's result was fused into the op after it, and never stored. To see it, stop "
                "in a debugger before the batch norm runs, set a hook on the layer, or call gpu_nn2d.revert"
            )
        return self._result


class AwaitingShortcut(StandIn):
    """A batch norm's finished result, whose only use will be `result += shortcut`.

    Nothing else can see the tensor, so the sum need not be written into it. If the shortcut ends in a
    deferred batch norm, that one can therefore take this tensor as its residual. See `lookahead/shortcut.py`.
    """

    __slots__ = ("_result",)

    def __init__(self, result: Tensor) -> None:
        self._result = result

    def __iadd__(self, other: Any) -> Any:
        if type(other) is Deferred:
            return other._add(self._result, operator.iadd, reflected=True)
        return operator.iadd(self._result, other)

    def _tensor(self, reason: str = "") -> Tensor:
        return self._result


def _sum_keeps_format(x: Tensor, residual: Any, reflected: bool) -> bool:
    """Whether the sum would have the batch norm's own shape, dtype and layout."""
    return (
        is_ordinary(residual)
        and residual.shape == x.shape
        and residual.dtype is x.dtype
        and residual.device == x.device
        # A sum takes the layout of its left operand.
        and (not reflected or residual.is_contiguous(memory_format=layout_of(x)))
    )
