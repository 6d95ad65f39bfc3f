"""Runs the CuPy backend: through CuPy where there is a GPU, and with its kernels built by g++ elsewhere."""

from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from gpu_nn2d import _cupy_kernels
from gpu_nn2d._backends import choice
from gpu_nn2d._cupy_kernels import runtime
from gpu_nn2d._cupy_kernels.plan import H100, Device, Launch
from tests.support.cupy_harness import host

# No tensor is small on this device and tiles are tiny, so small tensors take split and looped plans.
SMALL_DEVICE = Device(processors=132, tile_bytes=4096, small_bytes=0)


class Launched(NamedTuple):
    plan: Launch
    traffic: list | None  # None on a GPU


@contextmanager
def running(small_device=False, on_host=host.run):
    """Yield a list that grows by one entry per launch. `on_host` stands in for a missing GPU."""
    has_gpu, launches = torch.cuda.is_available(), []
    real_launch, real_describe = runtime.launch, runtime.describe

    def launch(device, plan, tensors, scalars=()):
        assert plan.shared_bytes <= max(describe(device).tile_bytes, 48 * 1024)
        traffic = real_launch(device, plan, tensors, scalars) if has_gpu else on_host(plan, tensors, scalars)
        launches.append(Launched(plan, traffic))

    def describe(device):
        return SMALL_DEVICE if small_device else real_describe(device) if has_gpu else H100

    with ExitStack() as stack:
        if has_gpu:
            pytest.importorskip("cupy")
        else:
            stack.enter_context(mock.patch.dict(choice.LOADERS, cupy=lambda device: _cupy_kernels))
            choice.resolve.cache_clear()
            stack.callback(choice.resolve.cache_clear)
        stack.enter_context(mock.patch.multiple(runtime, launch=launch, describe=describe))
        yield launches
