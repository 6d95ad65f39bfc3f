"""Compiles Triton's launches for a GPU that is not there."""

import functools
import struct
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import CompiledKernel
from triton.runtime.cache import FileCacheManager
from triton.runtime.jit import create_function_from_signature

from ..common.errors import UsageError
from . import cache, ptx
from .compilers import Compiled
from .launches import CaughtLaunch

# The `struct` code of each of Triton's scalar types.
_FORMATS = {"i1": "B", "u1": "B", "i32": "i", "i64": "q", "u32": "I", "u64": "Q", "fp32": "f", "fp64": "d"}
_SCRATCH_POINTERS = 2  # Triton appends these to every kernel's parameters. Ours use neither.

_NOT_ASSEMBLED = b"not assembled"  # stands for the cubin in the emulator's cache

_lock = threading.Lock()  # Compiling patches Triton for all threads.
_compiled: set[Hashable] = set()  # the variants that this process has, each with its capability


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


def variant(launch: CaughtLaunch) -> tuple[Hashable, ...]:
    plan = launch.plan
    _, specialization, _ = _binder(plan.kernel)(*launch.arguments, *plan.arguments)
    return id(plan.kernel), str(specialization), plan.warps, plan.registers


class _FinalStagesCache(FileCacheManager):
    """Triton's disk cache without the intermediate code, which is large and which nothing reads."""

    _INTERMEDIATE = ".source", ".ttir", ".ttgir", ".llir"

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        return "" if filename.endswith(self._INTERMEDIATE) else super().put(data, filename, binary)

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        for name in [name for name, path in group.items() if not path]:
            del group[name]  # in place, because the compiler goes on to read each file of the group
        return super().put_group(filename, group)


@contextmanager
def _own_cache() -> Iterator[None]:
    """Keep Triton out of its usual cache, where a real launch would find cubins that are not assembled."""
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(cache.FOLDER / "triton")
        triton.knobs.cache.manager_class = _FinalStagesCache
        yield


@contextmanager
def _stopping_at_ptx(capability: int) -> Iterator[None]:
    """Make Triton compile for this capability, and skip ptxas.

    Most callers never read the machine code. For those that do, `_assemble` runs ptxas later.
    """
    with (
        _lock,
        mock.patch.object(triton.runtime.driver, "_active", _AbsentGpu(capability)),
        mock.patch.object(CUDABackend, "make_cubin", lambda *_: _NOT_ASSEMBLED),
        _own_cache(),
    ):
        yield


def _assemble(kernel: CompiledKernel) -> bytes:
    text, metadata = kernel.asm["ptx"], kernel.metadata
    backend = _backend(metadata.target.arch)
    options = backend.parse_options(metadata._asdict())
    with _lock:  # Another thread may have `make_cubin` patched out.
        return cache.built(
            "kernel.cubin",
            (text, metadata.hash),  # That hash covers the options and the compiler.
            lambda path: path.write_bytes(backend.make_cubin(text, {}, options, metadata.target.arch)),
        ).read_bytes()


@contextmanager
def reusing_ptx() -> Iterator[None]:
    """Let real launches, as under the stub driver, start from the PTX that the emulator has compiled."""
    load = CompiledKernel._init_handles

    def assemble_and_load(kernel: CompiledKernel) -> None:
        if kernel.kernel == _NOT_ASSEMBLED:
            kernel.kernel = _assemble(kernel)
        load(kernel)

    with mock.patch.object(CompiledKernel, "_init_handles", assemble_and_load), _own_cache():
        yield


def compile_launch(launch: CaughtLaunch, capability: int) -> Compiled:
    plan = launch.plan
    key = variant(launch), capability
    # Triton's cache has no lock, so the processes of a distributed test would all compile the same variant.
    turn = (
        nullcontext() if key in _compiled else cache.lock((launch.kernel, key[0][1:], capability, version()))
    )
    arguments, options = (*launch.arguments, *plan.arguments), plan.options
    with turn, _stopping_at_ptx(capability):
        kernel = plan.kernel.warmup(*arguments, grid=(plan.programs,), **options)
    _compiled.add(key)
    text = kernel.asm["ptx"]

    def parameters() -> list[bytes]:
        packed = list(_packed(tuple(kernel.src.signature.values()), arguments))
        return packed + [bytes(8)] * min(len(ptx.parameter_sizes(text)) - len(packed), _SCRATCH_POINTERS)

    return Compiled(text, kernel.metadata.shared, parameters, functools.partial(_assemble, kernel))


def _packed(kind: Any, value: Any) -> Iterator[bytes]:
    """Yield the bytes of each parameter. Tuples are flattened, and compile-time constants are left out."""
    if isinstance(kind, tuple):
        for pair in zip(kind, value, strict=True):
            yield from _packed(*pair)
    elif kind.startswith("*"):
        yield struct.pack("Q", value.data_ptr())
    elif kind != "constexpr":
        yield struct.pack(_FORMATS[kind], value)
