"""`BatchNormCase`, for group norm and instance norm."""

import functools
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from gpu_nn2d import functional, reference
from tests.support.checks import ACTIVATIONS, PRELUS, SLOPE, BatchNormCase, _case_id, silence_kinks
from tests.support.tensors import array, assert_matches, random

EPS, MOMENTUM = 1e-3, 0.3


def is_dense(tensor, layout):
    """Whether a tensor of any rank is dense, with its channels outermost ("nchw") or innermost ("nhwc")."""
    return (tensor.movedim(1, -1) if layout.startswith("nhwc") else tensor).is_contiguous()


class GroupNormCase(NamedTuple):
    shape: tuple
    groups: int | None  # None: an instance norm
    dtype: torch.dtype = torch.float32
    layout: str = "nchw"
    activation: str | None = None
    residual: str | None = None  # its layout
    grad_layout: str | None = None  # None: the input's, which is what a convolution hands back
    parameters: str = "weight bias"
    frozen: str = ""  # which of input, weight, bias, residual and slopes need no gradient
    half_parameters: bool = False
    activation_first: bool = False
    keep_layout: bool = False
    widen: bool = False  # a group norm under autocast: half input, and float32 output
    running: str | None = None  # "train" or "eval", for an instance norm with running statistics

    __str__ = _case_id

    @property
    def output_dtype(self):
        return torch.float32 if self.widen else self.dtype

    @property
    def input_layout(self):
        return "nhwc" if self.layout.startswith("nhwc") else "nchw"

    def _tensors(self, device):
        shared = {name: getattr(self, name) for name in self._fields if name in BatchNormCase._fields}
        tensors = BatchNormCase(**shared)._tensors(device)
        if self.layout != "expanded":  # Statistics that were taken from another image must show.
            images = torch.linspace(-1, 2, self.shape[0], device=device)
            tensors["input"] += images.view(-1, *[1] * (len(self.shape) - 1))
        if not self.running:
            del tensors["running_mean"], tensors["running_var"]
        return tensors

    def _bound(self, library, suffix=""):
        """Return the norm of `functional` or `reference`, with the arguments that are not tensors."""
        if self.groups is not None:
            return functools.partial(getattr(library, f"group_norm{suffix}"), num_groups=self.groups, eps=EPS)
        momentum = {} if suffix else {"momentum": MOMENTUM}
        function = getattr(library, f"instance_norm{suffix}")
        return functools.partial(function, use_input_stats=self.running != "eval", eps=EPS, **momentum)

    def _expected(self, **arguments):
        result = self._bound(reference)(**arguments)
        return result if self.groups is None else reference.BatchNormResult(result, None, None)

    def run(self, device):
        """Return the tensors before the call, the results, and the output's gradient."""
        tensors = self._tensors(device)
        constant = [*self.frozen.split(), "running_mean", "running_var"]
        wanted = {name: tensor.requires_grad_() for name, tensor in tensors.items() if name not in constant}
        before = {name: array(tensor) for name, tensor in tensors.items()}

        activation = nn.PReLU() if self.activation in PRELUS else ACTIVATIONS[self.activation]
        if self.activation in PRELUS:
            activation.weight = tensors.pop("slopes")
        with torch.autocast(torch.device(device).type, self.dtype) if self.widen else nullcontext():
            y = self._bound(functional)(
                **tensors,
                activation=activation,
                activation_first=self.activation_first,
                keep_layout=self.keep_layout,
            )
        results = {"output": y, **{name: tensors[name] for name in tensors if name.startswith("running")}}
        grad_output = self._grad_output(before, device)
        if wanted:
            results.update(zip(wanted, torch.autograd.grad(y, [*wanted.values()], grad_output), strict=True))
        return before, results, grad_output

    def _activation_input(self, before):
        absent = ("slopes", "residual") if self.activation_first else ("slopes",)
        return self._expected(**{name: value for name, value in before.items() if name not in absent}).output

    def _grad_output(self, before, device):
        layout = self.grad_layout or self.input_layout
        return silence_kinks(self, before, random(self.shape, self.output_dtype, device, layout))

    def check(self, target):
        before, results, grad_output = self.run(target.device)
        gradients = [name for name in ("input", "weight", "bias", "residual", "slopes") if name in results]
        on_kernels = target.name != "torch"
        target.assert_ran("group_norm", *(["group_norm_backward"] if gradients and on_kernels else []))

        y = results["output"]
        assert y.dtype == self.output_dtype
        if on_kernels or self.keep_layout:  # Otherwise it is stock's, which on a CPU differs from CUDA's.
            assert is_dense(y, self.input_layout if self.keep_layout else "nchw")
        if on_kernels:
            assert y._base is None
            assert "input" not in results or is_dense(results["input"], self.input_layout)

        slopes = before.pop("slopes", SLOPE)
        options = {
            "activation": "prelu" if self.activation in PRELUS else self.activation,
            "negative_slope": slopes,
            "activation_first": self.activation_first,
        }
        # Torch ops round after every step. Kernels round once, but may reuse the residual's stored gradient.
        stepwise = None if on_kernels else self.output_dtype
        stores_gradient = "residual" in results and not self.activation_first
        reused = self.output_dtype if stores_gradient and self.activation not in (None, "relu") else stepwise
        for name, expected in self._expected(**before, **options)._asdict().items():
            if name in results:
                assert_matches(results[name], expected, stepwise)

        grad = array(grad_output)
        expected_grads = self._bound(reference, "_backward")(grad, **before, **options)._asdict()
        if "slopes" in gradients:
            z = self._activation_input(before)
            expected_grads["slopes"] = reference.prelu_weight_backward(grad, z, slopes)
        # Each gradient is a sum of terms that may cancel: all of them, for a constant grad_output.
        largest = np.abs(grad).max()
        scales = {"input": largest * np.abs(before.get("weight", 1.0)).max(), "residual": largest}
        summed = np.sqrt((grad**2).sum((0, *range(2, grad.ndim))).max())
        for name in gradients:
            scale = max(scales.get(name, summed), np.abs(expected_grads[name]).max())
            rounded_to = reused if name == "input" else stepwise
            assert_matches(results[name], expected_grads[name], rounded_to, scale)
