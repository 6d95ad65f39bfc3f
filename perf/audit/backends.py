"""Runs each backend's launchers for an H100 that is not there, and collects what they would launch."""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

from gpu_nn2d import _cupy_kernels, triton_kernels
from gpu_nn2d._backends import choice
from gpu_nn2d._cupy_kernels import plan as cupy_plan
from gpu_nn2d._cupy_kernels import runtime
from gpu_nn2d.triton_kernels import device

from .. import triton_compile
from ..errors import UsageError


class Call(NamedTuple):
    """A launch that did not happen."""

    kernel: str
    variant: Hashable  # equal for calls that share machine code
    programs: int
    threads: int  # of a program
    tensors: list[Tensor]
    compile: Callable[[], bytes]  # returns the cubin for sm_90


@functools.cache
def _binder(kernel: Any) -> Any:
    """Return the function with which Triton decides whether arguments need a new compilation."""
    if not isinstance(kernel, triton.JITFunction):
        raise UsageError(f"{kernel} is not a plain Triton kernel: it is autotuned, or interpreted")
    backend = make_backend(GPUTarget("cuda", 90, 32))
    return create_function_from_signature(kernel.signature, kernel.params, backend)


def _triton_call(plan: device.Launch, index: int, *arguments: Any) -> Call:
    _, specialization, _ = _binder(plan.kernel)(*arguments, *plan.arguments)
    module = plan.kernel.module.removeprefix(f"{triton_kernels.__name__}.").split(".")[0]
    return Call(
        f"{module}.{plan.kernel.__name__.removesuffix('_kernel')}",
        (id(plan.kernel), str(specialization), plan.warps, plan.registers),
        plan.programs,
        32 * plan.warps,
        [argument for argument in arguments if isinstance(argument, Tensor)],
        lambda: triton_compile.compile_launch(plan, arguments).kernel.asm["cubin"],
    )


def _cupy_call(_: object, plan: cupy_plan.Launch, tensors: Any, scalars: Any = ()) -> Call:
    from ..cuda_compile import compile_kernel

    present = [tensor for tensor in tensors if tensor is not None]
    name = plan.kernel.name.split("<")[0]
    return Call(name, plan.kernel, plan.grid, plan.block, present, lambda: compile_kernel(plan.kernel).cubin)


def compiler(backend: str) -> str:
    """Name the compiler, on which registers, access widths and instructions depend."""
    if backend == "triton":
        return f"triton {triton.__version__}"
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise UsageError(f"the CuPy kernels need NVRTC and cuda-bindings to compile ({error})") from error
    return f"nvrtc {major}.{minor}"


@contextmanager
def stubbed(backend: str, launch: Callable[..., None]) -> Iterator[None]:
    """Send calls on any device to this backend's launchers, with `launch` in place of the real launch."""
    chosen = choice.Backend(backend, triton_kernels if backend == "triton" else _cupy_kernels)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(choice, "resolve", functools.cache(lambda *_: chosen)))
        stack.enter_context(mock.patch.object(runtime, "describe", functools.cache(lambda _: cupy_plan.H100)))
        stack.enter_context(mock.patch.object(device if backend == "triton" else runtime, "launch", launch))
        yield


@contextmanager
def collecting(backend: str) -> Iterator[list[Call]]:
    calls: list[Call] = []
    describe: Callable[..., Call] = _triton_call if backend == "triton" else _cupy_call
    with stubbed(backend, lambda *arguments: calls.append(describe(*arguments))):
        yield calls
