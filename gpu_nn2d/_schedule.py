"""A schedule lists what one pass of an op does on the GPU: its allocations and its launches.

It is written from descriptions of the tensors and holds no tensor, so it serves every later call whose
tensors have the same shapes, strides and dtypes (`_ops/runner.py`). So planning may take its time.

    schedule = Schedule(x.device)
    source = schedule.input(signature_of(x))               # the runner's first argument
    y = schedule.empty(source.shape, source.dtype)         # allocated on each run
    schedule.launch(plan, source, y)
    schedule.results = (y,)
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _gpu
from ._plan_tools import LINE_BYTES, round_up

ALIGNMENT = 16  # bytes, of the widest access

Shape = tuple[int, ...]
# All that a schedule may depend on in a tensor: shape, strides, dtype, device, and whether it starts on a
# 16-byte boundary. Each call builds a few of these, and a named tuple would take twice as long.
Signature = tuple[Shape, Shape, torch.dtype, torch.device, bool]


def signature_of(tensor: Tensor) -> Signature:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, not tensor.data_ptr() % ALIGNMENT


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which kernels sum values of this one."""
    return dtype if dtype is torch.float64 else torch.float32


def dense_strides(shape: Sequence[int], layout: torch.memory_format) -> Shape:
    """Return the strides of a new tensor. Other layouts than the contiguous one have channels innermost."""
    innermost_first = [*reversed(range(len(shape)))]
    if layout != torch.contiguous_format:
        innermost_first.insert(0, innermost_first.pop(-2))
    strides, extent = [0] * len(shape), 1
    for dim in innermost_first:
        strides[dim], extent = extent, extent * shape[dim]
    return tuple(strides)


class Buffer(NamedTuple):
    """Stands for a tensor that each run is given or allocates, or for a view of one."""

    slot: int  # the tensor's position among the run's inputs and then its allocations
    shape: Shape
    strides: Shape
    dtype: torch.dtype
    aligned: bool = True  # whether it is known to start on a 16-byte boundary
    offset: int = 0  # elements, from the start of the tensor in `slot`

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def view(self, shape: Shape, strides: Shape, offset: int = 0) -> "Buffer":
        aligned = self.aligned and offset * self.itemsize % ALIGNMENT == 0
        return Buffer(self.slot, shape, strides, self.dtype, aligned, self.offset + offset)


class Variable(NamedTuple):
    """Stands for an input that is no tensor, and that may change with each run, such as the momentum."""

    slot: int


class KernelStep(NamedTuple):
    """A launch as it was planned. The backend's `bind` turns it into the steps below."""

    plan: Any  # the backend's own `Launch`
    arguments: tuple[Any, ...]  # buffers, None for absent tensors, variables and constants


class TensorStep(NamedTuple):
    """Runs `function(*arguments)`, with a tensor for each buffer."""

    function: Callable[..., object]
    arguments: tuple[Any, ...]


STREAM: Any = object()  # Among a `PointerStep`'s arguments, it stands for the current stream's handle.


class PointerStep(NamedTuple):
    """Runs `function(*arguments)`, with an address for each buffer, also in a tuple."""

    function: Callable[..., object]
    arguments: tuple[Any, ...]
    kernel: Any  # The driver unloads the code when this is freed.


class ConditionalStep(NamedTuple):
    """Runs one of two steps. The condition is a plain function, which is asked once in each run."""

    condition: Callable[[], object]
    then: TensorStep
    otherwise: PointerStep


# What a runner is made of, once `bind` has replaced each `KernelStep`.
BoundStep = TensorStep | PointerStep | ConditionalStep


class Allocation(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: torch.dtype


class Copy(NamedTuple):
    """An allocation that starts as a copy of an input."""

    source: Buffer
    dtype: torch.dtype
    layout: torch.memory_format


class Schedule:
    """Declare every input, in the order of the runner's arguments, before the first allocation."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.input_count = 0
        self.allocations: list[Allocation | Copy] = []
        self.steps: list[KernelStep | TensorStep] = []
        self.results: tuple[Buffer | None, ...] = ()  # A single one is returned without its tuple.

    @classmethod
    def on_device_of(cls, signature: Signature) -> "Schedule":
        _, _, _, device, _ = signature
        return cls(device)

    @property
    def gpu(self) -> _gpu.Gpu:
        return _gpu.describe(self.device)

    @property
    def launches(self) -> list[KernelStep]:
        return [step for step in self.steps if isinstance(step, KernelStep)]

    def variable(self) -> Variable:
        assert not self.allocations
        self.input_count += 1
        return Variable(self.input_count - 1)

    def input(self, signature: Signature) -> Buffer:
        shape, strides, dtype, device, aligned = signature
        if device != self.device:  # A saved-tensor hook can cause this. The kernel would read a wild address.
            raise RuntimeError(f"expected all tensors to be on {self.device}, but one is on {device}")
        return Buffer(self.variable().slot, tuple(shape), strides, dtype, aligned)

    def optional_input(self, signature: Signature | None) -> Buffer | None:
        if signature is None:
            self.variable()
            return None
        return self.input(signature)

    def empty(
        self, shape: Sequence[int], dtype: torch.dtype, layout: torch.memory_format = torch.contiguous_format
    ) -> Buffer:
        return self._allocate(Allocation(tuple(shape), dense_strides(shape, layout), dtype))

    def empty_like(self, dense: Buffer, dtype: torch.dtype | None = None) -> Buffer:
        return self._allocate(Allocation(dense.shape, dense.strides, dtype or dense.dtype))

    def placeholder(self, shape: Sequence[int], dtype: torch.dtype) -> Buffer:
        """Return a tensor that has a shape but no values. Its strides are zero, so it takes one element."""
        return self._allocate(Allocation(tuple(shape), (0,) * len(shape), dtype))

    def copy(self, source: Buffer, dtype: torch.dtype, layout: torch.memory_format) -> Buffer:
        """Return a dense copy, made before the first step."""
        self.allocations.append(Copy(source, dtype, layout))
        return Buffer(
            self.input_count + len(self.allocations) - 1,
            source.shape,
            dense_strides(source.shape, layout),
            dtype,
        )

    def scratch(self, dtype: torch.dtype, *shapes: Shape) -> list[Buffer]:
        """Return a contiguous buffer of each shape, all from one allocation. Each starts a cache line."""
        sizes = [round_up(math.prod(shape), LINE_BYTES // dtype.itemsize) for shape in shapes]
        whole = self.empty((sum(sizes),), dtype)
        return [
            whole.view(shape, dense_strides(shape, torch.contiguous_format), offset=sum(sizes[:index]))
            for index, shape in enumerate(shapes)
        ]

    def _allocate(self, allocation: Allocation) -> Buffer:
        self.allocations.append(allocation)
        return Buffer(self.input_count + len(self.allocations) - 1, *allocation)

    def launch(self, plan: Any, *arguments: Any) -> None:
        self.steps.append(KernelStep(plan, arguments))

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        """Add a call of a function on tensors, such as a collective."""
        self.steps.append(TensorStep(function, arguments))

    def signature_of(self, buffer: Buffer) -> Signature:
        return buffer.shape, buffer.strides, buffer.dtype, self.device, buffer.aligned


# Plans the pass that is expected next, so that its kernels can be compiled beside this one's.
Upcoming = Callable[[], Schedule] | None
