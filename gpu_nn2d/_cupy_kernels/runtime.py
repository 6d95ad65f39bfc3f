"""All that needs a real GPU. Tests and audits replace `describe` and `launch`."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import source
from .plan import Device, Launch
from .source import Kernel

_DEFAULT_SHARED_BYTES = 48 * 1024  # A kernel must ask before it takes more.


def _query(device: torch.device) -> Device:
    properties = torch.cuda.get_device_properties(device)
    return Device.of(properties.multi_processor_count, properties.shared_memory_per_multiprocessor)


describe = functools.cache(_query)


def launch(
    device: torch.device, plan: Launch, tensors: Sequence[Tensor | None], scalars: Sequence[float] = ()
) -> None:
    """Run a kernel on torch's current stream for `device`."""
    packed = plan.pack(tensors, scalars)
    if torch._C._cuda_getDevice() == device.index:
        _enqueue(device, plan, packed)
    else:
        with torch.cuda.device(device):
            _enqueue(device, plan, packed)


def _enqueue(device: torch.device, plan: Launch, packed: bytes) -> None:
    # CuPy passes a NumPy array of one element by value, whatever that element's size.
    argument = np.frombuffer(packed, _opaque(len(packed)))
    stream = _stream(torch._C._cuda_getCurrentRawStream(device.index))
    _compiled(plan.kernel, device)(
        (plan.grid,), (plan.block,), (argument,), shared_mem=plan.shared_bytes, stream=stream
    )


@functools.cache
def _compiled(kernel: Kernel, device: torch.device) -> Any:
    """Compile a kernel, or load it from CuPy's disk cache. `device` must be the current one."""
    import cupy

    module = cupy.RawModule(
        code=source.read(kernel.file), options=source.OPTIONS, name_expressions=(kernel.name,)
    )
    function = module.get_function(kernel.name)
    tile_bytes = _query(device).tile_bytes
    if tile_bytes > _DEFAULT_SHARED_BYTES:
        function.max_dynamic_shared_size_bytes = tile_bytes
    return function


@functools.cache
def _opaque(size: int) -> np.dtype:
    return np.dtype((np.void, size))


class _BorrowedStream:
    """A stream handle in the form of the CUDA stream protocol. CuPy never destroys such a stream."""

    def __init__(self, handle: int) -> None:
        self.handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


@functools.cache
def _stream(handle: int) -> Any:
    import cupy

    return cupy.cuda.Stream.from_external(_BorrowedStream(handle))
