"""Cross-entropy on tensors too large to execute in full."""

import pytest
import torch

from gpu_nn2d import functional, reference
from perf.emulator import execution, launches
from tests.support import targets
from tests.support.tensors import array, assert_matches, memory_format, random

pytestmark = pytest.mark.offline


@pytest.mark.parametrize(
    ("shape", "layout"),
    [((2**25 + 3, 19, 2, 2), "nhwc"), ((2, 2, 2**15, 2**15 + 8), "nchw")],
    ids=["2^31 logits", "2^31 pixels"],
)
@pytest.mark.parametrize("backend", targets.KERNEL_NAMES)
def test_the_last_pixel_of_a_huge_batch(backend, shape, layout):
    """Only the last program runs, and no other memory is touched."""
    like = torch.empty(shape, dtype=torch.bfloat16, device="meta", memory_format=memory_format(layout))
    x, labels = execution.untouched(like), execution.untouched(like[:, 0].long())
    x[-1, :, -1, -1], labels[-1, -1, -1] = random(shape[1:2]), 1
    with execution.executing(backend, choose_blocks=lambda blocks: [blocks - 1]):
        loss = functional.cross_entropy(x.requires_grad_(), labels, reduction="none")
        (grad_input,) = torch.autograd.grad(loss, x, loss.new_ones(()).expand(loss.shape))
    last = array(x[-1:, :, -1, -1]), [1]
    assert_matches(loss[-1, -1, -1], reference.cross_entropy(*last))
    assert_matches(grad_input[-1:, :, -1, -1], reference.cross_entropy_backward(1, *last))


@pytest.mark.parametrize("backend", targets.KERNEL_NAMES)
def test_the_mean_of_a_hundred_million_pixels_is_accurate(backend):
    """All pixels are alike, so one program's partial stands for each, and rounding errors do not cancel."""
    plane = 2**13, 2**14
    x = execution.untouched(torch.empty(1, 5, *plane, device="meta"))
    labels = execution.untouched(torch.empty(1, *plane, dtype=torch.int64, device="meta"))
    counted = []

    def execute(launch):
        if launch.blocks == 1:
            execution.execute(launch)
            return
        execution.execute(launch, blocks=[0])
        (partials,) = (tensor for tensor in launch.tensors if tensor.shape == (launch.blocks, 2))
        partials[1:] = partials[0]
        counted.append(partials[:, 1].double().sum())

    with launches.diverted(backend, execute):
        loss = functional.cross_entropy(x, labels)
    assert counted[0] >= labels.numel() > 10**8
    torch.testing.assert_close(loss, torch.tensor(5.0).log(), rtol=1e-6, atol=0)
