"""Replication padding's plan and launchers."""

import torch
from torch import Tensor

from . import runtime
from .gather_plan import Axis, gather
from .plan import Device, Launch, Operand, Signature, cached, signature
from .source import instantiate


def pad_forward(x: Tensor, y: Tensor, top: int, left: int) -> None:
    device = x.device
    runtime.launch(
        device, _plan(signature(x), signature(y), top, left, True, runtime.describe(device)), (x, y)
    )


def pad_backward(grad_output: Tensor, grad_input: Tensor, top: int, left: int) -> None:
    device = grad_input.device
    plan = _plan(signature(grad_output), signature(grad_input), top, left, False, runtime.describe(device))
    runtime.launch(device, plan, (grad_output, grad_input))


@cached
def _plan(source: Signature, target: Signature, top: int, left: int, forward: bool, device: Device) -> Launch:
    dtype = source[2]
    if forward:  # It copies bits, so the half types share a kernel.
        kernel = instantiate("pad.cu", "pad_forward", torch.float16 if dtype is torch.bfloat16 else dtype)
    else:
        kernel = instantiate("pad.cu", "pad_backward", dtype)
    reach = _forward_reach if forward else _backward_reach
    return gather(kernel, Operand.of(source), Operand.of(target), (top, left), reach, device)


def _forward_reach(axis: Axis, outputs: int) -> int:
    return outputs


def _backward_reach(axis: Axis, outputs: int) -> int:
    """A tile at the border also takes the padding, unless that would add more than half to every tile."""
    padding = max(axis.shift, axis.input - axis.output - axis.shift, 0)
    return outputs + min(padding, outputs // 2)
