"""Replication padding's plan and launchers."""

import torch

from ..._gpu import Gpu
from ..._schedule import Buffer, Schedule
from ..common import imagewise
from ..common.gather_plan import Axis, gather
from ..planning import Launch, Operand
from ..source import instantiate


def pad_forward(schedule: Schedule, x: Buffer, y: Buffer, top: int, left: int) -> None:
    imagewise.launch(schedule, _plan, (x, y), (top, left, True))


def pad_backward(schedule: Schedule, grad_output: Buffer, grad_input: Buffer, top: int, left: int) -> None:
    is_copy = grad_output.shape == grad_input.shape and top == left == 0
    imagewise.launch(schedule, _plan, (grad_output, grad_input), (top, left, is_copy))


def _plan(tensors: tuple[Buffer, ...], top: int, left: int, forward: bool, gpu: Gpu) -> Launch:
    source, target = map(Operand.of, tensors)
    dtype = source.dtype
    if forward:  # It copies bits, so the half types share a kernel.
        kernel = instantiate(
            "pad/kernels.cu", "pad_forward", torch.float16 if dtype is torch.bfloat16 else dtype
        )
    else:
        kernel = instantiate("pad/kernels.cu", "pad_backward", dtype)
    reach = _forward_reach if forward else _backward_reach
    return gather(kernel, source, target, reach, gpu, (top, left))


def _forward_reach(axis: Axis, outputs: int) -> int:
    return outputs


def _backward_reach(axis: Axis, outputs: int) -> int:
    """A tile at the border also takes the padding, unless that would add more than half to every tile."""
    padding = max(axis.shift, axis.input - axis.output - axis.shift, 0)
    return outputs + min(padding, outputs // 2)
