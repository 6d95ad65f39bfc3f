"""Compares a contender's results with stock torch ops in float32."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gpu_nn2d._backends.torch_ops.lrn import cross_map

from ..workloads import Workload, layers
from .measure import WrongResult

# The largest error, as a fraction of the reference's largest value. Stock rounds after each of its ops, so
# these allow for several roundings.
_TOLERANCES = {torch.bfloat16: 0.03, torch.float16: 0.005, torch.float32: 0.001}

# A kink is an input at which an activation's derivative jumps.
_KINKS = {"relu": (0,), "leaky_relu": (0,), "relu6": (0, 6), "hardswish": (-3, 3)}
_KINK_MARGIN = 0.125  # a few bfloat16 roundings of values near 6


def silence_kinks(workload: Workload, inputs: Sequence[Tensor], grad_output: Tensor) -> None:
    """Zero the output's gradient wherever the activation's input is close to a kink.

    There, a rounding could put a correct contender on the other side of the kink, with another derivative.
    """
    if workload.activation in _KINKS:
        function, _ = layers.stock(replace(workload, activation=None), grad_output.device)
        with torch.no_grad():
            z = function(*(tensor.float() for tensor in inputs))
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
    tolerance = tolerance or _TOLERANCES[results[0].dtype]
    for index, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        name = f"gradient {index}" if index else "the output"
        if actual.shape != wanted.shape:
            raise WrongResult(f"{name} has shape {tuple(actual.shape)}, not {tuple(wanted.shape)}")
        error, scale = (actual.detach() - wanted).abs_().max().item(), wanted.abs().max().item()
        if not error <= tolerance * scale:
            raise WrongResult(f"{name} is off by {error:.3g}, where the largest value is {scale:.3g}")
