"""The launches of full-size calls, counted on meta tensors."""

import math
import random
from collections import Counter
from functools import partial

import pytest
import torch

import gpu_nn2d
from gpu_nn2d import functional
from gpu_nn2d._cupy_kernels.planning import Divisor
from gpu_nn2d._gpu import H100, Gpu
from perf import workloads
from perf.workloads import layers
from tests.cupy_kernels import variants
from tests.support import plans, targets
from tests.support.checks import BatchNormCase, LayerCase
from tests.support.group_norm import GroupNormCase
from tests.support.plans import meta_image
from tests.support.tensors import DTYPES, name_of

pytestmark = pytest.mark.offline

LAYOUTS = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=name_of)
T4 = Gpu.of(40, 64 * 1024)
LARGE_BYTES = 8 * 2**20
MERGES = (
    "batch_norm_statistics",
    "batch_norm_sums",
    "group_norm_statistics",
    "group_norm_sums",
    "cross_entropy_finish",
    "pool_merge",
)
WORKLOADS = [workload for workload in workloads.load() if "cupy" in workload.kernel_backends]


@pytest.mark.parametrize("layout", workloads.LAYOUTS)
@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.id)
def test_workloads_meet_their_floors(workload, layout):
    function, _ = layers.ours(workload, "meta")
    for dtype in ("bfloat16", "float32"):
        input_bytes = workload.input_bytes(dtype)
        passes = plans.passes(
            "cupy", partial(function, *layers.empty_inputs(workload, layout, dtype, "meta"))
        )
        for launches, direction in zip(passes, workloads.DIRECTIONS, strict=True):
            assert 1 <= len(launches) <= workload.max_launches(direction)
            if input_bytes >= LARGE_BYTES:
                moved = sum(tensor.nbytes for launch in launches for tensor in launch.tensors)
                assert moved <= 1.1 * workload.floor_bytes(dtype, direction)
                for plan in (launch.plan for launch in launches):
                    assert 2 * plan.grid >= H100.sm_count or plan.kernel.name.startswith(MERGES)
                    assert ", 1, " not in plan.kernel.name


@pytest.mark.parametrize(
    "case",
    [
        BatchNormCase((64, 16, 7, 7)),
        BatchNormCase((64, 13, 7, 7)),
        BatchNormCase((32, 4, 14, 14)),
        BatchNormCase((2, 3, 65, 65)),
        BatchNormCase((8, 24, 14, 14), layout="nhwc"),
        BatchNormCase((8, 27, 14, 14), layout="nhwc"),
        GroupNormCase((2, 6, 65, 65), 2),
        GroupNormCase((2, 27, 32, 33), 3, layout="nhwc", grad_layout="nchw", widen=True),
        LayerCase("local_response_norm", (2, 32, 55, 55), (5,)),
        LayerCase("softmax2d", (2, 19, 65, 65), layout="nhwc"),
        LayerCase("replication_pad2d", (2, 16, 64, 64), (1,)),
        LayerCase("adaptive_avg_pool2d", (8, 100, 7, 7), (1,)),
        LayerCase("adaptive_avg_pool2d", (2, 8, 65, 65), (6,)),
    ],
    ids=str,
)
def test_odd_sizes_move_in_16_byte_accesses(case):
    with targets.activate("cupy", small_device=not isinstance(case, LayerCase)) as target:
        case._replace(dtype=torch.bfloat16).run(target.device)
    image_bytes = 2 * math.prod(case.shape)
    images = [
        t for launch in target.launches for t in launch.counts.tensors if t.read + t.written >= image_bytes
    ]
    assert images
    for widths in (Counter(image.loads) + Counter(image.stores) for image in images):
        assert widths[16] >= 0.85 * widths.total()


@LAYOUTS
@pytest.mark.parametrize(
    ("shape", "counts"),
    [
        ((8, 1280, 8, 8), [1, 2]),  # The second launch of backward sums over the images.
        ((1, 1280, 8, 8), [1, 1]),
        ((128, 256, 16, 16), [1, 2]),
        ((8, 320, 128, 128), [2, 2]),
    ],
    ids=str,
)
def test_a_small_group_norm_takes_few_launches(shape, counts, layout):
    x = meta_image(shape, torch.bfloat16, layout)
    weight = x.new_empty(shape[1], requires_grad=True)
    passes = plans.passes("cupy", partial(functional.group_norm, x, 32, weight, activation="silu"))
    assert [len(launches) for launches in passes] == counts


@LAYOUTS
@pytest.mark.parametrize("name", ["resnet50", "densenet121"])
def test_a_model_compiles_few_kernels_at_any_image_size(name, layout):
    models = pytest.importorskip("torchvision.models")
    with torch.device("meta"):
        model = gpu_nn2d.convert(getattr(models, name)()).to(torch.bfloat16, memory_format=layout)
    kernels = set()
    for size in (224, 97):
        x = meta_image((32, 3, size, size), torch.bfloat16, layout)
        kernels |= {launch.plan.kernel for launch in plans.step("cupy", partial(model, x))}
    assert 4 <= len(kernels) <= 12


@pytest.mark.parametrize("gpu", [H100, T4], ids=["h100", "t4"])
def test_any_shape_gets_a_launch_that_the_gpu_accepts(gpu):
    rng = random.Random(0)
    sizes = (1, 1, 2, 3, 7, 8, 24, 27, 64, 65, 224, 1000, 4096, 70_001, 2**31 + 5)
    for _ in range(300):
        shape = tuple(rng.choice(sizes) for _ in range(4))
        if not math.prod(shape) // shape[1] > 1 or math.prod(shape) > 2**34 or shape[1] > 2**20:
            continue
        x = meta_image(shape, rng.choice(DTYPES), rng.choice([torch.contiguous_format, torch.channels_last]))
        groups = rng.choice([1, math.gcd(shape[1], 8), shape[1]])
        weight = x.new_empty(shape[1], requires_grad=True)
        for function, arguments in [
            (partial(functional.group_norm, residual=x, activation="silu"), (groups, weight)),
            (functional.batch_norm, (None, None, None, None, True)),
            (functional.local_response_norm, (5,)),
            (functional.softmax2d, ()),
            (functional.replication_pad2d, ((rng.choice([0, 1, 3]),) * 4,)),
            (functional.adaptive_avg_pool2d, ((rng.choice([1, 6, None]), rng.choice([1, 2, None])),)),
        ]:
            for plan in (launch.plan for launch in plans.step("cupy", partial(function, x, *arguments), gpu)):
                assert plan.kernel in variants.ALL
                assert 0 < plan.grid < 2**31, (function, shape)
                assert plan.block in range(32, 257, 32), (function, shape)
                assert plan.shared_bytes <= max(gpu.block_shared_bytes, 48 * 1024), (function, shape)


def test_division_by_multiplication_is_exact():
    for value in (*range(1, 300), 4225, 65_535, 65_537, 2**30 + 1, 2**31 - 1, 2**31):
        _, multiplier, shift = Divisor.of(value)
        assert multiplier < 2**32
        top = 2**31 - 1
        for n in (0, value - 1, min(value, top), top // value * value - 1, top // value * value, top):
            assert n < 0 or (((n * multiplier >> 32) + n) % 2**32) >> shift == n // value
