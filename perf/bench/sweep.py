"""Times the Triton kernels under other values of their tuning constants.

A *setting* multiplies one constant, as in `planning.TILE_ELEMENTS*0.5`. Each setting is a contender.
"""

import functools
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

from gpu_nn2d import triton_kernels
from gpu_nn2d._ops import prepared
from gpu_nn2d._schedule import Schedule
from gpu_nn2d.triton_kernels import planning

from ..common.errors import UsageError
from .cases import LayerBenchCase
from .clock import Clock
from .measure import Contender, InputPool

_WARPS = "warps"  # This setting is no constant. It multiplies the warps of every launch.
DEFAULT_SETTINGS = tuple(
    f"{name}*{factor}"
    for name in ("planning.TILE_ELEMENTS", "planning.RESIDENT_WARPS", _WARPS)
    for factor in (0.5, 2)
)


class _Setting(NamedTuple):
    module: ModuleType | None  # the module that defines the constant; None for the warps
    name: str
    factor: float


def _modules() -> dict[str, ModuleType]:
    """Return the loaded modules of the Triton backend, by their names within it."""
    prefix = f"{triton_kernels.__name__}."
    return {
        name.removeprefix(prefix): module for name, module in sys.modules.items() if name.startswith(prefix)
    }


def parse(setting: str) -> _Setting:
    """Split `module.CONSTANT*factor` or `warps*factor`."""
    target, _, number = setting.partition("*")
    try:
        factor = float(number)
    except ValueError:
        factor = 0
    if not 0 < factor < float("inf"):
        raise UsageError(
            f"a sweep setting is a name times a positive number, like 'warps*2', not {setting!r}"
        )
    home, _, name = target.rpartition(".")
    module = _modules().get(home)
    if target != _WARPS and type(getattr(module, name, None)) is not int:
        raise UsageError(f"{target!r} is neither 'warps' nor an integer constant in triton_kernels")
    return _Setting(module, name, factor)


@contextmanager
def tuned(setting: str) -> Iterator[None]:
    """Plan and launch under one setting."""
    home, name, factor = parse(setting)
    launch = Schedule.launch

    def with_other_warps(schedule: Schedule, plan: planning.Launch, *arguments: Any) -> None:
        launch(schedule, plan._replace(warps=min(max(int(plan.warps * factor), 1), 32)), *arguments)

    with ExitStack() as stack:
        stack.callback(prepared.forget)
        if home is None:
            stack.enter_context(mock.patch.object(Schedule, "launch", with_other_warps))
        else:
            value = getattr(home, name)
            for module in _modules().values():  # Other modules may have imported a public constant by name.
                if module is home or (not name.startswith("_") and vars(module).get(name) == value):
                    stack.enter_context(mock.patch.object(module, name, max(int(value * factor), 1)))
        prepared.forget()
        yield


@dataclass
class SweepBenchCase(LayerBenchCase):
    settings: Sequence[str] = DEFAULT_SETTINGS
    kind = "sweep"

    def names(self) -> list[str]:
        return ["triton", *self.settings]

    def build(self, names: Sequence[str], clock: Clock) -> tuple[list[Contender], InputPool]:
        (default,), pool = super().build(["triton"], clock)
        return [
            default
            if name == "triton"
            else replace(default, name=name, tuning=functools.partial(tuned, name))
            for name in names
        ], pool
