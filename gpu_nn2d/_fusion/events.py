"""What norms tell `explain`. It cannot watch them with module hooks, since a hook prevents fusion."""

from collections.abc import Callable
from types import CodeType
from typing import NamedTuple

from torch import Tensor, nn

from .._backends.protocol import Backend
from .._norm_arguments import Epilogue
from .steps import Role

# The reasons for not fusing that more than one file uses.
TRACED = "the call is traced or transformed, or its input is a tensor subclass"
LEAVES_THE_MODEL = "its result leaves the model"


def cannot_follow(code: CodeType) -> str:
    return f"its result goes to code that cannot be followed, in {code.co_name}"


class Event(NamedTuple):
    """One call of a norm."""

    layer: nn.Module
    input: Tensor
    output: Tensor | None  # None if the layer is about to run its library's stock code
    residual: Tensor | None
    activation: str | None
    reason: str  # why no more was fused
    fused: tuple[str, ...] = ()  # from `fused_names`
    missed: Role | None = None  # a step that is known to come next, and that `reason` kept from being fused
    backend: Backend | None = None  # None: the last entry in the backends' log has it
    composed: tuple[str, ...] = ()  # those of `fused` for which the backend ran separate ops


def fused_names(epilogue: Epilogue[Tensor], excites: bool, pools: bool) -> tuple[str, ...]:
    """Name the steps of a call, in their order."""
    present = {
        Role.SQUEEZE_EXCITE: excites,
        Role.SCALE: epilogue.image_scale is not None,
        Role.ADD: epilogue.residual is not None,
    }
    names = [role.value for role, is_present in present.items() if is_present]
    if epilogue.activation is not None:
        names.insert(0 if epilogue.activation_first else len(names), epilogue.activation)
    return (*names, Role.MAX_POOL.value) if pools else tuple(names)


observers: list[Callable[[Event], None]] = []


def is_observers(hook: object) -> bool:
    """Whether this module hook is one by which `explain` watches the layers other than norms."""
    owner = getattr(hook, "__self__", hook)
    return any(getattr(observer, "__self__", None) is owner for observer in observers)


def report(event: Event) -> None:
    for observer in observers:
        observer(event)


def report_stock(layer: nn.Module, x: Tensor, reason: str) -> None:
    """Report that our subclass of another library's layer is about to run that library's code."""
    if observers:
        report(Event(layer, x, output=None, residual=None, activation=None, reason=reason))
