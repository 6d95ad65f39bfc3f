"""A long-running process does not grow: neither with each new shape, nor with each step."""

import itertools
import sys

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from gpu_nn2d._ops import prepared
from perf.emulator import launches
from tests.support import layers, plans, targets
from tests.support.layers import NAMES, SHAPE
from tests.support.tensors import Allocations, random


def package_caches():
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("gpu_nn2d.")]
    return {value for module in modules for value in vars(module).values() if hasattr(value, "cache_info")}


@pytest.mark.parametrize("backend", targets.KERNEL_NAMES)
def test_only_bounded_caches_grow_with_a_thousand_shapes(backend, monkeypatch):
    monkeypatch.setattr(prepared, "MAX_ENTRIES", 100)
    model = torch.nn.Sequential(*(layers.ours(name, "meta") for name in NAMES))

    def run(heights):
        for height, width in itertools.product(heights, range(21, 41)):
            layout = torch.channels_last if width % 2 else torch.contiguous_format
            model(plans.meta_image((4, SHAPE[1], height, width), torch.float32, layout)).sum().backward()

    with launches.diverted(backend, lambda launch: None):
        run(range(10, 15))
        before = {cache: cache.cache_info() for cache in package_caches()}
        run(range(15, 60))
        sizes = sorted(map(len, prepared.caches))
    assert sizes[-6:] == [100] * 6  # one for each op's forward pass, and one for backward
    missed = [cache for cache, info in before.items() if cache.cache_info().misses > info.misses]
    assert [cache.__qualname__ for cache in missed if cache.cache_info().maxsize is None] == []


@pytest.mark.parametrize("name", [*NAMES, "fused"])
@pytest.mark.parametrize("backend", targets.KERNEL_NAMES)
def test_backward_frees_all_but_the_output(backend, name):
    layer = layers.ours("BatchNorm2d" if name == "fused" else name, targets.DEVICE)
    leaf = random(SHAPE, device=targets.DEVICE).requires_grad_()
    with targets.activate(backend, small_device=True) as target, Allocations() as allocations:
        y = layer(leaf * 2, leaf * 3, "relu") if name == "fused" else layer(leaf * 2)
        torch.autograd.grad(y, leaf, torch.ones_like(y))
    assert {call.backend for call in target.calls} == {backend}

    own = {StorageWeakRef(t.untyped_storage()).cdata for t in (leaf, *layer.parameters(), *layer.buffers())}
    assert allocations.alive() - own == {StorageWeakRef(y.untyped_storage()).cdata}
    del y
    assert allocations.alive() <= own
