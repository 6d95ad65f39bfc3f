"""Walks a workload at full size on meta tensors, and describes each launch."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import layers
from ..workloads import Workload
from . import sass
from .backends import Call, collecting
from .machine_code import MachineCode
from .records import Launch
from .traffic import TorchOps, launch_bytes

# The instruction budget is per half-precision element that is read once and written once.
_ELEMENT_BYTES = 4


class Step(NamedTuple):
    call: Call
    # The image-sized tensors. Per-channel data, partial sums and masks are left out.
    read: list[Tensor]
    written: list[Tensor]


class Trace(NamedTuple):
    steps: list[Step]
    torch_ops: list[str]


def trace(workload: Workload, layout: str, dtype: str, backend: str) -> list[Trace]:
    """Return the forward and the backward pass."""
    function, parameters = layers.ours(workload, "meta")
    inputs = layers.empty_inputs(workload, layout, dtype, "meta")
    with collecting(backend) as forward, TorchOps() as forward_ops:
        output = function(*inputs)
    grad = torch.empty_like(output)
    with collecting(backend) as backward, TorchOps() as backward_ops:
        torch.autograd.grad(output, (*inputs, *parameters), grad)

    # A tensor is written by the first launch that is given it, unless it came from outside.
    filled = {tensor.untyped_storage()._cdata for tensor in (*inputs, grad)}
    least = max(inputs[0].numel(), output.numel()) / 4

    def step(call: Call) -> Step:
        found = Step(call, [], [])
        for tensor in call.tensors:
            if tensor.dim() == 4 and tensor.numel() >= least:
                storage = tensor.untyped_storage()._cdata
                (found.read if storage in filled else found.written).append(tensor)
                filled.add(storage)
        return found

    return [
        Trace([step(call) for call in calls], [name for name, _ in mode.ops])
        for calls, mode in ((forward, forward_ops), (backward, backward_ops))
    ]


def per_element(step: Step, compiled: MachineCode, longest: bool = True) -> dict[str, float] | None:
    """Return the modelled instructions for each element moved, by class."""
    if not (step.read or step.written):
        return None
    threads = step.call.programs * step.call.threads
    read, written, moved = (
        launch_bytes(each) / threads for each in (step.read, step.written, step.call.tensors)
    )
    counts = compiled.flow.executed(read, written, longest)
    return counts and {kind: count * _ELEMENT_BYTES / moved for kind, count in counts.items()}


def describe(step: Step, compiled: MachineCode) -> Launch:
    counts = per_element(step, compiled)
    return Launch(
        step.call.kernel,
        step.call.programs,
        launch_bytes(step.call.tensors),
        compiled.flow.width(sass.LOAD) if step.read else None,
        compiled.flow.width(sass.STORE) if step.written else None,
        compiled.registers,
        compiled.spill_bytes,
        len(compiled.flow.code),
        round(sum(counts.values()), 1) if counts else None,
    )
