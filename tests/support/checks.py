"""Runs one call forward and backward on a target, and holds all that it returns against the reference."""

from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from gpu_nn2d import functional, reference
from tests.support.tensors import array, assert_fresh, assert_matches, memory_format, name_of, random

# The name under which each function's calls are logged.
OPS = {
    "local_response_norm": "lrn",
    "cross_map_lrn2d": "lrn",
    "softmax2d": "softmax",
    "replication_pad2d": "pad",
    "reflection_pad2d": "pad",
    "adaptive_avg_pool2d": "pool",
}
GIVES_NCHW = ("cross_map_lrn2d", "softmax2d", "replication_pad2d", "reflection_pad2d")

SLOPE = 0.2
ACTIVATIONS = {
    None: None,
    "relu": "relu",
    "relu6": "relu6",
    "leaky_relu": nn.LeakyReLU(SLOPE),
    "silu": "silu",
    "hardswish": "hardswish",
    "gelu": "gelu",
    "gelu_tanh": nn.GELU("tanh"),
    "mish": "mish",
}
PRELUS = ("prelu", "prelu_shared")  # with a slope for each channel, and with one for all
_KINKS = {
    "relu": (0,),
    "relu6": (0, 6),
    "leaky_relu": (0,),
    "hardswish": (-3, 3),
    **dict.fromkeys(PRELUS, (0,)),
}


def silence_kinks(case, before, grad_output):
    """Zero a norm's `grad_output` wherever rounding could put a value on either side of a kink."""
    if case.grad_layout != "expanded" and case.activation in _KINKS:
        z = case._activation_input(before)
        margin = 0.1 if case.output_dtype.itemsize == 2 else 1e-4
        near = np.any([np.abs(z - kink) < margin for kink in _KINKS[case.activation]], axis=0)
        grad_output.masked_fill_(torch.from_numpy(near).to(grad_output.device), 0)
    return grad_output


def _case_id(case):
    defaults = case._field_defaults
    changed = [(field, value) for field, value in case._asdict().items() if value != defaults.get(field, ...)]
    return "-".join(
        name_of(value) if field not in defaults else f"{field}={name_of(value)}" for field, value in changed
    )


class LayerCase(NamedTuple):
    """A call of any function but batch norm."""

    function: str
    shape: tuple
    args: tuple = ()
    dtype: torch.dtype = torch.float32
    layout: str = "nchw"
    grad_layout: str | None = None  # None: the output's
    keep_layout: bool = False
    autocast: bool = False  # for the functions that then turn half input into float32

    __str__ = _case_id

    @property
    def output_layout(self):
        keeps = self.keep_layout or self.function not in GIVES_NCHW
        return "nhwc" if keeps and self.layout.startswith("nhwc") else "nchw"

    def run(self, device):
        """Return the input, the output, the output's gradient and the input's."""
        x = random(self.shape, self.dtype, device, self.layout).requires_grad_()
        options = {"keep_layout": True} if self.keep_layout else {}
        with torch.autocast(x.device.type, self.dtype) if self.autocast else nullcontext():
            y = getattr(functional, self.function)(x, *self.args, **options)
        grad_output = random(y.shape, y.dtype, device, self.grad_layout or self.output_layout)
        return x, y, grad_output, torch.autograd.grad(y, x, grad_output)[0]

    def check(self, target):
        x, y, grad_output, grad_input = self.run(target.device)
        op = OPS[self.function]
        stock_backward = target.name == "torch" and op == "softmax"
        target.assert_ran(op, *([] if stock_backward else [f"{op}_backward"]))

        assert_fresh(y, torch.float32 if self.autocast else self.dtype, memory_format(self.output_layout))
        assert_matches(y, getattr(reference, self.function)(array(x), *self.args))
        if not stock_backward:
            assert grad_input.is_contiguous(memory_format=memory_format(self.layout))
        backward = getattr(reference, f"{self.function}_backward")
        expected = backward(array(grad_output), array(x), *self.args)
        if op == "softmax":  # Its gradient is made from the rounded output, and its terms cancel.
            assert_matches(grad_input, expected, y.dtype, np.abs(array(grad_output) * array(y)).max())
        else:
            assert_matches(grad_input, expected)


class BatchNormCase(NamedTuple):
    shape: tuple
    dtype: torch.dtype = torch.float32
    layout: str = "nchw"
    training: bool = True
    activation: str | None = None
    residual: str | None = None  # its layout
    grad_layout: str | None = None  # None: the output's
    parameters: str = "weight bias"
    frozen: str = ""  # which of input, weight, bias, residual and slopes need no gradient
    half_parameters: bool = False
    scale: str | None = None  # "image": a factor for each image, one of them 0. "batch": one for all.
    activation_first: bool = False
    widen: bool = False  # as a frozen layer does: half input, float32 output, and no per-channel gradient

    __str__ = _case_id

    @property
    def output_dtype(self):
        return torch.float32 if self.widen else self.dtype

    def _tensors(self, device):
        channels, ones = self.shape[1], (1,) * (len(self.shape) - 2)
        vector_dtype = self.dtype if self.half_parameters else torch.promote_types(self.dtype, torch.float32)
        x = random(self.shape, self.dtype, device, self.layout)
        if self.layout != "expanded":
            x += torch.linspace(-2, 3, channels, device=device).view(-1, *ones)
        tensors = {
            "input": x,
            "running_mean": random([channels], vector_dtype, device, std=0.5),
            "running_var": random([channels], vector_dtype, device).abs() + 1,
            **{name: random([channels], vector_dtype, device) for name in self.parameters.split()},
        }
        if self.residual:
            tensors["residual"] = random(self.shape, self.output_dtype, device, self.residual)
        if self.scale:
            images = self.shape[0] if self.scale == "image" else 1
            tensors["scale"] = random((images, 1, *ones), self.output_dtype, device)
            tensors["scale"][1:2] = 0
        if self.activation in PRELUS:
            count = channels if self.activation == "prelu" else 1
            tensors["slopes"] = nn.Parameter(
                random([count], vector_dtype, device, std=0.5), requires_grad=False
            )
        return tensors

    def run(self, device):
        """Return the tensors before the call, the results, and the output's gradient."""
        tensors = self._tensors(device)
        constant = [*self.frozen.split(), "running_mean", "running_var", "scale"]
        constant += ["weight", "bias", "slopes"] if self.widen else []
        wanted = {name: tensor.requires_grad_() for name, tensor in tensors.items() if name not in constant}
        before = {name: array(tensor) for name, tensor in tensors.items()}

        activation = nn.PReLU() if self.activation in PRELUS else ACTIVATIONS[self.activation]
        if self.activation in PRELUS:
            activation.weight = tensors.pop("slopes")
        options = {"eps": 1e-3, "activation": activation, "activation_first": self.activation_first}
        if self.widen:
            assert not self.training
            y = functional.frozen_batch_norm(**tensors, **options)
        else:
            y = functional.batch_norm(**tensors, training=self.training, momentum=0.3, **options)
        results = {
            "output": y,
            "running_mean": tensors["running_mean"],
            "running_var": tensors["running_var"],
        }
        grad_output = self._grad_output(before, device)
        if wanted:
            results.update(zip(wanted, torch.autograd.grad(y, [*wanted.values()], grad_output), strict=True))
        return before, results, grad_output

    def _activation_input(self, before):
        absent = ("slopes", "scale", "residual") if self.activation_first else ("slopes",)
        tensors = {name: value for name, value in before.items() if name not in absent}
        return reference.batch_norm(**tensors, training=self.training, eps=1e-3).output

    def _grad_output(self, before, device):
        layout = self.grad_layout or ("nhwc" if self.layout.startswith("nhwc") else "nchw")
        return silence_kinks(self, before, random(self.shape, self.output_dtype, device, layout))

    def check(self, target):
        before, results, grad_output = self.run(target.device)
        gradients = [name for name in ("input", "weight", "bias", "residual", "slopes") if name in results]
        own_backward = gradients and target.name != "torch"
        target.assert_ran("batch_norm", *(["batch_norm_backward"] if own_backward else []))

        slopes = before.pop("slopes", SLOPE)
        options = {
            "training": self.training,
            "eps": 1e-3,
            "activation": "prelu" if self.activation in PRELUS else self.activation,
            "negative_slope": slopes,
            "activation_first": self.activation_first,
        }
        # Torch ops round after every step. Kernels round once, but reuse the residual's stored gradient.
        stepwise = self.output_dtype if target.name == "torch" else None
        stores_gradient = "residual" in results and not self.activation_first
        reused = self.output_dtype if stores_gradient and self.activation not in (None, "relu") else stepwise

        expected = reference.batch_norm(**before, momentum=0.3, **options)
        assert_fresh(results["output"], self.output_dtype, memory_format(self.layout, len(self.shape)))
        assert_matches(results["output"], expected.output, stepwise)
        assert_matches(results["running_mean"], expected.running_mean, stepwise)
        assert_matches(results["running_var"], expected.running_var, stepwise)

        grad, factor = array(grad_output), before.get("scale", 1.0)
        expected_grads = reference.batch_norm_backward(grad, **before, **options)._asdict()
        if "slopes" in gradients:
            arriving, z = grad * factor if self.activation_first else grad, self._activation_input(before)
            expected_grads["slopes"] = reference.prelu_weight_backward(arriving, z, slopes)
        # Each gradient is a sum of terms that may cancel: all of them, for a constant grad_output.
        elementwise = np.abs(grad * factor).max() * np.abs(before.get("weight", 1.0)).max()
        scales = {"input": elementwise, "residual": np.abs(grad).max()}
        summed = np.sqrt(((grad * factor) ** 2).sum((0, *range(2, grad.ndim))).max())
        for name in gradients:
            scale = max(scales.get(name, summed), np.abs(expected_grads[name]).max())
            assert_matches(
                results[name], expected_grads[name], reused if name == "input" else stepwise, scale
            )
