"""`all_gather` and `all_reduce`, with this process as one of three."""

import numpy as np
import pytest
import torch

from gpu_nn2d import _cupy_kernels, reference
from tests.support import targets
from tests.support.tensors import array, assert_matches, random


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_statistics_and_gradients_span_processes(layout):
    whole, grad = (random((7, 6, 5, 5), device=targets.DEVICE, layout=layout) for _ in range(2))
    whole[3:] += 4
    x, other = whole[:3].clone(), whole[3:]
    weight, bias, mean, variance = random((4, 6), device=targets.DEVICE).abs()
    arguments = [array(tensor) for tensor in (whole, mean, variance, weight, bias)]
    expected = reference.batch_norm(*arguments, training=True, momentum=0.25)
    expected_grads = reference.batch_norm_backward(array(grad), *arguments, training=True)
    normalised = reference.batch_norm(*arguments[:3], training=True).output
    products = np.stack([array(grad), array(grad) * normalised])

    def all_gather(local):
        count = torch.full_like(mean, 100)
        remote = torch.stack([count, other.mean((0, 2, 3)), other.var((0, 2, 3), correction=0) * count])
        return torch.stack([torch.zeros_like(local), remote, local])

    reductions = []

    def all_reduce(means):
        reductions.append(means)
        means += torch.from_numpy(products[:, 3:].sum((1, 3, 4)) / 175).to(means)

    y, grad_input, stats = torch.empty_like(x), torch.empty_like(x), x.new_empty(3, 6)
    grad_weight, grad_bias = x.new_empty(2, 6)
    counter = torch.tensor(3, device=x.device)
    with targets.activate("cupy"):
        _cupy_kernels.batch_norm_forward(
            x, None, y, stats, weight, bias, mean, variance, counter,
            True, None, 1e-5, None, 0.0, False, all_gather,
        )  # fmt: skip
        _cupy_kernels.batch_norm_backward(
            grad[:3], x, None, None, stats, weight, bias, grad_input, None, grad_weight, grad_bias,
            True, None, 0.0, all_reduce,
        )  # fmt: skip

    assert (counter.item(), len(reductions), stats[2].tolist()) == (4, 1, [175] * 6)
    assert_matches(y, expected.output[:3])
    assert_matches(mean, expected.running_mean)
    assert_matches(variance, expected.running_var)
    assert_matches(grad_input, expected_grads.input[:3])
    assert_matches(torch.stack([grad_bias, grad_weight]), products[:, :3].sum((1, 3, 4)))
