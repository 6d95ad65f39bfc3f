"""Compiles Triton's launches for a GPU that is not there."""

import functools
import struct
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.jit import create_function_from_signature

from ..common.errors import UsageError
from . import cache, ptx
from .compilers import Compiled
from .launches import CaughtLaunch

# The `struct` code of each of Triton's scalar types.
_FORMATS = {"i1": "B", "u1": "B", "i32": "i", "i64": "q", "u32": "I", "u64": "Q", "fp32": "f", "fp64": "d"}
_SCRATCH_POINTERS = 2  # Triton appends these to every kernel's parameters. Ours use neither.

_lock = threading.Lock()  # Compiling patches Triton for all threads.


class _AbsentGpu:
    """Stands in for Triton's driver, with only the methods that compiling calls."""

    def __init__(self, capability: int) -> None:
        self.capability = capability

    def get_current_device(self) -> str:
        return f"sm_{self.capability}"  # Triton keeps one target for each device.

    def get_current_stream(self, index: object) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)


def version() -> str:
    return f"triton {triton.__version__}"


@functools.cache
def _backend(capability: int) -> Any:
    return CUDABackend(_AbsentGpu(capability).get_current_target())


@functools.cache
def _binder(kernel: Any) -> Any:
    """Return the function with which Triton decides whether arguments need a new compilation."""
    if not isinstance(kernel, triton.JITFunction):
        raise UsageError(f"{kernel} cannot be compiled: it is autotuned, or TRITON_INTERPRET is set")
    return create_function_from_signature(kernel.signature, kernel.params, _backend(90))


def variant(launch: CaughtLaunch) -> Hashable:
    plan = launch.plan
    _, specialization, _ = _binder(plan.kernel)(*launch.arguments, *plan.arguments)
    return id(plan.kernel), str(specialization), plan.warps, plan.registers


@contextmanager
def _stopping_at_ptx(capability: int) -> Iterator[None]:
    """Make Triton compile for this capability, and skip ptxas.

    Most callers never read the machine code. For those that do, `assemble` runs ptxas later.
    """
    with (
        _lock,
        mock.patch.object(triton.runtime.driver, "_active", _AbsentGpu(capability)),
        mock.patch.object(CUDABackend, "make_cubin", lambda *_: b"not assembled"),
        triton.knobs.cache.scope(),
    ):
        triton.knobs.cache.dir = str(cache.FOLDER / "triton")  # A real launch must never find these stubs.
        yield


def compile_launch(launch: CaughtLaunch, capability: int) -> Compiled:
    plan = launch.plan
    _binder(plan.kernel)  # raises unless it can be compiled
    arguments, options = (*launch.arguments, *plan.arguments), plan.options
    with _stopping_at_ptx(capability):
        kernel = plan.kernel.warmup(*arguments, grid=(plan.programs,), **options)
    text = kernel.asm["ptx"]

    def assemble() -> bytes:
        backend = _backend(capability)
        with _lock:  # Another thread may have `make_cubin` patched out.
            return cache.built(
                "kernel.cubin",
                (text, options, version(), backend.hash()),
                lambda path: path.write_bytes(
                    backend.make_cubin(text, {}, backend.parse_options(dict(options)), capability)
                ),
            ).read_bytes()

    def parameters() -> list[bytes]:
        packed = list(_packed(tuple(kernel.src.signature.values()), arguments))
        return packed + [bytes(8)] * min(len(ptx.parameter_sizes(text)) - len(packed), _SCRATCH_POINTERS)

    return Compiled(text, kernel.metadata.shared, parameters, assemble)


def _packed(kind: Any, value: Any) -> Iterator[bytes]:
    """Yield the bytes of each parameter. Tuples are flattened, and compile-time constants are left out."""
    if isinstance(kind, tuple):
        for pair in zip(kind, value, strict=True):
            yield from _packed(*pair)
    elif kind.startswith("*"):
        yield struct.pack("Q", value.data_ptr())
    elif kind != "constexpr":
        yield struct.pack(_FORMATS[kind], value)
