"""Runs one launch on CPU tensors, under the checks of machine.cpp."""

import ctypes
from typing import NamedTuple

import torch

from gpu_nn2d._cupy_kernels import source
from tests.support.cupy_harness import build

_MASK_PADDING = 3  # bytes


class KernelFault(AssertionError):
    pass


class Traffic(NamedTuple):
    """What a launch did to one tensor, in bytes."""

    read: int  # distinct
    written: int  # distinct
    wide: int  # moved 16 bytes at a time
    narrow: int


class _Buffer(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in ("start", "bytes", "itemsize", *Traffic._fields)]


class _Job(ctypes.Structure):
    _fields_ = [
        ("entry", ctypes.c_void_p),
        ("argument", ctypes.c_char_p),
        *((name, ctypes.c_int64) for name in ("argument_bytes", "grid", "threads", "shared_bytes")),
        ("blocks", ctypes.POINTER(ctypes.c_int64)),
        ("block_count", ctypes.c_int64),
        ("buffers", ctypes.POINTER(_Buffer)),
        ("buffer_count", ctypes.c_int64),
    ]


def run(plan, tensors, scalars, blocks=None):
    """Run all blocks, or just `blocks`, and return the `Traffic` of each tensor that is not None."""
    library = build.kernel(source.read(plan.kernel.file), plan.kernel.name)
    argument = plan.pack(tensors, scalars)
    if len(argument) != library.argument_bytes():
        raise KernelFault(f"{plan.kernel.name} takes {library.argument_bytes()} bytes, not {len(argument)}")

    given = [tensor for tensor in tensors if tensor is not None]
    buffers = (_Buffer * len(given))(
        *(_Buffer(t.data_ptr(), _span(t) * t.itemsize, t.itemsize) for t in given)
    )
    chosen = range(plan.grid) if blocks is None else blocks
    job = _Job(
        ctypes.cast(library.entry, ctypes.c_void_p),
        argument,
        len(argument),
        plan.grid,
        plan.block,
        plan.shared_bytes,
        (ctypes.c_int64 * len(chosen))(*chosen),
        len(chosen),
        buffers,
        len(given),
    )
    fault = build.machine().run(ctypes.byref(job)).decode()
    for index, (tensor, buffer) in enumerate(zip(given, buffers, strict=True)):
        needed = buffer.bytes - (_MASK_PADDING if tensor.dtype is torch.uint8 else 0)
        if blocks is None and 0 < buffer.written < needed:
            fault = fault or f"part of tensor {index} is left unwritten"
    if fault:
        raise KernelFault(f"{plan.kernel.name}: {fault}")
    return [Traffic(buffer.read, buffer.written, buffer.wide, buffer.narrow) for buffer in buffers]


def _span(tensor):
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
