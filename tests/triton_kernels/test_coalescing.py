"""Accesses to single elements, whose addresses Triton 3.9 computes from contiguity hints.

`make test-newest` runs these under that version. Neighbours in each case's tile are not always neighbours in
memory, so a hint that overstated their contiguity could send a thread to the wrong address.
"""

import pytest
import torch

import gpu_nn2d
from tests.support import targets
from tests.support.group_norm import GroupNormCase

CASES = {
    "a thread takes one pixel of four planes": GroupNormCase((3, 5, 13, 15), 1, torch.float32, "nchw"),
    "a warp's channels run into the next image": GroupNormCase((5, 3, 5, 7), None, torch.float32, "nhwc"),
    "a transposed tensor has no vectors": GroupNormCase(
        (2, 3, 9, 11), 1, torch.bfloat16, "nchw", "relu", residual="nhwc", grad_layout="nhwc"
    ),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_single_elements_are_found(case):
    with targets.activate("triton") as target:
        case.check(target)


def test_an_expanded_gradient_is_read_in_bounds():
    with targets.activate("triton") as target:
        x = torch.ones(2, 3, 4, 4, dtype=torch.float64, device=target.device, requires_grad=True)
        layer = gpu_nn2d.BatchNorm2d(3).to(x).eval()
        layer(x).sum().backward()
        target.assert_ran("batch_norm", "batch_norm_backward")
    torch.testing.assert_close(x.grad, torch.full_like(x, (1 + layer.eps) ** -0.5))
