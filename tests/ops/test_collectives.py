"""SyncBatchNorm's kernels in one process, which stands for one of three. So they run on a single GPU too."""

import numpy as np
import pytest
import torch

from gpu_nn2d import reference
from gpu_nn2d._backends import choice
from tests.support import targets
from tests.support.tensors import DTYPES, array, assert_matches, name_of, random

_AXES = (0, 2, 3)


@pytest.mark.parametrize(
    ("dtype", "layout"), list(zip(DTYPES, ["nchw", "nhwc"] * 2, strict=True)), ids=name_of
)
@pytest.mark.parametrize("small_device", [False, True], ids=["h100", "small"])
@pytest.mark.parametrize("backend", targets.KERNEL_NAMES)
def test_statistics_and_gradients_span_processes(backend, small_device, dtype, layout):
    """This process has three of seven images, another has four, and the third has none."""
    whole, grad = (random((7, 6, 5, 5), dtype, targets.DEVICE, layout) for _ in range(2))
    whole[3:] += 4
    accumulator = torch.promote_types(dtype, torch.float32)
    x, other = whole[:3].clone(), whole[3:].to(accumulator)
    weight, bias, mean, variance = random((4, 6), accumulator, targets.DEVICE).abs()
    arguments = [array(tensor) for tensor in (whole, mean, variance, weight, bias)]
    expected = reference.batch_norm(*arguments, training=True, momentum=0.25)
    expected_grads = reference.batch_norm_backward(array(grad), *arguments, training=True)
    normalised = reference.batch_norm(*arguments[:3], training=True).output
    products = np.stack([array(grad), array(grad) * normalised])

    def all_gather(local):
        count = torch.full_like(mean, 100)
        remote = torch.stack([count, other.mean(_AXES), other.var(_AXES, correction=0) * count])
        return torch.stack([torch.zeros_like(local), remote, local])

    reductions = []

    def all_reduce(means):
        reductions.append(means)
        means += torch.from_numpy(products[:, 3:].sum((1, 3, 4)) / 175).to(means)

    y, grad_input, stats = torch.empty_like(x), torch.empty_like(x), mean.new_empty(3, 6)
    grad_weight, grad_bias = mean.new_empty(2, 6)
    counter = torch.tensor(3, device=x.device)
    with targets.activate(backend, small_device) as target:
        kernels = choice.resolve(backend, x.device).kernels
        kernels.batch_norm_forward(
            x, None, y, stats, weight, bias, mean, variance, counter,
            True, None, 1e-5, None, 0.0, False, all_gather,
        )  # fmt: skip
        kernels.batch_norm_backward(
            grad[:3], x, None, None, stats, weight, bias, grad_input, None, grad_weight, grad_bias,
            True, None, 0.0, all_reduce,
        )  # fmt: skip

    assert len(target.launches) == 4 + 3
    assert (counter.item(), len(reductions), stats[2].tolist()) == (4, 1, [175] * 6)
    assert_matches(y, expected.output[:3])
    assert_matches(mean, expected.running_mean)
    assert_matches(variance, expected.running_var)
    assert_matches(grad_input, expected_grads.input[:3])
    assert_matches(torch.stack([grad_bias, grad_weight]), products[:, :3].sum((1, 3, 4)))
