"""Builds and loads the C++ core, and mirrors the types that it shares with Python."""

import ctypes
import functools
import os
import platform
import subprocess
from ctypes import c_char, c_int32, c_int64, c_uint64, c_void_p
from enum import IntEnum
from pathlib import Path

from .. import cache
from .errors import Unsupported

COMPILER = os.environ.get("CXX", "g++")
_CORE = Path(__file__).with_name("core")
# The core must round exactly as the PTX says: no fused multiply-adds of the compiler's own, and no assumption
# about the rounding mode.
_FLAGS = "-std=c++20 -O2 -ftree-vectorize -march=native -ffp-contract=off -frounding-math -fno-math-errno"

# The sources in core/ explain the constants, enums and structs that follow.
SHARED_WINDOW = 1 << 60
SPECIAL_REGISTERS = (
    *(f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"),
    "%laneid",
    "%warpid",
)
Kind = IntEnum("Kind", "ORDINARY COLLECTIVE BRANCH BARRIER EXIT", start=0)
Role = IntEnum("Role", "COMPUTES MOVES LOADS STORES COPIES AWAITS_COPIES", start=0)
Space = IntEnum("Space", "GLOBAL READ_ONLY SHARED PARAMETER GENERIC", start=0)
Counter = IntEnum("Counter", "WARPS THREADS REQUESTS BYTES SECTORS PARTIAL LINES CONFLICTS", start=0)


class MicroOp(ctypes.Structure):
    _fields_ = (
        ("handler", c_void_p),
        ("offset", c_int64),
        *((name, c_int32) for name in ("kind", "role", "guard", "negated", "rounding")),
        *((name, c_int32) for name in ("space", "size", "count", "is_signed", "members")),
        ("outputs", c_int32 * 4),
        ("inputs", c_int32 * 5),
    )


class Span(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("start", "end", "origin")),
        ("element_bytes", c_void_p),
        ("distinct", c_uint64 * 2),
        ("by_width", c_uint64 * 5 * 2),
        ("by_block", c_uint64 * 3 * 2),
    )


class Job(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("ops", "constants", "spans", "blocks", "parameters", "counters")),
        *((f"{name}_count", c_uint64) for name in ("op", "constant", "span", "block")),
        *((name, c_uint64) for name in ("parameter_bytes", "registers", "shared_bytes")),
        *((name, c_uint64) for name in ("both_orders", "redundant_loads", "single_stores")),
        ("grid", c_uint64 * 3),
        ("block", c_uint64 * 3),
        ("round_trips", c_uint64),
        *((name, c_int64) for name in ("fault_op", "fault_block", "fault_thread")),
        ("fault", c_char * 304),
    )


@functools.cache
def library() -> ctypes.CDLL:
    """Compile the core, unless this host has done so before. That takes about 20 s."""
    command = [COMPILER, *_FLAGS.split(), "-shared", "-fPIC", str(_CORE / "machine.cpp")]
    sources = [path.read_bytes() for path in sorted(_CORE.iterdir())]
    path = cache.built(
        "core.so",
        (sources, _FLAGS, platform.node()),  # The code is for this host's CPU.
        lambda output: subprocess.run([*command, "-o", output], check=True),
    )
    core = ctypes.CDLL(str(path))
    core.find_handler.restype, core.run.restype = c_void_p, ctypes.c_bool
    return core


@functools.cache
def handler(name: str) -> int:
    """Return the address of the core's function for the micro-op of this name."""
    address: int | None = library().find_handler(name.encode())
    if address is None:
        raise Unsupported(f"the operation {name}")
    return address
