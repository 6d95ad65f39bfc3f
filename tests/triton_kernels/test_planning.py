"""Launch plans, which need no GPU and no compiler."""

import math
import random

import pytest
import torch

pytest.importorskip("triton")

import gpu_nn2d
from gpu_nn2d.triton_kernels import device, planning
from tests.support import plans

LAYERS = {
    "batch_norm": lambda channels: gpu_nn2d.BatchNorm2d(channels, device="meta"),
    "lrn": lambda channels: gpu_nn2d.LocalResponseNorm(5),
    "cross_map": lambda channels: gpu_nn2d.CrossMapLRN2d(5),
    "softmax": lambda channels: gpu_nn2d.Softmax2d(),
    "pad": lambda channels: gpu_nn2d.ReplicationPad2d(2),
    "global_pool": lambda channels: gpu_nn2d.AdaptiveAvgPool2d(1),
    "pool": lambda channels: gpu_nn2d.AdaptiveAvgPool2d(3),
}
# These read only partial sums.
MERGES = ("batch_norm.merge", "batch_norm.sum", "pool.finish")


def launches_of(name, shape, layout, dtype=torch.bfloat16):
    return plans.step("triton", lambda: LAYERS[name](shape[1])(plans.meta_image(shape, dtype, layout)))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])
@pytest.mark.parametrize("name", LAYERS)
def test_every_pass_over_a_large_input_fills_the_gpu(name, layout):
    choose = random.Random(0).choice
    shapes = [(1, 16, 512, 512), (1, 1, 1, 5_000_000), (100_000, 3, 4, 4), (20, 100_000, 9, 9)]
    while len(shapes) < 40:
        side = choose([7, 14, 28, 55, 65, 112, 224, 513])
        shape = choose([1, 2, 8, 128]), choose([3, 16, 24, 27, 96, 256, 2048]), side, side
        shapes += [shape] * (2 * math.prod(shape) >= device.H100.large_bytes)
    for shape in shapes:
        for launch in launches_of(name, shape, layout):
            assert launch.kernel in MERGES or launch.blocks >= 132, (shape, launch.kernel)


def test_the_multiplier_divides_exactly():
    generator = random.Random(0)
    for divisor in (1, 2, 3, 7, 49, 4096, 4225, 2**30 + 1, 2**31 - 1):
        ((_, encoded),) = planning.divisors(divisor)
        multiplier, shift = divmod(encoded >> 2, 64)
        assert multiplier < 2**32
        multiples = [generator.randrange(2**31) // divisor * divisor for _ in range(200)]
        for n in {0, 2**31 - 1, *multiples, *(max(n - 1, 0) for n in multiples)}:
            assert n * multiplier >> (31 + shift) == n // divisor


def test_sizes_never_look_special_to_triton():
    assert all(value != 1 and value % 16 for value in planning.opaque(*range(-64, 65)))
