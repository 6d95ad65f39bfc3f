"""The stand-ins that a norm returns when ops that it can fuse are about to take its result."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._ops.staged_norm import window_of
from .patterns import (
    ACTIVATION_FUNCTIONS,
    ADD_FUNCTIONS,
    DROPOUT_FUNCTIONS,
    IN_PLACE_FUNCTIONS,
    MAX_POOL_FUNCTIONS,
    MULTIPLY_FUNCTIONS,
    PLANE_MEAN_FUNCTIONS,
    TENSOR_METHODS,
)
from .stand_in import StandIn
from .waiting import WaitingNorm

_METHODS = {**TENSOR_METHODS, "mean": Tensor.mean}


class Deferred(StandIn):
    """The result of a norm that has yet to run. It runs when the last op that it waits for arrives.

    The look-ahead has shown that only those ops receive this object. If anything else uses it all the same,
    such as a debugger or the `__add__` of an unexpected operand, the norm runs at that moment, with the
    steps that have arrived. The object is in one of three states:

        waiting       `_waiting` is set.
        has a value   `_result` is set, because an in-place op or an inspection made the norm run.
        fused away    Neither is set. An op returned a new value, and this one was never stored.
    """

    __slots__ = ("_result", "_waiting")

    def __init__(self, waiting: WaitingNorm) -> None:
        self._waiting: WaitingNorm | None = waiting
        self._result: Tensor | None = None

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # The functions of `F` pass on `inplace`, `p` and `training` by keyword, however they were called.
        kwargs = kwargs or {}
        first = args[0] if args else None
        if type(first) is Deferred and (waiting := first._waiting) is not None:
            if function in ACTIVATION_FUNCTIONS:
                if waiting.take_activation(ACTIVATION_FUNCTIONS[function](*args[1:], **kwargs)):
                    return first._go_on(waiting, kwargs.get("inplace") or function in IN_PLACE_FUNCTIONS)
            elif function in MAX_POOL_FUNCTIONS:
                if waiting.take_window(window_of(*args[1:], **kwargs)):
                    return first._go_on(waiting, in_place=False)
            elif function in PLANE_MEAN_FUNCTIONS and PLANE_MEAN_FUNCTIONS[function](*args[1:], **kwargs):
                if (means := waiting.squeeze()) is not None:
                    return means
            elif function in DROPOUT_FUNCTIONS and not (kwargs["training"] and kwargs["p"]):
                return first
        if len(args) == 2 and not kwargs and (function in ADD_FUNCTIONS or function in MULTIPLY_FUNCTIONS):
            handle = Deferred._add if function in ADD_FUNCTIONS else Deferred._multiply
            if type(first) is Deferred:
                return handle(first, args[1], function, reflected=False)
            if function is not Tensor.add_ and type(args[1]) is Deferred:
                return handle(args[1], first, function, reflected=True)

        return super().__torch_function__(function, types, args, kwargs)

    def __add__(self, other: Any) -> Any:
        return self._add(other, operator.add, reflected=False)

    def __radd__(self, other: Any) -> Any:
        return self._add(other, operator.add, reflected=True)

    def __iadd__(self, other: Any) -> Any:
        return self._add(other, operator.iadd, reflected=False)

    def __mul__(self, other: Any) -> Any:
        return self._multiply(other, operator.mul, reflected=False)

    # Drop path asks these five of its input, to draw its noise. None of them needs the values.

    @property
    def shape(self) -> torch.Size:
        return self._like().shape

    @property
    def ndim(self) -> int:
        return self._like().ndim

    @property
    def device(self) -> torch.device:
        return self._like().device

    @property
    def dtype(self) -> torch.dtype:
        return self._tensor().dtype if self._waiting is None else self._waiting.norm.dtype

    def new_empty(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._like().new_empty(*args, **{"dtype": self.dtype, **kwargs})

    def _like(self) -> Tensor:
        return self._tensor() if self._waiting is None else self._waiting.norm.x

    def __getattr__(self, name: str) -> Any:
        if name not in _METHODS:
            return super().__getattr__(name)
        return lambda *args, **kwargs: self.__torch_function__(_METHODS[name], (), (self, *args), kwargs)

    def __repr__(self) -> str:
        """Debuggers and tracebacks print every variable, also a dead one, so that must not raise."""
        is_lost = self._waiting is None and self._result is None
        return "<a norm's result, which gpu_nn2d has fused away>" if is_lost else repr(self._tensor())

    def _add(self, other: Any, function: Callable[[Any, Any], Any], reflected: bool) -> Any:
        """Handle `function(self, other)` or, if `reflected`, `function(other, self)`."""
        waiting = self._waiting
        if waiting is not None and waiting.take_residual(other, is_left_operand=reflected):
            return self._go_on(waiting, in_place=function in IN_PLACE_FUNCTIONS and not reflected)
        z = self._tensor("what is added differs from the result in type, shape, dtype or layout")
        return function(other, z) if reflected else function(z, other)

    def _multiply(self, other: Any, function: Callable[[Any, Any], Any], reflected: bool) -> Any:
        """As `_add`."""
        waiting = self._waiting
        if waiting is not None and waiting.take_factor(other):
            return self._go_on(waiting, in_place=False)
        z = self._tensor("what multiplies the result is not a factor of its dtype for each image or plane")
        return function(other, z) if reflected else function(z, other)

    def _go_on(self, waiting: WaitingNorm, in_place: object) -> Any:
        """Return the value of an op that the norm has just taken: a stand-in, or else the result.

        After an in-place op the model's variable would hold that value. So with `in_place` this object goes
        on standing for it.
        """
        if waiting.expects is not None:
            if in_place:
                return self
            self._waiting = None  # An unused variable may keep this object alive.
            return Deferred(waiting)
        y = waiting.run()
        self._waiting = None
        if in_place:
            self._result = y
        return AwaitingShortcut(y) if waiting.decision.awaits_shortcut else y

    def _tensor(self, reason: str = "its result was inspected") -> Tensor:
        if self._waiting is not None:
            self._result = self._waiting.run(refusal=reason)
            self._waiting = None
        if self._result is None:
            raise RuntimeError(
                "this norm's result was fused into the op after it, and never stored. To see it, stop "
                "in a debugger before the norm runs, set a hook on the layer, or call gpu_nn2d.revert"
            )
        return self._result


class AwaitingShortcut(StandIn):
    """A norm's finished result, whose only use will be `result += shortcut`.

    Nothing else can see the tensor, so the sum need not be written into it. If the shortcut ends in a
    deferred norm, that one can therefore take this tensor as its residual. See `lookahead/shortcut.py`.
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
