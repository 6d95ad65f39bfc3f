"""Corners of stock's behaviour that its own samples leave out."""

import math

import pytest
import torch
from torch import nn

import gpu_nn2d
from gpu_nn2d import functional, reference
from tests.support.checks import ACTIVATIONS
from tests.support.layers import SHAPE
from tests.support.tensors import array, assert_matches, random


@pytest.mark.parametrize("name", ["alpha", "beta", "k"])
def test_local_response_norm_takes_a_learned_constant(target, name):
    x = random(SHAPE, device=target.device)
    results = []
    for library in (nn, gpu_nn2d):
        layer = library.LocalResponseNorm(3, **{name: nn.Parameter(x.new_tensor(0.5))})
        y = layer(x)
        results.append((y, *torch.autograd.grad(y.square().mean(), list(layer.parameters()))))
    torch.testing.assert_close(*results)


def test_cross_map_lrn_takes_a_tensor_constant(target):
    x = random(SHAPE, device=target.device)
    torch.testing.assert_close(
        *(library.CrossMapLRN2d(3, x.new_tensor(0.5))(x) for library in (gpu_nn2d, nn))
    )
    assert [call.backend for call in target.calls] == ["torch"]


@pytest.mark.parametrize("activation", ["relu", "relu6", "hardswish"])
def test_a_flat_activation_stops_a_nan_gradient(target, activation):
    x = torch.full((1, 1, 1, 2), -5.0, device=target.device, requires_grad=True)
    statistics, grad_output = (x.new_zeros(1), x.new_ones(1)), torch.full_like(x, math.nan)
    y = functional.batch_norm(x, *statistics, activation=ACTIVATIONS[activation])
    (grad_input,) = torch.autograd.grad(y, x, grad_output)
    assert not grad_input.any()
    arrays = map(array, (grad_output, x, *statistics))
    assert_matches(grad_input, reference.batch_norm_backward(*arrays, activation=activation).input)
