"""The references against torch in float64, and their gradients against finite differences."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gpu_nn2d import reference
from tests.support.checks import ACTIVATIONS, SLOPE

SHAPE = (2, 6, 5, 4)

LAYERS = [
    *(("local_response_norm", nn.LocalResponseNorm, (size, 0.9, 0.6, 1.3)) for size in (1, 2, 3, 4, 9)),
    *(("cross_map_lrn2d", nn.CrossMapLRN2d, (size, 0.9, 0.6, 1.3)) for size in (1, 2, 3, 4, 5, 20)),
    ("softmax2d", nn.Softmax2d, ()),
    *(("replication_pad2d", nn.ReplicationPad2d, (padding,)) for padding in (2, (3, -1, -2, 9))),
    *(("adaptive_avg_pool2d", nn.AdaptiveAvgPool2d, (size,)) for size in (1, 3, (7, None))),
]


def normal(*shape, seed):
    return np.random.default_rng(seed).normal(0.3, 1.7, shape)


def assert_is_gradient(function, x, grad_output, gradient):
    """Compare along a few random directions with central differences."""
    for seed in range(3):
        step = 1e-6 * normal(*x.shape, seed=100 + seed)
        change = ((function(x + step) - function(x - step)) * grad_output).sum() / 2
        assert (gradient * step).sum() == pytest.approx(change, rel=1e-6)


@pytest.mark.parametrize(("name", "layer", "args"), LAYERS, ids=str)
def test_layers(name, layer, args):
    forward, backward = getattr(reference, name), getattr(reference, f"{name}_backward")
    x = normal(*SHAPE, seed=0)
    y = forward(x, *args)
    np.testing.assert_allclose(y, layer(*args)(torch.from_numpy(x)).numpy(), rtol=1e-12, atol=1e-14)
    grad_output = normal(*y.shape, seed=1)
    assert_is_gradient(lambda x: forward(x, *args), x, grad_output, backward(grad_output, x, *args))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_batch_norm(activation, training):
    values = {
        "input": normal(*SHAPE, seed=0),
        "running_mean": normal(6, seed=1),
        "running_var": normal(6, seed=2) ** 2 + 1,
        "weight": normal(6, seed=3),
        "bias": normal(6, seed=4),
        "residual": normal(*SHAPE, seed=5),
    }
    options = {"training": training, "eps": 1e-3, "activation": activation, "negative_slope": SLOPE}
    result = reference.batch_norm(**values, momentum=0.3, **options)

    *tensors, residual = (torch.tensor(value) for value in values.values())
    activate = ACTIVATIONS[activation] or nn.Identity()
    activate = getattr(F, activate) if isinstance(activate, str) else activate
    output = activate(F.batch_norm(*tensors, training, 0.3, 1e-3) + residual)
    for ours, theirs in zip(result, (output, *tensors[1:3]), strict=True):
        np.testing.assert_allclose(ours, theirs.numpy(), rtol=1e-11, atol=1e-13)

    grad_output = normal(*SHAPE, seed=6)
    for name, gradient in reference.batch_norm_backward(grad_output, **values, **options)._asdict().items():

        def forward(value, name=name):
            return reference.batch_norm(**{**values, name: value}, **options).output

        assert_is_gradient(forward, values[name], grad_output, gradient)


def test_imports_no_torch():
    code = "import sys, reference; sys.exit('torch' in sys.modules)"
    folder = Path(reference.__file__).parents[1]
    assert subprocess.run([sys.executable, "-c", code], cwd=folder).returncode == 0
