"""SyncBatchNorm's kernels in one process, which stands for one of three. So they run on a single GPU too."""

import numpy as np
import pytest
import torch

from gpu_nn2d import reference
from gpu_nn2d._norm_arguments import Affine, Epilogue, Running
from gpu_nn2d._ops.norm import sync
from gpu_nn2d._ops.norm.peers import Peers
from tests.support import targets
from tests.support.tensors import DTYPES, array, assert_matches, name_of, random

_AXES = (0, 2, 3)


@pytest.mark.parametrize(
    ("dtype", "layout"), list(zip(DTYPES, ["nchw", "nhwc"] * 2, strict=True)), ids=name_of
)
@pytest.mark.parametrize("small_device", [False, True], ids=["h100", "small"])
@pytest.mark.parametrize("backend", targets.KERNEL_NAMES)
def test_statistics_and_gradients_span_processes(backend, small_device, dtype, layout, monkeypatch):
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

    def all_gather(peers, gathered, local):
        count = torch.full_like(mean, 100)
        remote = torch.stack([count, other.mean(_AXES), other.var(_AXES, correction=0) * count])
        gathered.copy_(torch.stack([torch.zeros_like(local), remote, local]))

    reductions = []

    def all_reduce(peers, means):
        reductions.append(means)
        means += torch.from_numpy(products[:, 3:].sum((1, 3, 4)) / 175).to(means)

    monkeypatch.setattr(Peers, "all_gather", all_gather)
    monkeypatch.setattr(Peers, "all_reduce", all_reduce)
    leaves = [each.clone().requires_grad_() for each in (x, weight, bias)]
    counter = torch.tensor(3, device=x.device)
    groups = Affine(*leaves[1:]), Running(mean, variance, counter, momentum=None), Epilogue()
    with targets.activate(backend, small_device) as target:
        y = sync.run(leaves[0], *groups, eps=1e-5, peers=Peers(group=None, size=3))
        _, _, _, stats, *_ = y.grad_fn.saved_tensors
        grad_input, grad_weight, grad_bias = torch.autograd.grad(y, leaves, grad[:3])

    # Where Triton leaves one partial sum for each channel, that is sent with no launch to merge it.
    merges = backend == "cupy" or (layout == "nhwc" and not small_device)
    assert len(target.launches) == 3 + merges + 3
    assert (counter.item(), len(reductions), stats[2].tolist()) == (4, 1, [175] * 6)
    assert_matches(y, expected.output[:3])
    assert_matches(mean, expected.running_mean)
    assert_matches(variance, expected.running_var)
    assert_matches(grad_input, expected_grads.input[:3])
    assert_matches(torch.stack([grad_bias, grad_weight]), products[:, :3].sum((1, 3, 4)))
