"""Plans follow from the described GPU. Nothing is compiled; the audit does that for an H100."""

import random
from functools import partial

import pytest
import torch

import gpu_nn2d
from perf.audit.findings import TUNED_BYTES
from perf.audit.traffic import launch_bytes
from perf.emulator.cards import CARDS
from tests.support import plans, targets
from tests.support.tensors import memory_format

pytestmark = pytest.mark.offline

LAYERS = {
    "batch_norm": lambda channels: gpu_nn2d.BatchNorm2d(channels, device="meta"),
    "lrn": lambda channels: gpu_nn2d.LocalResponseNorm(5),
    "cross_map": lambda channels: gpu_nn2d.CrossMapLRN2d(5),
    "softmax": lambda channels: gpu_nn2d.Softmax2d(),
    "pad": lambda channels: gpu_nn2d.ReplicationPad2d(2),
    "global_pool": lambda channels: gpu_nn2d.AdaptiveAvgPool2d(1),
    "pool": lambda channels: gpu_nn2d.AdaptiveAvgPool2d(3),
}
LAYOUTS = pytest.mark.parametrize("layout", ["nchw", "nhwc"])
BACKENDS = pytest.mark.parametrize("backend", targets.KERNEL_NAMES)


def passes_of(backend, name, shape, layout, card="h100"):
    x = plans.meta_image(shape, torch.bfloat16, memory_format(layout))
    return plans.passes(backend, partial(LAYERS[name](shape[1]), x), CARDS[card].gpu)


@LAYOUTS
@pytest.mark.parametrize("name", LAYERS)
@BACKENDS
def test_a_pass_over_2_mb_gives_half_of_the_sms_a_program(backend, name, layout):
    choose = random.Random(0).choice
    shapes = [(1, 16, 512, 512), (1, 1, 1, 5_000_000), (100_000, 3, 4, 4), (20, 100_000, 9, 9)]
    for _ in range(60):
        side = choose([7, 14, 28, 55, 65, 112, 224])
        shapes.append((choose([1, 2, 8, 16, 32, 128]), choose([3, 16, 24, 27, 96, 256, 672]), side, side))
    for shape in shapes:
        card = choose(list(CARDS))
        forward, backward = passes_of(backend, name, shape, layout, card)
        for launch in forward + backward:
            has_image = any(tensor.dim() == 4 and tensor.shape[2:] == shape[2:] for tensor in launch.tensors)
            if has_image and launch_bytes(launch.tensors) >= TUNED_BYTES:
                assert 2 * launch.blocks >= CARDS[card].sm_count, (card, shape, launch.kernel)


@LAYOUTS
@pytest.mark.parametrize("card", CARDS)
@BACKENDS
def test_batch_norm_takes_the_launches_that_its_size_calls_for(backend, card, layout):
    def counts(shape):
        return [len(each) for each in passes_of(backend, "batch_norm", shape, layout, card)]

    assert counts((8, 64, 7, 7)) == [1, 1]
    assert counts((128, 512, 7, 7)) == counts((32, 1024, 14, 14)) == [2, 2]
    assert counts((128, 3, 224, 224)) in ([3, 3], [2, 2])


@BACKENDS
def test_many_partials_are_merged_by_many_programs(backend):
    for _, merge, _ in passes_of(backend, "batch_norm", (128, 16, 112, 112), "nhwc"):
        partials = max(tensor.nbytes for tensor in merge.tensors)
        assert partials / merge.blocks < 16 * 1024
