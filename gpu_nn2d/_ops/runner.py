"""Turns a schedule into a Python function, which is all that a repeated call has to run.

The function is generated, as a dataclass's `__init__` is. A loop over the steps would take as long as the
launches themselves. In its source, `t` is a tensor, `p` its address and `c` a constant of the schedule. Here
is a softmax on CuPy. `c0` to `c2` are the output's shape, strides and dtype, and `c3` is the launcher:

    def run(t0):
        if current_device() != index:
            with on_device(index):
                return run(t0)
        allocate = empty if dispatch_modes() else empty_directly
        t1 = allocate(c0, c1, c2)
        stream = current_stream(index)
        p0 = t0.data_ptr()
        p1 = t1.data_ptr()
        c3(stream, p0, p1)
        return t1
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._backends.protocol import Kernels
from .._schedule import (
    STREAM,
    BoundStep,
    Buffer,
    ConditionalStep,
    Copy,
    KernelStep,
    PointerStep,
    Schedule,
    Shape,
    Upcoming,
    Variable,
    dense_strides,
)
from .._torch_private import cuda_calls, dispatch_mode_count

# Takes a schedule's inputs, and returns its results.
Runner = Callable[..., Any]


def runner(schedule: Schedule, kernels: Kernels, upcoming: Upcoming = None) -> Runner:
    """Compile a schedule's kernels, and return the function that runs it."""
    writer = _Writer()
    for slot, allocation in enumerate(schedule.allocations, schedule.input_count):
        arguments = ", ".join(writer.expression(field, as_pointer=False) for field in allocation)
        writer.hoist(f"t{slot}", f"{'copy' if isinstance(allocation, Copy) else 'allocate'}({arguments})")
    bound = iter(kernels.bind(schedule, upcoming))
    for planned in schedule.steps:
        for step in next(bound) if isinstance(planned, KernelStep) else (planned,):
            writer.body += writer.statements(step)

    inputs = ", ".join(f"t{slot}" for slot in range(schedule.input_count))
    results = ", ".join("None" if result is None else f"t{result.slot}" for result in schedule.results)
    lines = [
        "if current_device() != index:",
        "    with on_device(index):",
        f"        return run({inputs})",
        "allocate = empty if dispatch_modes() else empty_directly",
        *(f"{name} = {value}" for name, value in writer.variables.items()),
        *writer.body,
        f"return {results}",
    ]
    names = _device_functions(schedule.device) | writer.constants
    run = _factory(", ".join(names), inputs, "\n        ".join(lines))(*names.values())
    run.kernels = writer.kernels  # The launches hold only handles, so this keeps the code loaded.
    return run


@functools.lru_cache(maxsize=256)
def _factory(constants: str, inputs: str, body: str) -> Callable[..., Any]:
    """Compile a function that makes runners from constants. Sizes are constants, so new shapes reuse it."""
    source = f"def make({constants}):\n    def run({inputs}):\n        {body}\n    return run"
    namespace: dict[str, Any] = {"view": _view, "copy": _copy, "on_device": torch.cuda.device}
    exec(compile(source, "<gpu_nn2d schedule>", "exec"), namespace)
    return namespace["make"]


class _Writer:
    """Collects the source of a runner. Its text holds only names: every value is passed as a constant."""

    def __init__(self) -> None:
        self.constants: dict[str, Any] = {}
        self.variables: dict[str, str] = {}
        self.body: list[str] = []
        self.kernels: list[Any] = []

    def constant(self, value: Any) -> str:
        if value is None:
            return "None"
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def hoist(self, name: str, expression: str) -> str:
        """Return the name of a variable that is assigned once, before the first step."""
        self.variables[name] = expression
        return name

    def statements(self, step: BoundStep) -> list[str]:
        if isinstance(step, ConditionalStep):
            name = step.condition.__name__  # Steps that share a condition share its variable.
            self.constants[name] = step.condition
            answer = self.hoist(f"{name}_now", f"{name}()")
            (then,), (otherwise,) = self.statements(step.then), self.statements(step.otherwise)
            return [f"if {answer}: {then}", f"else: {otherwise}"]
        if isinstance(step, PointerStep):
            self.kernels.append(step.kernel)
        arguments = [self.expression(argument, isinstance(step, PointerStep)) for argument in step.arguments]
        return [f"{self.constant(step.function)}({', '.join(arguments)})"]

    def expression(self, argument: Any, as_pointer: bool) -> str:
        if argument is STREAM:
            return self.hoist("stream", "current_stream(index)")
        if isinstance(argument, Variable):
            return f"t{argument.slot}"
        if isinstance(argument, Buffer):
            if not as_pointer:
                return f"view(t{argument.slot}, {self.constant(argument)})"
            start = self.hoist(f"p{argument.slot}", f"t{argument.slot}.data_ptr()")
            return (
                f"{start} + {self.constant(argument.offset * argument.itemsize)}"
                if argument.offset
                else start
            )
        if type(argument) is tuple and any(isinstance(item, Buffer) for item in argument):
            return f"({', '.join(self.expression(item, as_pointer) for item in argument)},)"
        return self.constant(argument)


def _view(tensor: Tensor, buffer: Buffer) -> Tensor:
    if not buffer.offset and tensor.shape == buffer.shape and tensor.stride() == buffer.strides:
        return tensor
    return tensor.as_strided(buffer.shape, buffer.strides, tensor.storage_offset() + buffer.offset)


def _copy(source: Tensor, dtype: torch.dtype, layout: torch.memory_format) -> Tensor:
    strides = dense_strides(source.shape, layout)
    return source.new_empty_strided(source.shape, strides, dtype=dtype).copy_(source)


def _device_functions(device: torch.device) -> dict[str, Any]:
    """Return the values of the names that every runner's source uses."""

    def empty(shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    functions = {"empty": empty, "dispatch_modes": dispatch_mode_count}
    if device.type != "cuda":  # Triton's interpreter and the tests' PTX emulator take CPU tensors.
        return functions | {"index": None, "current_device": lambda: None, "empty_directly": empty}
    cuda = cuda_calls()
    return functions | {
        "index": device.index,
        "current_device": cuda.current_device,
        "current_stream": cuda.current_stream,
        # A runner uses `empty` instead under a dispatch mode, such as selective checkpointing, which has to
        # see each allocation.
        "empty_directly": cuda.empty_strided,
    }
