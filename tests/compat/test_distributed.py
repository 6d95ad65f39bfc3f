"""Wrappers for data parallelism, which add hooks and change classes. One process is enough to show that."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gpu_nn2d
from tests.fusion.models import NETWORK_FUSES, assert_same_step, batch, fusions, network, step, twins
from tests.support.targets import DEVICE


@pytest.fixture(scope="module", autouse=True)
def _process_group():
    dist.init_process_group(
        "nccl" if DEVICE.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
    )
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("wrapper", [nn.parallel.DistributedDataParallel, nn.DataParallel])
def test_wrappers(wrapper):
    stock, fused = twins(network())
    wrapped = wrapper(fused, device_ids=[0] if DEVICE.type == "cuda" else None)
    for _ in range(2):
        assert fusions(wrapped, batch()) == NETWORK_FUSES
        assert_same_step(stock, fused, batch(), wrapped)


@pytest.mark.parametrize("fuse_first", [True, False])
def test_fully_shard(fuse_first):
    stock, model = twins(network(), change=gpu_nn2d.fuse if fuse_first else lambda model: model)
    mesh = init_device_mesh(DEVICE.type, (1,))
    for part in (model[3], model[4], model):
        fully_shard(part, mesh=mesh)
    if not fuse_first:
        gpu_nn2d.fuse(model)
    for _ in range(2):
        x = batch()
        assert fusions(model, x) == NETWORK_FUSES
        actual = {key: getattr(value, "full_tensor", value.clone)() for key, value in step(model, x).items()}
        torch.testing.assert_close(actual, step(stock, x))
