"""Fused and synchronised models, against stock training on one process."""

import copy
import inspect
import os
import pickle
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gpu_nn2d
from examples.train_distributed import ResidualBlock
from perf.bench import sync_batch_norm as benchmark
from tests.support import targets
from tests.support.tensors import array, assert_matches

pytestmark = pytest.mark.offline

ROOT = Path(__file__).parents[2]
SIZES = (2, 1, 3)  # of each process's batch
OURS, STOCK = gpu_nn2d.SyncBatchNorm.convert_sync_batchnorm, nn.SyncBatchNorm.convert_sync_batchnorm


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.SiLU(), ResidualBlock(8)).double()


def train(model, ranks, processes, no_sync=nullcontext):
    """Two steps, each of two accumulated batches. The wrappers average gradients, so the loss is scaled."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(4):
        torch.manual_seed(step)
        parts = torch.randn(sum(SIZES), 3, 4, 4, dtype=torch.float64).split(SIZES)
        with nullcontext() if step % 2 else no_sync():
            (model(torch.cat([parts[rank] for rank in ranks])).sin().sum() * processes).backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()


def train_together(rank, groups, wrapper, backend):
    model = gpu_nn2d.fuse(network())
    with targets.activate(backend) as target:
        if wrapper == "ddp":
            wrapped = nn.parallel.DistributedDataParallel(model)
            OURS(model)
            train(wrapped, [rank], 3, wrapped.no_sync)
        else:
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard

            mesh = init_device_mesh("cpu", (dist.get_world_size(),))
            fully_shard(OURS(model)[3], mesh=mesh)
            train(fully_shard(model, mesh=mesh), [rank], 3)
        assert {call.backend for call in target.calls} == {backend}
        fused = [row.fused for row in gpu_nn2d.explain(model, torch.ones(2, 3, 4, 4).double())]
    state = {
        name: getattr(tensor, "full_tensor", tensor.clone)() for name, tensor in model.state_dict().items()
    }
    return fused, {name: array(tensor) for name, tensor in state.items()}


@pytest.mark.parametrize("backend", targets.KERNEL_NAMES)
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_equals_training_on_one_process(world, wrapper, backend):
    expected = network()
    train(expected, range(3), 1)
    for fused, state in world.run(train_together, wrapper, backend):
        assert fused == [("silu",), ("add", "relu")]
        for name, tensor in expected.state_dict().items():
            assert_matches(torch.tensor(state[name]), array(tensor), scale=10)


def checkpointed_gradients(model, ranks, watched=None):
    torch.manual_seed(0)
    parts = torch.randn(sum(SIZES), 3, 4, 4, dtype=torch.float64).split(SIZES)
    with FlopCounterMode(display=False) if watched == "forward" else nullcontext():
        y = checkpoint(model, torch.cat([parts[rank] for rank in ranks]), use_reentrant=False)
    with FlopCounterMode(display=False) if watched == "backward" else nullcontext():
        y.sin().sum().backward()
    return array(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))


def checkpoint_together(rank, groups, watched, backend):
    with targets.activate(backend):  # The second process is never watched, and so always fuses.
        return checkpointed_gradients(OURS(gpu_nn2d.fuse(network())), [rank], None if rank == 1 else watched)


@pytest.mark.parametrize("backend", targets.NAMES)
@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_a_checkpoint_may_be_fused_in_one_pass_only(world, watched, backend):
    total = sum(world.run(checkpoint_together, watched, backend))
    assert_matches(torch.tensor(total), checkpointed_gradients(network(), range(3)), scale=10)


def staged_gradients(change, ranks):
    """A stem, a squeeze-excite and a PReLU. Return the gradients and then the buffers."""
    from torchvision.ops import SqueezeExcitation

    torch.manual_seed(0)
    stem = nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    gated = nn.BatchNorm2d(8), nn.SiLU(), SqueezeExcitation(8, 2)
    model = change(nn.Sequential(*stem, *gated, nn.BatchNorm2d(8), nn.PReLU(8)).double())
    parts = torch.randn(sum(SIZES), 3, 6, 6, dtype=torch.float64).split(SIZES)
    model(torch.cat([parts[rank] for rank in ranks])).sin().sum().backward()
    gradients = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    return array(gradients), array(torch.cat([buffer.flatten() for buffer in model.buffers()]))


def stage_together(rank, groups):
    with targets.activate(targets.NAMES[rank]) as target:
        results = staged_gradients(lambda model: OURS(gpu_nn2d.fuse(model)), [rank])
    return *results, [call.op for call in target.calls]


def test_a_process_with_kernels_for_the_stages_pairs_up_with_those_that_have_none(world):
    gradients, buffers, ops = zip(*world.run(stage_together), strict=True)
    expected_gradients, expected_buffers = staged_gradients(lambda model: model, range(3))
    assert_matches(torch.tensor(sum(gradients)), expected_gradients, scale=10)
    for each in buffers:
        assert_matches(torch.tensor(each), expected_buffers)
    assert ops[0][:4] == ["relu_max_pool", "squeeze", "excite", "batch_norm"]


@pytest.mark.parametrize(
    "steps",
    [
        (gpu_nn2d.fuse, OURS),
        (OURS, gpu_nn2d.fuse),
        (STOCK, gpu_nn2d.fuse),
        (gpu_nn2d.fuse, STOCK, gpu_nn2d.fuse),
    ],
    ids=["fuse first", "fuse last", "stock converter first", "stock converter in between"],
)
def test_fusing_and_synchronising_go_in_either_order(steps):
    model, x = network(), torch.randn(2, 3, 4, 4).double()
    stock, parameters = copy.deepcopy(model), list(model.parameters())
    for step in steps:
        model = step(model)
    assert all(ours is theirs for ours, theirs in zip(model.parameters(), parameters, strict=True))
    model = pickle.loads(pickle.dumps(model))
    rows = gpu_nn2d.explain(model, x)
    assert [(row.kind, row.fused) for row in rows] == [
        ("SyncBatchNorm", ("silu",)),
        ("SyncBatchNorm", ("add", "relu")),
    ]
    torch.testing.assert_close(model(x), stock(x))

    gpu_nn2d.revert(model)
    assert [vars(layer).keys() for layer in model.modules()] == [
        vars(layer).keys() for layer in STOCK(stock).modules()
    ]
    assert type(model[1]) is nn.SyncBatchNorm


def test_timm_layers_keep_their_activation():
    timm_layers = pytest.importorskip("timm.layers")
    model, x = nn.Sequential(timm_layers.BatchNormAct2d(4)), torch.randn(2, 4, 3, 3)
    expected = model(x)
    with pytest.raises(TypeError, match="0 is a BatchNormAct2d"):
        OURS(model)
    model = gpu_nn2d.fuse(timm_layers.convert_sync_batchnorm(model))
    assert [row.fused for row in gpu_nn2d.explain(model, x)] == [("relu",)]
    torch.testing.assert_close(model(x), expected)


def test_a_layer_that_was_built_as_ours_outlasts_revert():
    assert type(gpu_nn2d.revert(OURS(gpu_nn2d.BatchNorm2d(4)))) is gpu_nn2d.SyncBatchNorm


def test_the_converter_sets_the_group_and_takes_any_rank_or_a_lone_layer():
    layer = OURS(nn.BatchNorm1d(4).eval(), process_group="group")
    assert (type(layer), layer.process_group, layer.training) == (gpu_nn2d.SyncBatchNorm, "group", False)
    assert inspect.signature(gpu_nn2d.SyncBatchNorm) == inspect.signature(nn.SyncBatchNorm)


def test_the_example_learns_under_torchrun():
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, *launcher, "-m", "examples.train_distributed"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("add + relu") == 2
    losses = [float(line.split()[-1]) for line in result.stdout.splitlines() if line.startswith("step")]
    assert losses[-1] < losses[0] / 2


class Unfused(nn.Module):
    """Stands in for stock's layer, which refuses CPU tensors."""

    def __init__(self, channels):
        super().__init__()
        self.bn = gpu_nn2d.SyncBatchNorm(channels)

    def forward(self, x):
        return self.bn(x)


def rehearse_benchmark(rank, groups):
    return list(benchmark.measure([(2, 8, 5, 5)], Unfused, torch.device("cpu"), calls=1))


def test_the_benchmark_reports_the_same_row_on_each_process(world):
    rows = world.run(rehearse_benchmark)
    assert rows[0] == rows[1] == rows[2]
    assert rows[0][0][0] == "2x8x5x5"
    with pytest.raises(SystemExit, match="one GPU for each"):
        benchmark.main()
