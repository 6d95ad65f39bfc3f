"""A CUDA driver that runs no kernel. Under it, torch, Triton and CuPy do all else that they do on an H100.

It gives true launches, host times, dtypes, layouts and errors, but no values, and no cuDNN or cuBLAS. The
driver itself is `stub.c`. It has to be preloaded, so it takes a new process: see `environment`.
"""

import ctypes
import importlib.util
import os
import shutil
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_long, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from ...common.errors import UsageError
from .. import cache

_HERE = Path(__file__).parent
_LIBRARY = "libcuda.so.1"


def _headers(package: str, folder: str) -> Path:
    spec = importlib.util.find_spec(package)
    for root in (spec and spec.submodule_search_locations) or ():
        if (found := Path(root) / folder).is_dir():
            return found
    raise UsageError(f"it needs Linux and a torch built for CUDA 13, but {package}/{folder} is not installed")


def _build() -> Path:
    # The stub's structs must match those of torch's CUDA runtime, so it is built with that wheel's headers.
    # They include files from `crt/`, which the wheel lacks and Triton's headers have.
    headers = _headers("nvidia", "cu13/include"), _headers("triton", "backends/nvidia/include")
    if not shutil.which("gcc"):
        raise UsageError("it needs gcc")
    command = [
        "gcc",
        "-O2",
        "-shared",
        "-fPIC",
        f"-Wl,-soname,{_LIBRARY}",
        *(f"-I{folder}" for folder in headers),
    ]
    source = _HERE / "stub.c"
    return cache.built(
        _LIBRARY,
        (source.read_bytes(), command, (headers[0] / "driver_types.h").read_bytes()),
        lambda path: subprocess.run([*command, source, "-o", path], check=True),
    )


def environment() -> dict[str, str]:
    """Return the environment of a process that is to run under the stub."""
    library = _build()
    unwanted = "TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES"
    return {name: value for name, value in os.environ.items() if name not in unwanted} | {
        "LD_PRELOAD": str(library),
        "TRITON_LIBCUDA_PATH": str(library.parent),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_HERE / "startup"), os.environ.get("PYTHONPATH")])),
    }


def is_active() -> bool:
    """Whether this process runs under the stub."""
    return os.environ.get("LD_PRELOAD", "").startswith(str(cache.FOLDER))


class _StubKernel(ctypes.Structure):
    """Mirrors `Kernel` in stub.c."""

    _fields_ = (
        ("image", c_void_p),
        ("name", c_char_p),
        *((name, c_long) for name in ("image_bytes", "device", "max_shared_bytes")),
    )


class _StubLaunch(ctypes.Structure):
    """Mirrors `Launch` in stub.c."""

    _fields_ = (
        ("kernel", POINTER(_StubKernel)),
        ("stream", c_void_p),
        ("parameters", POINTER(c_void_p)),
        *((name, c_long * 3) for name in ("grid", "block")),
        *((name, c_long) for name in ("shared_bytes", "captured")),
    )


class Received(NamedTuple):
    """A launch as the driver got it."""

    cubin: bytes
    name: str  # of the kernel in the cubin
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    parameters: list[bytes]  # their number and sizes come from the cubin
    device: int
    stream: int
    captured: bool  # whether it was captured in a CUDA graph
    thread: int  # the `threading.get_ident` of the host thread that launched it


def _received(launch: Any) -> Received:
    from .. import cubin  # It imports Triton, which `environment` should not wait for.

    kernel = launch.kernel.contents
    image = ctypes.string_at(kernel.image, kernel.image_bytes)
    sizes = cubin.parameter_sizes(image)
    return Received(
        cubin=image,
        name=kernel.name.decode(),
        grid=tuple(launch.grid),
        block=tuple(launch.block),
        shared_bytes=launch.shared_bytes,
        parameters=[ctypes.string_at(launch.parameters[index], size) for index, size in enumerate(sizes)],
        device=kernel.device,
        stream=launch.stream or 0,
        captured=bool(launch.captured),
        thread=threading.get_ident(),
    )


@contextmanager
def recording() -> Iterator[list[Received]]:
    """Collect Triton's and CuPy's launches as they reach the driver, from any thread."""
    if not is_active():
        raise UsageError("to use the stub, start this process with `python -m perf.emulator.stub_driver`")
    received: list[Received] = []
    hook = ctypes.CFUNCTYPE(None, POINTER(_StubLaunch))(
        lambda launch: received.append(_received(launch.contents))
    )
    slot = c_void_p.in_dll(ctypes.CDLL(_LIBRARY), "on_launch")
    slot.value = ctypes.cast(hook, c_void_p).value
    try:
        yield received
    finally:
        slot.value = None
