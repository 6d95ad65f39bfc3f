"""Builds kernels for the host with g++, and keeps the results by content hash outside the repository."""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

_HERE = Path(__file__).parent
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpu_nn2d" / "host-kernels"
_COMMON = (
    "-std=c++17",
    "-shared",
    "-fPIC",
    "-pipe",
    "-fno-strict-aliasing",
    "-U_FORTIFY_SOURCE",
    f"-I{_HERE}",
)
_KERNEL = (
    "-Og",  # builds in half the time of -O1
    "-fsanitize=thread",
    "--param=tsan-instrument-func-entry-exit=0",
    "-fno-exceptions",
    "-fvisibility-inlines-hidden",
    "-nostdlib",  # keeps the sanitizer's own library out
)


@functools.cache
def machine():
    library = ctypes.CDLL(_machine_path())
    library.run.restype = ctypes.c_char_p
    return library


@functools.cache
def kernel(source, name):
    """Return a library with the `entry` and `argument_bytes` of the instantiation `name` in `source`."""
    text = f'#include "cuda_on_host.h"\n{source}\nEXPORT_KERNEL({name})\n'
    return ctypes.CDLL(_build(text, _KERNEL, (_machine_path(), "-lm")))


@functools.cache
def _machine_path():
    return _build((_HERE / "machine.cpp").read_text(), ("-O2", "-fno-semantic-interposition"), ())


def _build(text, flags, libraries):
    header = (_HERE / "cuda_on_host.h").read_text()
    digest = hashlib.sha256(repr((text, header, _COMMON[:-1], flags, libraries)).encode()).hexdigest()
    path = _CACHE / f"{digest[:32]}.so"
    if not path.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE) as folder:  # Other workers may build the same file.
            output = Path(folder) / path.name
            command = ["g++", *_COMMON, *flags, "-o", output, "-x", "c++", "-", "-x", "none", *libraries]
            result = subprocess.run(command, input=text, capture_output=True, text=True)
            if result.returncode:
                raise RuntimeError(f"g++ failed:\n{result.stderr}")
            output.replace(path)
    return str(path)
