"""Runs batch norm, ReLU and max-pool as one op, and holds all that it returns against the reference."""

from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from gpu_nn2d import functional, reference
from gpu_nn2d._norm_arguments import PoolWindow
from tests.support.checks import _case_id
from tests.support.tensors import arrange, array, assert_fresh, assert_matches, memory_format, random

RESNET, VGG, GOOGLENET = PoolWindow(3, 1, False), PoolWindow(2, 0, False), PoolWindow(3, 0, True)
MOMENTUM, EPS = 0.3, 1e-3


def fused(window, input, running_mean, running_var, weight=None, bias=None, *, training, widen=False):
    """Call the op as a user would."""
    arguments = input, running_mean, running_var, weight, bias
    stages = dict(activation="relu", pool=nn.MaxPool2d(**pool_options(window)))
    if widen:
        return functional.frozen_batch_norm(*arguments, EPS, **stages)
    return functional.batch_norm(*arguments, training, MOMENTUM, EPS, **stages)


def pool_options(window):
    """The arguments of torch's `max_pool2d`, and of the reference's."""
    return dict(kernel_size=window.size, stride=2, padding=window.padding, ceil_mode=window.ceil_mode)


def reference_results(window, grad_output, tensors, *, training, dtype):
    """Return what `MaxPoolCase.run` does, from arrays. Taps are compared after rounding to `dtype`."""
    norm = reference.batch_norm(**tensors, training=training, momentum=MOMENTUM, eps=EPS, activation="relu")
    rounded = array(torch.from_numpy(norm.output).to(dtype))
    results = norm._asdict() | {"output": reference.max_pool2d(norm.output, **pool_options(window))}
    dz = np.where(
        rounded <= 0, 0, reference.max_pool2d_backward(grad_output, rounded, **pool_options(window))
    )
    return results | reference.batch_norm_backward(dz, **tensors, training=training, eps=EPS)._asdict()


class MaxPoolCase(NamedTuple):
    """The fields after `window` are those of `BatchNormCase`."""

    shape: tuple
    window: PoolWindow
    dtype: torch.dtype = torch.float32
    layout: str = "nchw"
    training: bool = True
    grad_layout: str | None = None
    parameters: str = "weight bias"
    frozen: str = ""
    widen: bool = False

    __str__ = _case_id

    def run(self, device):
        """Return the tensors before the call, the results, and the output's gradient."""
        channels, vector_dtype = self.shape[1], torch.promote_types(self.dtype, torch.float32)
        # Few distinct values make many ties. About half of the weights are negative.
        values = (
            random(self.shape, device=device).round()
            + torch.linspace(-2, 3, channels, device=device)[:, None, None]
        )
        tensors = {
            "input": arrange(values.to(self.dtype), self.layout),
            "running_mean": random([channels], vector_dtype, device, std=0.5),
            "running_var": random([channels], vector_dtype, device).abs() + 1,
            **{name: random([channels], vector_dtype, device) for name in self.parameters.split()},
        }
        wanted = [name for name in tensors if not name.startswith("running") and name not in self.frozen]
        for name in wanted:
            tensors[name].requires_grad_()
        before = {name: array(tensor) for name, tensor in tensors.items()}

        y = fused(self.window, **tensors, training=self.training, widen=self.widen)
        results = {
            "output": y,
            "running_mean": tensors["running_mean"],
            "running_var": tensors["running_var"],
        }
        layout = self.grad_layout or ("nhwc" if self.layout.startswith("nhwc") else "nchw")
        grad_output = random(y.shape, y.dtype, device, layout)
        if wanted:
            grads = torch.autograd.grad(y, [tensors[name] for name in wanted], grad_output)
            results.update(zip(wanted, grads, strict=True))
        return before, results, grad_output

    def check(self, target):
        before, results, grad_output = self.run(target.device)
        target.assert_ran(
            "relu_max_pool",
            *(["relu_max_pool_backward"] if results.keys() & {"input", "weight", "bias"} else []),
        )
        dtype, layout = torch.float32 if self.widen else self.dtype, memory_format(self.layout)
        assert_fresh(results["output"], dtype, layout)
        if "input" in results:
            assert_fresh(results["input"], self.dtype, layout)

        grad = array(grad_output)
        expected = reference_results(self.window, grad, before, training=self.training, dtype=dtype)
        # Each gradient is a sum of terms that may cancel.
        summed = np.sqrt((grad**2).sum((0, 2, 3)).max())
        terms = {
            "input": np.abs(grad).max() * np.abs(before.get("weight", 1.0)).max(),
            "weight": summed,
            "bias": summed,
        }
        for name, result in results.items():
            assert_matches(
                result, expected[name], scale=max(terms.get(name, 0), np.abs(expected[name]).max())
            )


SMALL_CASE = MaxPoolCase((2, 4, 5, 4), RESNET, torch.float64, "nhwc")
