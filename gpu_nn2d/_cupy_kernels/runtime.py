"""Compiles a schedule's kernels, and launches them."""

import array
import functools
import struct
from typing import Any

import torch

from .._gpu import query
from .._schedule import STREAM, Buffer, KernelStep, PointerStep, Schedule, Upcoming
from .._threads import warm_in_parallel
from . import source
from .source import Kernel

_DEFAULT_SHARED_BYTES = 48 * 1024  # A kernel must ask before it takes more.
_POINTER_BYTES = 8

_functions: dict[tuple[Kernel, torch.device], Any] = {}


def bind(schedule: Schedule, upcoming: Upcoming) -> list[list[PointerStep]]:
    """Compile the schedule's kernels, and return a step that runs each launch. See `Kernels.bind`."""
    device, steps = schedule.device, schedule.launches

    def missing(steps: list[KernelStep]) -> set[Kernel]:
        return {step.plan.kernel for step in steps if (step.plan.kernel, device) not in _functions}

    with torch.cuda.device(device):
        new = missing(steps)
        if new and not torch.cuda.is_current_stream_capturing():  # Other threads could upset a capture.
            expected = missing(upcoming().launches) if upcoming else set()
            warm_in_parallel(functools.partial(_compile, device), new | expected)
    for kernel in missing(steps):
        _compile(device, kernel)
    return [[_direct_launch(step, _functions[step.plan.kernel, device], device.index)] for step in steps]


def _compile(device: torch.device, kernel: Kernel) -> None:
    """Compile a kernel, or load it from CuPy's disk cache."""
    import cupy

    with torch.cuda.device(device):
        module = cupy.RawModule(
            code=source.read(kernel.file), options=source.OPTIONS, name_expressions=(kernel.name,)
        )
        function = module.get_function(kernel.name)
        block_shared_bytes = query(device).block_shared_bytes
        if block_shared_bytes > _DEFAULT_SHARED_BYTES:
            function.max_dynamic_shared_size_bytes = block_shared_bytes
        # `function` stands for the kernel on any device. `function.kernel` is its code on the current one.
        _functions[kernel, device] = function.kernel


def _direct_launch(step: KernelStep, function: Any, device_index: int) -> PointerStep:
    """Launch through CuPy's binding of `cuLaunchKernel`, in a fifth of the time of a `RawKernel` call.

    The driver takes an array with a pointer to each parameter. Our kernels have one parameter, a struct, so
    one buffer holds both that array and the struct:

        [address of the struct][pointers, doubles][the plan's integers]

    The integers are written once, into a template. Each launch copies the template, and fills in the rest.
    """
    from cupy import cuda

    plan, handle = step.plan, function.ptr
    grid, block, shared_bytes = plan.grid, plan.block, plan.shared_bytes
    codes = ("Q" if value is None or isinstance(value, Buffer) else "d" for value in step.arguments)
    head = struct.Struct("Q" + "".join(codes))
    template = array.array("Q", bytes(head.size) + plan.integers)
    fill, has_context, launch_kernel = head.pack_into, cuda.driver.ctxGetCurrent, cuda.driver.launchKernel

    def launch(stream: int, *values: Any) -> None:
        parameters = template[:]  # A copy, since other threads may be making the same launch.
        address = parameters.buffer_info()[0]
        fill(parameters, 0, address + _POINTER_BYTES, *values)
        if not has_context():  # A new thread has none until it calls the runtime.
            cuda.Device(device_index).use()
        # The grid's and the block's three dimensions follow the handle. The last argument, `extra`, is null.
        launch_kernel(handle, grid, 1, 1, block, 1, 1, shared_bytes, stream, address, 0)

    arguments = (0 if value is None else value for value in step.arguments)  # An absent tensor is null.
    return PointerStep(launch, (STREAM, *arguments), function)
