"""Plans for tensors that fit in a GPU's memory but strain a launch. Nothing runs."""

import pytest
import torch

import gpu_nn2d
from tests.conformance.plans import triton_launches
from tests.cupy_kernels import meta
from tests.support.tensors import memory_format

_MAX_GRID = 2**31 - 1


def triton_grids(function):
    return [plan.programs for plan, _ in triton_launches(function)]


def cupy_grids(function):
    return [launch.plan.grid for launches in meta.walk(function) for launch in launches]


@pytest.mark.parametrize("grids", [triton_grids, cupy_grids], ids=["triton", "cupy"])
@pytest.mark.parametrize(
    ("layer", "shape", "layout"),
    [
        (gpu_nn2d.ReplicationPad2d((1, 0, 0, 0)), (1, 1, 2**31 + 8, 1), "nchw"),
        (gpu_nn2d.AdaptiveAvgPool2d(1), (2**31 + 8, 2, 1, 2), "nhwc"),
    ],
    ids=["pad", "pool"],
)
def test_short_rows_do_not_overflow_the_grid(grids, layer, shape, layout):
    assert max(grids(lambda: layer(meta.image(shape, torch.float16, memory_format(layout))))) <= _MAX_GRID


def test_offsets_into_partial_moments_count_towards_64_bits():
    shape = (2, 800_000_000, 1, 1)  # under 2^31 elements, but three moments per channel are over it
    layer = gpu_nn2d.BatchNorm2d(shape[1], momentum=None, device="meta")
    (plan, (_, partials, _)), *_ = triton_launches(
        lambda: layer(meta.image(shape, torch.float16, torch.contiguous_format))
    )
    assert partials.numel() > 2**31
    assert plan.arguments[-1].wide
