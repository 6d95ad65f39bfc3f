"""What batch norms tell `explain`. It cannot watch them with module hooks, since a hook prevents fusion."""

from collections.abc import Callable
from types import CodeType
from typing import NamedTuple

from torch import Tensor, nn

# The reasons for not fusing that more than one file uses.
TRACED = "the call is traced or transformed, or its input is a tensor subclass"
LEAVES_THE_MODEL = "its result leaves the model"


def cannot_follow(code: CodeType) -> str:
    return f"its result goes to code that cannot be followed, in {code.co_name}"


class Event(NamedTuple):
    """One call of a batch norm."""

    layer: nn.Module
    input: Tensor
    output: Tensor | None  # None if the layer is about to run its library's stock code
    residual: Tensor | None
    activation: str | None
    reason: str  # why no activation was fused


observers: list[Callable[[Event], None]] = []


def report(event: Event) -> None:
    for observer in observers:
        observer(event)


def report_stock(layer: nn.Module, x: Tensor, reason: str) -> None:
    """Report that our subclass of another library's layer is about to run that library's code."""
    if observers:
        report(Event(layer, x, output=None, residual=None, activation=None, reason=reason))
