"""Plans for tensors that fit in a GPU's memory but strain a launch. Nothing runs."""

import pytest
import torch

import gpu_nn2d
from tests.support import plans, targets
from tests.support.plans import meta_image
from tests.support.tensors import memory_format

_MAX_GRID = 2**31 - 1


@pytest.mark.parametrize("backend", targets.KERNEL_NAMES)
@pytest.mark.parametrize(
    ("layer", "shape", "layout"),
    [
        (gpu_nn2d.ReplicationPad2d((1, 0, 0, 0)), (1, 1, 2**31 + 8, 1), "nchw"),
        (gpu_nn2d.AdaptiveAvgPool2d(1), (2**31 + 8, 2, 1, 2), "nhwc"),
    ],
    ids=["pad", "pool"],
)
def test_short_rows_do_not_overflow_the_grid(backend, layer, shape, layout):
    launches = plans.step(backend, lambda: layer(meta_image(shape, torch.float16, memory_format(layout))))
    assert max(launch.blocks for launch in launches) <= _MAX_GRID


def test_offsets_into_partial_moments_count_towards_64_bits():
    shape = (2, 800_000_000, 1, 1)  # under 2^31 elements, but three moments per channel are over it
    layer = gpu_nn2d.BatchNorm2d(shape[1], momentum=None, device="meta")
    moments, *_ = plans.step(
        "triton", lambda: layer(meta_image(shape, torch.float16, torch.contiguous_format))
    )
    _, partials, _ = moments.arguments
    assert partials.numel() > 2**31
    assert moments.plan.arguments[-1].int64_offsets
