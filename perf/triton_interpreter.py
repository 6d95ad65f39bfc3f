"""Watches every memory access of a launch in Triton's interpreter: checks it, and counts its bytes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime import interpreter

from gpu_nn2d.triton_kernels import device

_NOBODY, _SEVERAL = -1, -2


class AccessError(AssertionError):
    """A kernel touched memory in a way that would be wrong, or undefined, on a GPU."""


class Traffic(NamedTuple):
    plan: device.Launch
    bytes: int


class _Region:
    """The memory under one tensor argument, and which program has read and written each element."""

    def __init__(self, tensor: Tensor) -> None:
        self.start, self.itemsize = tensor.data_ptr(), tensor.itemsize
        size = (
            sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) + 1
        )
        self.stop = self.start + size * self.itemsize
        self.inside = np.zeros(size, dtype=bool)
        np.lib.stride_tricks.as_strided(self.inside, tensor.shape, tensor.stride())[...] = True
        self.reader = np.full(size, _NOBODY, dtype=np.int32)
        self.writer = self.reader.copy()
        self.written_after = self.reader.copy()  # barriers that the writer had passed


class _Watcher:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        unique = {(tensor.data_ptr(), tensor.shape, tensor.stride()): tensor for tensor in tensors}
        self.regions = [_Region(tensor) for tensor in unique.values()]
        self.barriers = 0

    def _locate(self, addresses: NDArray[np.int64]) -> tuple[_Region, NDArray[np.int64]]:
        lowest, highest = addresses.min(), addresses.max()
        for region in self.regions:
            if region.start <= lowest and highest < region.stop:
                index = (addresses - region.start) // region.itemsize
                if region.inside[index].all():
                    return region, index
        raise AccessError("an access falls outside its tensor")

    def read(self, addresses: NDArray[np.int64], program: int) -> None:
        region, index = self._locate(addresses)
        writer = region.writer[index]
        if ((writer != _NOBODY) & (writer != program)).any():
            raise AccessError("a program reads what another one writes")
        if ((writer == program) & (region.written_after[index] == self.barriers)).any():
            raise AccessError("a program reads what it wrote, with no barrier in between")
        reader = region.reader[index]
        region.reader[index] = np.where((reader == _NOBODY) | (reader == program), program, _SEVERAL)

    def write(self, addresses: NDArray[np.int64], program: int) -> None:
        region, index = self._locate(addresses)
        if (region.writer[index] != _NOBODY).any() or np.unique(index).size != index.size:
            raise AccessError("an address is written twice")
        reader = region.reader[index]
        if ((reader != _NOBODY) & (reader != program)).any():
            raise AccessError("a program writes what another one reads")
        region.writer[index] = program
        region.written_after[index] = self.barriers

    def barrier(self) -> None:
        self.barriers += 1

    def finish(self) -> int:
        """Return the distinct bytes read plus the distinct bytes written."""
        total = 0
        for region in self.regions:
            written = int((region.writer != _NOBODY).sum())
            if written not in (0, region.inside.sum()):
                raise AccessError("an output is only partly written")
            total += (written + int((region.reader != _NOBODY).sum())) * region.itemsize
        return total


def active_addresses(pointers: Any, mask: Any) -> NDArray[np.int64]:
    return pointers.data[np.broadcast_to(mask.data.astype(bool), pointers.data.shape)].astype(np.int64)


@contextmanager
def gpu_arithmetic() -> Iterator[None]:
    """Make the interpreter round to bfloat16 as a GPU does, stay silent on inf and NaN, and run faster."""
    builder = interpreter.interpreter_builder
    cast, patch_language = builder.cast_impl, interpreter._patch_lang
    patched: list[Any] = []

    def rounding_cast(source: Any, dtype: Any) -> Any:
        if (source.dtype.scalar, dtype.scalar) == (tl.float32, tl.bfloat16):
            rounded = torch.from_numpy(np.array(source.data)).bfloat16().view(torch.uint16)
            return interpreter.TensorHandle(rounded.numpy(), tl.bfloat16)
        if (source.dtype.scalar, dtype.scalar) == (tl.bfloat16, tl.float32):
            return interpreter.TensorHandle(
                (source.data.astype(np.uint32) << 16).view(np.float32), tl.float32
            )
        return cast(source, dtype)

    def patch_once(function: Any) -> Any:
        # The interpreter patches the language again at every call of a helper, which is most of its time.
        module = function.__globals__.get("tl") or function.__globals__.get("core")
        if module in patched:
            return None
        patched.append(module)
        return patch_language(function)

    options = interpreter.InterpreterOptions(sanitize_overflow=False)
    with ExitStack() as stack:
        stack.enter_context(_disable_current_modes())  # The interpreter's own copies are not the op's.
        stack.enter_context(np.errstate(all="ignore"))
        stack.enter_context(mock.patch.object(builder, "cast_impl", rounding_cast))
        stack.enter_context(mock.patch.object(builder, "options", options))
        stack.enter_context(mock.patch.object(interpreter, "_patch_lang", patch_once))
        yield


@contextmanager
def watching() -> Iterator[list[Traffic]]:
    """Check all launches in the block, and collect their traffic."""
    launches: list[Traffic] = []
    launch = device.launch
    builder = interpreter.interpreter_builder
    load, store = builder.create_masked_load, builder.create_masked_store

    def watched_launch(plan: device.Launch, index: int, *arguments: Any) -> None:
        watcher = _Watcher([argument for argument in arguments if isinstance(argument, Tensor)])

        def watched_load(pointers: Any, mask: Any, other: Any, *rest: Any) -> Any:
            addresses = active_addresses(pointers, mask)
            if other is None and addresses.size < pointers.data.size:
                raise AccessError("a masked load has no `other`")
            if addresses.size:
                watcher.read(addresses, builder.grid_idx[0])
            return load(pointers, mask, other, *rest)

        def watched_store(pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
            addresses = active_addresses(pointers, mask)
            if addresses.size:
                watcher.write(addresses, builder.grid_idx[0])
            return store(pointers, value, mask, *rest)

        hooks: dict[str, Any] = {"create_masked_load": watched_load, "create_masked_store": watched_store}
        with gpu_arithmetic(), mock.patch.multiple(builder, create_barrier=watcher.barrier, **hooks):
            launch(plan, index, *arguments)
        launches.append(Traffic(plan, watcher.finish()))

    with mock.patch.object(device, "launch", watched_launch):
        yield launches
