"""Compares a contender's results with stock torch ops in float32."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_nn2d._backends.torch_ops.lrn import cross_map

from ..workloads import Workload, layers
from .measure import WrongResult

# The largest error, as a fraction of the reference's largest value. Stock rounds after each of its ops, so
# these allow for several roundings.
_TOLERANCES = {torch.bfloat16: 0.03, torch.float16: 0.005, torch.float32: 0.001}

# A kink is an input at which an activation's derivative jumps.
_KINKS = {"relu": (0,), "leaky_relu": (0,), "prelu": (0,), "relu6": (0, 6), "hardswish": (-3, 3)}
_KINK_MARGIN = 0.125  # a few bfloat16 roundings of values near 6


@torch.no_grad()
def silence_kinks(workload: Workload, inputs: Sequence[Tensor], grad_output: Tensor) -> None:
    """Zero the output's gradient wherever it depends on a value that is close to a kink.

    There, a rounding could put a correct contender on the other side of the kink, with another derivative.
    """

    def result_without(**parts: Any) -> Tensor:
        shorter = replace(workload, **parts)
        function, _ = layers.stock(shorter, grad_output.device)
        return function(*(tensor.float() for tensor in inputs[: 1 + shorter.residual]))

    if workload.pool:
        # A max-pool has a kink where a window's two largest values are equal. That includes ReLU's kink: if
        # the largest value is close to 0, so is the next.
        windows = F.unfold(result_without(pool=None), **workload.pool)
        largest = windows.unflatten(1, (workload.shape[1], -1)).topk(2, dim=2).values
        lead = (largest[:, :, 0] - largest[:, :, 1]).view(grad_output.shape)
        grad_output.masked_fill_(lead < _KINK_MARGIN, 0)
    elif workload.activation in _KINKS:
        later = {"excite": False, "drop_path": 0.0, "residual": False} if workload.activation_first else {}
        z = result_without(activation=None, **later)
        for kink in _KINKS[workload.activation]:
            grad_output.masked_fill_((z - kink).abs() < _KINK_MARGIN, 0)


def reference(workload: Workload, inputs: Sequence[Tensor], grad_output: Tensor) -> list[Tensor]:
    """Return the output, then the gradients of the inputs and parameters."""
    function, parameters = layers.stock(workload, grad_output.device)
    if workload.layer == "CrossMapLRN2d":  # Stock's backward is not the derivative of its forward.
        function = functools.partial(cross_map, **workload.args)
    inputs_float32 = [tensor.detach().float().requires_grad_() for tensor in inputs]
    output = function(*inputs_float32)
    return [
        output.detach(),
        *torch.autograd.grad(output, (*inputs_float32, *parameters), grad_output.float()),
    ]


def compare(results: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float | None = None) -> None:
    """Raise WrongResult unless every element of every result is close."""
    for index, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        name = f"gradient {index}" if index else "the output"
        if actual.shape != wanted.shape:
            raise WrongResult(f"{name} has shape {tuple(actual.shape)}, not {tuple(wanted.shape)}")
        error, scale = (actual.detach() - wanted).abs_().max().item(), wanted.abs().max().item()
        # The coarser dtype decides. A frozen batch norm has a float32 output and a half gradient.
        allowed = tolerance or max(_TOLERANCES[results[0].dtype], _TOLERANCES[actual.dtype])
        if not error <= allowed * scale:
            raise WrongResult(f"{name} is off by {error:.3g}, where the largest value is {scale:.3g}")
