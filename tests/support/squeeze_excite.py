"""Runs both halves of squeeze-excite on a target, and holds all that they return against the reference."""

from typing import NamedTuple

import numpy as np
import torch

from gpu_nn2d import reference
from gpu_nn2d._backends.tracing import eager_signature
from gpu_nn2d._norm_arguments import Affine, Epilogue, Running
from gpu_nn2d._ops.norm.batch import check
from gpu_nn2d._ops.squeeze_excite import excite, squeeze
from tests.support.checks import _KINKS, SLOPE, _case_id
from tests.support.tensors import array, assert_fresh, assert_matches, memory_format, random

MOMENTUM, EPS = 0.3, 1e-3


def checked_norm(input, running_mean=None, running_var=None, weight=None, bias=None, training=True):
    running = Running(running_mean, running_var, momentum=MOMENTUM)
    return check(input, eager_signature(input), Affine(weight, bias), running, training, EPS)


def both_halves(norm, gate, *, first=None, last=None, residual=None, scale=None):
    """Return y and the means. `gate` is a tensor, or a function of the means."""
    squeezed = squeeze(norm, first, SLOPE)
    gate = gate(squeezed.means) if callable(gate) else gate
    return excite(squeezed, gate, Epilogue(residual, last, SLOPE, image_scale=scale)), squeezed.means


class SqueezeExciteCase(NamedTuple):
    """The gate is a tensor of its own, and the means get a gradient of their own."""

    shape: tuple
    dtype: torch.dtype = torch.float32
    layout: str = "nchw"
    training: bool = True
    first: str | None = None  # the activation, if it comes before the gate
    last: str | None = None
    residual: str | None = None  # its layout
    scale: str | None = None  # "image": a value for each, or "batch": one for all
    grad_layout: str | None = None  # None: the output's
    gate_layout: str = "nchw"
    parameters: str = "weight bias"
    frozen: str = ""  # which of input, weight, bias, gate and residual need no gradient
    results: str = "output means"  # which of them receive a gradient
    half_parameters: bool = False

    __str__ = _case_id

    @property
    def options(self):
        """For the reference."""
        return {
            "training": self.training,
            "eps": EPS,
            "activation": self.first or self.last,
            "negative_slope": SLOPE,
            "activation_first": self.first is not None,
        }

    def tensors(self, device):
        images, channels = self.shape[:2]
        vector_dtype = self.dtype if self.half_parameters else torch.promote_types(self.dtype, torch.float32)
        x = random(self.shape, self.dtype, device, self.layout)
        x += torch.linspace(-2, 3, channels, device=device)[:, None, None]
        x += random((images, channels, 1, 1), self.dtype, device, std=0.5)
        tensors = {
            "input": x,
            "gate": random((images, channels, 1, 1), self.dtype, device, self.gate_layout),
            "running_mean": random([channels], vector_dtype, device, std=0.5),
            "running_var": random([channels], vector_dtype, device).abs() + 1,
            **{name: random([channels], vector_dtype, device) for name in self.parameters.split()},
        }
        if self.residual:
            tensors["residual"] = random(self.shape, self.dtype, device, self.residual)
        if self.scale:
            tensors["scale"] = random((images if self.scale == "image" else 1, 1, 1, 1), self.dtype, device)
        return tensors

    def run(self, device):
        """Return the tensors before the call, the results, and the gradients of the output and the means."""
        tensors = self.tensors(device)
        names = "input", "gate", "weight", "bias", "residual"
        wanted = [name for name in names if name in tensors and name not in self.frozen]
        for name in wanted:
            tensors[name].requires_grad_()
        before = {name: array(tensor) for name, tensor in tensors.items()}

        gate, residual, scale = (tensors.get(name) for name in ("gate", "residual", "scale"))
        of_norm = {name: each for name, each in tensors.items() if name not in ("gate", "residual", "scale")}
        norm = checked_norm(**of_norm, training=self.training)
        y, means = both_halves(norm, gate, first=self.first, last=self.last, residual=residual, scale=scale)
        results = {"output": y, "means": means} | {
            name: tensors[name] for name in tensors if "running" in name
        }

        layout = self.grad_layout or ("nhwc" if self.layout.startswith("nhwc") else "nchw")
        # The means' gradient is spread over a plane. At this size it weighs as much as the output's.
        grads = {
            "output": random(self.shape, self.dtype, device, layout),
            "means": random(means.shape, self.dtype, device, self.gate_layout),
        }
        grads["means"] *= np.sqrt(self.shape[2] * self.shape[3])
        if layout != "expanded":
            self._silence_kinks(before, grads)
        grads = {name: grads[name] for name in self.results.split() if results[name].requires_grad}
        if "output" not in grads:
            wanted = [name for name in wanted if name not in ("gate", "residual")]
        if wanted:
            outputs, leaves = [results[name] for name in grads], [tensors[name] for name in wanted]
            results.update(
                zip(wanted, torch.autograd.grad(outputs, leaves, list(grads.values())), strict=True)
            )
        return before, results, grads

    def _silence_kinks(self, before, grads):
        """Zero the gradients wherever float32's rounding could put a value on either side of a kink."""
        if kinks := _KINKS.get(self.first or self.last):
            neutral = {"gate": 1.0, "residual": None, "scale": None} if self.first else {}
            z = reference.squeeze_excite(**before | neutral, training=self.training, eps=EPS).output
            near = torch.from_numpy(np.any([np.abs(z - kink) < 1e-5 for kink in kinks], axis=0))
            near = near.to(grads["output"].device)
            grads["output"].masked_fill_(near, 0)
            grads["means"].masked_fill_(near.flatten(2).any(2)[:, :, None, None], 0)

    def check(self, target):
        before, results, grads = self.run(target.device)
        gradients = [name for name in ("input", "gate", "weight", "bias", "residual") if name in results]
        backward = ["excite_backward"] if "output" in grads else []
        backward += ["squeeze_backward"] if results["means"].requires_grad else []
        target.assert_ran("squeeze", "excite", *backward)

        expected = reference.squeeze_excite(**before, momentum=MOMENTUM, **self.options)
        assert_fresh(results["output"], self.dtype, memory_format(self.layout))
        assert_fresh(results["means"], self.dtype, torch.contiguous_format)
        for name, values in expected._asdict().items():
            assert_matches(results[name], values)

        grad = array(grads["output"]) if "output" in grads else np.zeros(self.shape)
        grad_means = array(grads["means"]) if "means" in grads else 0.0
        expected_grads = reference.squeeze_excite_backward(
            grad, grad_means, **before, **self.options
        )._asdict()
        # The second sweep starts from the stored gradient of the last activation's input.
        reused = self.dtype if self.last not in (None, "relu", "relu6") else None
        # Each gradient is a sum of terms that may cancel: all of them, for a constant grad_output.
        terms = grad * before["gate"] * before.get("scale", 1.0)
        scales = {"input": np.abs(terms).max() * np.abs(before.get("weight", 1.0)).max()}
        scales["weight"] = scales["bias"] = np.sqrt((terms**2).sum((0, 2, 3)).max())
        for name in gradients:
            scale = max(scales.get(name, 0), np.abs(expected_grads[name]).max())
            assert_matches(results[name], expected_grads[name], reused if name == "input" else None, scale)
        if "input" in results:
            assert results["input"].is_contiguous(memory_format=memory_format(self.layout))
