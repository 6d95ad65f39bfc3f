"""Catches a backend's launches. This is the only file of the emulator that patches gpu_nn2d.

A backend's `bind` turns each launch of a schedule into the steps that call the driver. The contexts here
replace `bind`, so that a launch goes to a function of the caller's instead, or to both.
"""

import functools
import importlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple
from unittest import mock

from torch import Tensor

import gpu_nn2d
from gpu_nn2d import _gpu
from gpu_nn2d._backends import choice
from gpu_nn2d._gpu import H100, Gpu
from gpu_nn2d._ops import prepared
from gpu_nn2d._schedule import BoundStep, Schedule, TensorStep, Upcoming


class CaughtLaunch(NamedTuple):
    """One launch of either backend, with its arguments, as it would have gone to the driver."""

    backend: str
    plan: Any  # the backend's own `Launch`
    arguments: tuple[Any, ...]  # the kernel's tensors, with None for absent ones, and then its scalars
    kernel: str  # such as "batch_norm.moments" or "softmax_forward"
    blocks: int
    threads: int  # of a block

    @property
    def tensors(self) -> list[Tensor]:
        return [argument for argument in self.arguments if isinstance(argument, Tensor)]


def _from_triton(plan: Any, *arguments: Any) -> CaughtLaunch:
    op = plan.kernel.module.removeprefix("gpu_nn2d.triton_kernels.").split(".")[0]
    name = f"{op}.{plan.kernel.__name__.removesuffix('_kernel')}"
    return CaughtLaunch("triton", plan, arguments, name, plan.programs, 32 * plan.warps)


def _from_cupy(plan: Any, *arguments: Any) -> CaughtLaunch:
    name = plan.kernel.name.split("<")[0]
    return CaughtLaunch("cupy", plan, arguments, name, plan.grid, plan.block)


class _Backend(NamedTuple):
    package: str  # the one that has the backend's `bind`
    catch: Callable[..., CaughtLaunch]
    small_gpu: Gpu  # see `small_device`


_BACKENDS = {
    "triton": _Backend(
        "gpu_nn2d.triton_kernels", _from_triton, H100._replace(sm_count=1, saturation_bytes=0)
    ),
    "cupy": _Backend(
        "gpu_nn2d._cupy_kernels", _from_cupy, H100._replace(block_shared_bytes=4096, saturation_bytes=0)
    ),
}


def small_device(backend: str) -> Gpu:
    """Return a GPU so small that tiny tensors get the split and looped plans of large ones."""
    return _BACKENDS[backend].small_gpu


@contextmanager
def _intercepted(
    backend: str, handle: Callable[[CaughtLaunch], None], gpu: Gpu | None, launching: bool
) -> Iterator[None]:
    """Give each launch to `handle` and then, if `launching`, to the driver."""
    parts = _BACKENDS[backend]
    kernels: Any = importlib.import_module(parts.package)
    real_bind = kernels.bind

    def show(plan: Any, *arguments: Any) -> None:
        handle(parts.catch(plan, *arguments))

    def bind(schedule: Schedule, upcoming: Upcoming) -> list[list[BoundStep]]:
        planned = schedule.launches
        real = real_bind(schedule, upcoming) if launching else [()] * len(planned)
        return [
            [TensorStep(functools.partial(show, step.plan), step.arguments), *steps]
            for step, steps in zip(planned, real, strict=True)
        ]

    # Prepared calls keep their bound steps. So they are forgotten on the way in, to be bound again with the
    # patch, and on the way out, to be bound again without it.
    planning = mock.patch.object(_gpu, "describe", lambda device: gpu)
    with mock.patch.object(kernels, "bind", bind), planning if gpu else nullcontext():
        prepared.forget()
        try:
            yield
        finally:
            prepared.forget()


@contextmanager
def diverted(backend: str, handle: Callable[[CaughtLaunch], None], gpu: Gpu | None = None) -> Iterator[None]:
    """Select `backend` for tensors on any device, and give its launches to `handle` in place of a driver.

    Plans are made for `gpu`, by default an H100.
    """
    kernels = importlib.import_module(_BACKENDS[backend].package)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(choice.LOADERS, {backend: lambda device: kernels}))
        choice.resolve.cache_clear()
        stack.callback(choice.resolve.cache_clear)
        stack.enter_context(_intercepted(backend, handle, gpu or H100, launching=False))
        stack.enter_context(gpu_nn2d.use_backend(backend))
        yield


@contextmanager
def collecting(backend: str, gpu: Gpu | None = None) -> Iterator[list[CaughtLaunch]]:
    """Collect the launches made in this context, and run none. With meta tensors, any size is cheap."""
    launches: list[CaughtLaunch] = []
    with diverted(backend, launches.append, gpu):
        yield launches


@contextmanager
def observed(backend: str, observe: Callable[[CaughtLaunch], None], gpu: Gpu | None = None) -> Iterator[None]:
    """Show `observe` each launch on its way to a real driver. Plans are made for `gpu`, if one is given."""
    with _intercepted(backend, observe, gpu, launching=True):
        yield
