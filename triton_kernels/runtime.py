"""Compiles a schedule's kernels, and launches them.

Triton compiles a *variant* of a kernel for each combination of dtypes, alignments and constants. There are
two ways to launch one:

    ordinary    `kernel[grid](...)`, which inspects every argument to find the variant, on every call
    direct      a call of the variant's own C launcher, which `bind` has looked up once

A schedule's arguments always select the same variant, so it can use the direct launch. That sends the driver
the same bytes in a tenth of the time. The ordinary one remains for the interpreter, for profilers, and for
versions of Triton whose launcher is unknown.
"""

import copy
import functools
import gc
import inspect
import sys
import threading
import warnings
from collections.abc import Hashable
from typing import Any

import torch
import triton
from triton import knobs

from .._schedule import (
    STREAM,
    BoundStep,
    Buffer,
    ConditionalStep,
    KernelStep,
    PointerStep,
    Schedule,
    TensorStep,
    Upcoming,
    Variable,
)
from .._threads import warm_in_parallel
from .planning import Launch

# The parameters of the launchers that `_direct_launch` suits: Triton 3.6's, and those of 3.7 to 3.9.
_KNOWN_LAUNCHERS = (
    "self gridX gridY gridZ stream function args",
    "self gridX gridY gridZ stream function kernel_metadata launch_metadata launch_enter_hook "
    "launch_exit_hook args",
)

_lock = threading.Lock()  # A kernel that one thread is loading must not be used by another.
_compiled: set[Hashable] = set()  # the `_variant_key` of each compiled variant


def settle_cache_keys() -> None:
    """Hash every kernel now, in a fixed order. It takes about a tenth of a second.

    Under Triton 3.6 a kernel's key in the disk cache depends on which of its helpers were hashed before it.
    A process that ran its layers in another order would compile them all over again.
    """
    for name in sorted(name for name in tuple(sys.modules) if name.startswith(f"{__package__}.")):
        for value in vars(sys.modules[name]).values():
            if isinstance(value, triton.JITFunction):
                _ = value.cache_key


def bind(schedule: Schedule, upcoming: Upcoming) -> list[list[BoundStep]]:
    """See `Kernels.bind`."""
    steps = schedule.launches
    if not (steps and _can_launch_directly(steps[0].plan)):
        return [[_ordinary_launch(step)] for step in steps]
    with _lock, torch.cuda.device(schedule.device):
        new = _new_variants(schedule)
        if new and not torch.cuda.is_current_stream_capturing():  # Other threads could upset a capture.
            _compile_in_parallel(new | (_new_variants(upcoming()) if upcoming else {}), schedule.device)
        return [[_direct_launch(step, _load_variant(step))] for step in steps]


def _ordinary_launch(step: KernelStep) -> TensorStep:
    return TensorStep(functools.partial(_launch, step.plan), step.arguments)


def _launch(plan: Launch, *arguments: Any) -> None:
    plan.kernel[(plan.programs,)](*arguments, *plan.arguments, **plan.options)


def _can_launch_directly(plan: Launch) -> bool:
    return (
        isinstance(plan.kernel, triton.JITFunction)  # and not interpreted
        and not knobs.compilation.instrumentation_mode  # A profiler's variants must not outlast it.
        and _is_known(getattr(triton.runtime.driver.active, "launcher_cls", object))
    )


@functools.cache
def _is_known(launcher: type) -> bool:
    parameters = " ".join(inspect.signature(launcher.__call__).parameters)
    return launcher.__name__ == "CudaLauncher" and parameters in _KNOWN_LAUNCHERS


class _FakeTensor:
    """As much of a tensor as Triton reads to choose a variant."""

    def __init__(self, buffer: Buffer) -> None:
        self.dtype = buffer.dtype
        self.data_ptr = lambda: 0 if buffer.aligned else buffer.itemsize


def _load_variant(step: KernelStep) -> Any:
    """Return the variant that Triton would run on the current device, compiled and loaded."""

    def example(argument: Any) -> Any:
        if isinstance(argument, Buffer):
            return _FakeTensor(argument)
        return 0.0 if isinstance(argument, Variable) else argument  # Only floats may be variables.

    plan = step.plan
    arguments = *map(example, step.arguments), *plan.arguments
    kernel = plan.kernel.warmup(*arguments, grid=(plan.programs,), **plan.options)
    _ = kernel.run  # Reading it loads the code and, under Triton 3.6, runs gcc for the launcher.
    return kernel


def _variant_key(step: KernelStep, device: torch.device) -> Hashable:
    """Tell variants apart. This only decides when to start compiler threads, so it need not be exact."""
    plan = step.plan
    pointers = [
        (value.dtype, value.aligned) if isinstance(value, Buffer) else value is None
        for value in step.arguments
    ]
    arguments = zip(plan.kernel.params, (*step.arguments, *plan.arguments), strict=True)
    constants = [value for parameter, value in arguments if parameter.is_constexpr]
    return device, plan.kernel, plan.warps, plan.registers, *pointers, *constants


def _new_variants(schedule: Schedule) -> dict[Hashable, KernelStep]:
    keyed = {_variant_key(step, schedule.device): step for step in schedule.launches}
    return {key: step for key, step in keyed.items() if key not in _compiled}


def _compile_in_parallel(variants: dict[Hashable, KernelStep], device: torch.device) -> None:
    def build(step: KernelStep) -> None:
        with torch.cuda.device(device):
            _load_variant(step)

    # Triton parses with `ast`. Up to Python 3.11.7, that fails if a garbage collection in the middle of a
    # parse lets another thread start one.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with warnings.catch_warnings():  # Triton 3.6 edits the filters, and its threads would leave them so.
            warm_in_parallel(build, variants.values())
    finally:
        if was_collecting:
            gc.enable()
    _compiled.update(variants)


def _direct_launch(step: KernelStep, kernel: Any) -> BoundStep:
    """Return a step that calls the kernel's C launcher.

    The C launcher's parameters differ between versions of Triton. Its Python wrapper only allocates any
    scratch and arranges the arguments, so we let the wrapper show us the arrangement. It is called once here,
    with buffers in place of tensors and a recorder in place of the C launcher. Under Triton 3.8 it records
    `(programs, 1, 1, STREAM, ..., (x, y, sizes))`. The runner later fills in the stream and the addresses.
    """
    launcher, plan = kernel.run, step.plan
    if launcher.global_scratch_size or launcher.profile_scratch_size:
        return _ordinary_launch(step)
    recorded: list[tuple[Any, ...]] = []
    rehearsal = copy.copy(launcher)
    rehearsal.launch = lambda *arguments: recorded.append(arguments)
    grid, no_hooks = (plan.programs, 1, 1), (None, None, None)
    rehearsal(
        *grid,
        STREAM,
        kernel.function,
        kernel.packed_metadata,
        *no_hooks,
        *step.arguments,
        *_unnamed(plan.arguments),
    )
    (arguments,) = recorded
    return ConditionalStep(
        _is_hooked, then=_ordinary_launch(step), otherwise=PointerStep(launcher.launch, arguments, kernel)
    )


def _unnamed(value: Any) -> Any:
    """Turn named tuples into plain ones. The C launcher would copy each named one at every launch."""
    return tuple(map(_unnamed, value)) if isinstance(value, tuple) else value


def _is_hooked() -> object:
    """Return something true if a profiler watches launches."""
    runtime = knobs.runtime
    try:
        return runtime.launch_enter_hook.calls or runtime.launch_exit_hook.calls
    except AttributeError:  # A chain of hooks has been replaced, by one function or by None.
        return any(
            getattr(hook, "calls", hook) for hook in (runtime.launch_enter_hook, runtime.launch_exit_hook)
        )
