"""Turns a caught launch of either backend into what a GPU would be given.

`triton_compiler` and `cupy_compiler` each have the three public functions below, for their own backend.
"""

import importlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from ..common.errors import UsageError
from .launches import CaughtLaunch

H100_CAPABILITY = 90


class Compiled(NamedTuple):
    ptx: str
    shared_bytes: int  # of dynamic shared memory
    parameters: Callable[[], list[bytes]]  # returns the bytes of each of the kernel's parameters
    cubin: Callable[[], bytes]  # returns the machine code, which may have to be assembled first


def _compiler(backend: str) -> Any:
    """Import a backend's compiler only when it is needed, since a machine may have just one."""
    try:
        return importlib.import_module(f".{backend}_compiler", __package__)
    except ImportError as error:
        needs = "Triton" if backend == "triton" else "cuda-bindings and NVRTC"
        raise UsageError(
            f"compiling the {backend} kernels needs {needs}, as in torch's CUDA wheels for Linux ({error})"
        ) from error


def version(backend: str) -> str:
    """Name the compiler, on which registers, access widths and instructions depend."""
    return _compiler(backend).version()


def variant(launch: CaughtLaunch) -> Hashable:
    """Return a key that is equal for launches that run the same compiled code. It compiles nothing."""
    return _compiler(launch.backend).variant(launch)


def compile_launch(launch: CaughtLaunch, capability: int = H100_CAPABILITY) -> Compiled:
    """Compile for a GPU of this compute capability. Meta tensors will do."""
    compiled = _compiler(launch.backend).compile_launch(launch, capability)
    if f".target sm_{capability}" not in compiled.ptx:
        raise RuntimeError(f"{launch.kernel} was not compiled for sm_{capability}")
    return compiled
