"""Catches a backend's launches. This is the one file of the emulator that patches gpu_nn2d."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple
from unittest import mock

from torch import Tensor

import gpu_nn2d
from gpu_nn2d._backends import choice


class Launch(NamedTuple):
    """What a launcher asks of the GPU."""

    backend: str
    plan: Any  # the backend's own `Launch`
    arguments: tuple[Any, ...]  # Triton: the kernel's first arguments. CuPy: its tensors, then its scalars.
    kernel: str  # such as "batch_norm.moments" or "softmax_forward"
    blocks: int
    threads: int  # of a block

    @property
    def tensors(self) -> list[Tensor]:
        return [argument for argument in self.arguments if isinstance(argument, Tensor)]


def _from_triton(plan: Any, index: int, *arguments: Any) -> Launch:
    op = plan.kernel.module.removeprefix("gpu_nn2d.triton_kernels.").split(".")[0]
    name = f"{op}.{plan.kernel.__name__.removesuffix('_kernel')}"
    return Launch("triton", plan, arguments, name, plan.programs, 32 * plan.warps)


def _from_cupy(device: Any, plan: Any, tensors: Sequence[Any], scalars: Sequence[float] = ()) -> Launch:
    name = plan.kernel.name.split("<")[0]
    return Launch("cupy", plan, (*tensors, *map(float, scalars)), name, plan.grid, plan.block)


class _Backend(NamedTuple):
    package: str  # the launchers
    device_module: str  # within it, the module that has `describe` and `launch`
    plan_module: str  # and the one that has `H100`
    describe_launch: Callable[..., Launch]
    small_device: dict[str, int]  # how it differs from the H100


_BACKENDS = {
    "triton": _Backend(
        "gpu_nn2d.triton_kernels", "device", "device", _from_triton, {"processors": 1, "large_bytes": 0}
    ),
    "cupy": _Backend(
        "gpu_nn2d._cupy_kernels", "runtime", "plan", _from_cupy, {"tile_bytes": 4096, "small_bytes": 0}
    ),
}


def _module(backend: str, name: str) -> Any:
    return importlib.import_module(f"{_BACKENDS[backend].package}.{name}")


def h100(backend: str) -> Any:
    """Return the backend's description of an H100."""
    return _module(backend, _BACKENDS[backend].plan_module).H100


def small_device(backend: str) -> Any:
    """Return a GPU so small that tiny tensors get the split and looped plans of large ones."""
    return h100(backend)._replace(**_BACKENDS[backend].small_device)


def _device_module(backend: str) -> Any:
    return _module(backend, _BACKENDS[backend].device_module)


def _planning_for(backend: str, gpu: Any) -> Any:
    return mock.patch.object(_device_module(backend), "describe", lambda device: gpu)


@contextmanager
def stubbed(backend: str, launch: Callable[..., None], gpu: Any = None) -> Iterator[None]:
    """Select `backend` for tensors on any device, with `launch` in place of its own launch function.

    Plans are made for `gpu`, by default an H100.
    """
    launchers = importlib.import_module(_BACKENDS[backend].package)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(choice.LOADERS, {backend: lambda device: launchers}))
        choice.resolve.cache_clear()
        stack.callback(choice.resolve.cache_clear)
        stack.enter_context(_planning_for(backend, gpu or h100(backend)))
        stack.enter_context(mock.patch.object(_device_module(backend), "launch", launch))
        stack.enter_context(gpu_nn2d.use_backend(backend))
        yield


@contextmanager
def diverted(backend: str, handle: Callable[[Launch], None], gpu: Any = None) -> Iterator[None]:
    """As `stubbed`, but `handle` gets each launch in the form that both backends share."""
    describe = _BACKENDS[backend].describe_launch
    with stubbed(backend, lambda *arguments: handle(describe(*arguments)), gpu):
        yield


@contextmanager
def collecting(backend: str, gpu: Any = None) -> Iterator[list[Launch]]:
    """Collect the launches in the block, and run none. On meta tensors, that shows plans of any size."""
    launches: list[Launch] = []
    with diverted(backend, launches.append, gpu):
        yield launches


@contextmanager
def observed(backend: str, observe: Callable[[Launch], None], gpu: Any = None) -> Iterator[None]:
    """Show `observe` each launch on its way to a real driver. Plans are made for `gpu`, if one is given."""
    module, describe = _device_module(backend), _BACKENDS[backend].describe_launch
    real_launch = module.launch

    def launch(*arguments: Any) -> None:
        observe(describe(*arguments))
        real_launch(*arguments)

    with mock.patch.object(module, "launch", launch), _planning_for(backend, gpu) if gpu else nullcontext():
        yield
