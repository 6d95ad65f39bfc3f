"""Compiles the CuPy backend's launches with NVRTC, as CuPy would, but with no GPU, driver or CuPy."""

import functools
import pickle
import struct
from collections.abc import Hashable
from typing import Any

from cuda.bindings import nvrtc

from gpu_nn2d._cupy_kernels import source
from gpu_nn2d._cupy_kernels.source import Kernel

from ..common.errors import UsageError
from . import cache
from .compilers import Compiled
from .launches import CaughtLaunch

_ADDED_BY_CUPY = ("-ftz=true", "--device-as-default-execution-space")


def version() -> str:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise UsageError(f"compiling the cupy kernels needs NVRTC ({error})") from error
    return f"nvrtc {major}.{minor}"


def variant(launch: CaughtLaunch) -> Hashable:
    return launch.plan.kernel


def compile_launch(launch: CaughtLaunch, capability: int) -> Compiled:
    ptx, cubin = compile_kernel(launch.plan.kernel, capability)

    def parameters() -> list[bytes]:
        # A kernel takes one struct: 8 bytes for each pointer or float, and then the plan's packed integers.
        fields = map(_field, launch.arguments)

        return [b"".join(fields) + launch.plan.integers]

    return Compiled(ptx, launch.plan.shared_bytes, parameters, lambda: cubin)


def _field(argument: Any) -> bytes:
    if isinstance(argument, float):
        return struct.pack("d", argument)
    return struct.pack("Q", 0 if argument is None else argument.data_ptr())


def compile_kernel(kernel: Kernel, capability: int) -> tuple[str, bytes]:
    """Return the PTX and the cubin of one instantiation."""
    options = *source.OPTIONS, *_ADDED_BY_CUPY, f"-arch=sm_{capability}"
    return _cached(source.read(kernel.file), kernel, options)


@functools.cache
def _cached(code: str, kernel: Kernel, options: tuple[str, ...]) -> tuple[str, bytes]:
    path = cache.built(
        "nvrtc.pickle",
        (code, kernel, options, version()),
        lambda path: path.write_bytes(pickle.dumps(_compile(code, kernel, options))),
    )
    return pickle.loads(path.read_bytes())


def _compile(code: str, kernel: Kernel, options: tuple[str, ...]) -> tuple[str, bytes]:
    program = _checked(nvrtc.nvrtcCreateProgram(code.encode(), kernel.file.encode(), 0, [], []))
    try:
        _checked(nvrtc.nvrtcAddNameExpression(program, kernel.name.encode()))
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _output(program, "ProgramLog").decode()
            raise RuntimeError(f"{kernel.name} does not compile with {' '.join(options)}:\n{log}")
        return _output(program, "PTX").decode().rstrip("\0"), _output(program, "CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _output(program: Any, kind: str) -> bytes:
    buffer = bytearray(_checked(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)))
    _checked(getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer))
    return bytes(buffer)


def _checked(result: tuple[Any, ...]) -> Any:
    """Return the value of an NVRTC call, whose result is a tuple of the status and then any value."""
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"NVRTC failed with {result[0].name}")
    return result[-1]
