"""SyncBatchNorm on real processes, against one batch norm over the joined batch."""

import copy
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import gpu_nn2d
from tests.support import targets
from tests.support.tensors import array, assert_matches, random

pytestmark = pytest.mark.offline

CHANNELS = 8
MEMBERS = {"all": (0, 1, 2), "pair": (0, 2)}


class Batch(NamedTuple):
    """One shape and layout for each process, without the channels."""

    shapes: tuple
    layouts: tuple = ("nchw",) * 3
    activation: str | None = "relu"
    momentum: float | None = 0.3
    group: str = "all"
    dtype: torch.dtype = torch.float32
    mean: float = 0.3

    def tensors(self, rank):
        """Return the input, the residual and the output's gradient."""
        torch.manual_seed(rank)
        shape = self.shapes[rank][0], CHANNELS, *self.shapes[rank][1:]
        x = random(shape, self.dtype, layout=self.layouts[rank], mean=self.mean + rank)
        return x, random(shape, self.dtype), random(shape, self.dtype)

    def layer(self, kind, **options):
        torch.manual_seed(9)
        layer = kind(CHANNELS, momentum=self.momentum, **options)
        for parameter in layer.parameters():
            nn.init.uniform_(parameter, 0.5, 2)
        return layer.to(torch.promote_types(self.dtype, torch.float32))


BATCHES = {
    "even": Batch(((2, 4, 4),) * 3),
    "uneven": Batch(((3, 5, 7), (1, 1, 1), (2, 4, 6)), ("nhwc", "nchw", "transposed"), "silu", None),
    "one is empty": Batch(((2, 3, 3), (0, 3, 3), (1, 4, 2)), momentum=None),
    "the first is empty": Batch(
        ((0, 3, 3), (2, 3, 0), (4, 4, 2)), activation=None, dtype=torch.float64, mean=1e3
    ),
    "a pair": Batch(((2, 3, 3), (1, 1, 1), (3, 2, 2)), ("nhwc",) * 3, group="pair", dtype=torch.bfloat16),
    "2D": Batch(((4,), (1,), (0,)), activation="gelu"),
    "3D and 5D": Batch(((2, 5), (1, 2, 2, 2), (3, 1))),
}


@contextmanager
def counting_collectives():
    names = [
        name for name in ("all_gather_single", "all_gather_into_tensor", "all_reduce") if hasattr(dist, name)
    ]
    spies = {name: mock.Mock(wraps=getattr(dist, name)) for name in names}
    with mock.patch.multiple(dist, **spies):
        yield lambda: sum(spy.call_count for spy in spies.values())


def penalised(y, x, grad_output):
    """A loss whose gradient needs the layer's second derivative."""
    return torch.autograd.grad((y.square() * grad_output).sum(), x, create_graph=True)[0].square().sum()


def two_steps(rank, groups, batch, backends, twice_differentiated=False):
    if rank not in MEMBERS[batch.group]:
        return None
    layer = batch.layer(gpu_nn2d.SyncBatchNorm, process_group=groups[batch.group])
    x, residual, grad_output = batch.tensors(rank)
    x.requires_grad_(), residual.requires_grad_()
    with targets.activate(backends[rank]) as target, counting_collectives() as collectives:
        layer(x * 2)
        y = layer(x, residual, batch.activation)
        assert collectives() == 2
        if twice_differentiated:
            penalised(y, x, grad_output).backward()
        else:
            y.backward(grad_output)
            assert collectives() == 3
            target.assert_ran("batch_norm", "batch_norm", "batch_norm_backward")
    grads = {"x": x.grad, "residual": residual.grad, "weight": layer.weight.grad, "bias": layer.bias.grad}
    return {name: array(tensor) for name, tensor in {"y": y, **grads, **dict(layer.named_buffers())}.items()}


def as_rows(tensor):
    return torch.as_tensor(tensor).movedim(1, -1).reshape(-1, CHANNELS).double()


def check(world, batch, backends, twice_differentiated=False):
    members = MEMBERS[batch.group]
    results = [result for result in world.run(two_steps, batch, backends, twice_differentiated) if result]
    x, residual, grad_output = (
        torch.cat([as_rows(part) for part in parts])
        for parts in zip(*map(batch.tensors, members), strict=True)
    )
    layer = batch.layer(nn.BatchNorm1d).double()
    layer(x * 2)
    y = layer(x.requires_grad_()) + residual.requires_grad_()
    y = getattr(F, batch.activation)(y) if batch.activation else y
    penalised(y, x, grad_output).backward() if twice_differentiated else y.backward(grad_output)

    def compare(actual, expected):
        assert_matches(actual.to(batch.dtype), array(expected), rounded_to=batch.dtype)

    for name, expected in {"y": y, "x": x.grad, "residual": residual.grad}.items():
        compare(torch.cat([as_rows(result[name]) for result in results]), expected)
    for name, parameter in layer.named_parameters():
        compare(torch.tensor(sum(result[name] for result in results)), parameter.grad)
    for name, buffer in layer.named_buffers():
        compare(torch.tensor(results[0][name]), buffer)
        assert all(np.array_equal(result[name], results[0][name]) for result in results)


@pytest.mark.parametrize("backend", targets.NAMES)
@pytest.mark.parametrize("name", BATCHES)
def test_equals_one_batch_norm_over_the_joined_batch(world, name, backend):
    check(world, BATCHES[name], (backend,) * 3)


@pytest.mark.parametrize("name", ["even", "uneven", "one is empty"])
def test_processes_may_differ_in_backend(world, name):
    check(world, BATCHES[name], targets.NAMES)


def test_second_derivatives(world):
    check(world, BATCHES["one is empty"]._replace(dtype=torch.float64), ("triton",) * 3, True)


@pytest.mark.parametrize("backend", targets.NAMES)
@pytest.mark.parametrize("values", [0, 1])
def test_too_small_a_joined_batch_leaves_the_statistics(world, backend, values):
    results = world.run(two_steps, Batch(((0, 2, 2), (values, 1, 1), (0, 1, 1))), (backend,) * 3)
    for result in results:
        assert result["running_mean"].tolist() == [0] * CHANNELS
        assert result["running_var"].tolist() == [1] * CHANNELS
        assert result["num_batches_tracked"] == 2
    assert results[0]["weight"].tolist() == [0] * CHANNELS


def without_communication(rank, groups):
    x = random((2, CHANNELS, 3, 3))
    pairs = [(gpu_nn2d.SyncBatchNorm(CHANNELS).eval(), nn.BatchNorm2d(CHANNELS).eval())]
    if rank == 1:
        pairs.append(
            (gpu_nn2d.SyncBatchNorm(CHANNELS, process_group=groups["alone"]), nn.BatchNorm2d(CHANNELS))
        )
    with targets.activate("triton") as target, counting_collectives() as collectives:
        for ours, stock in pairs:
            torch.testing.assert_close(ours(x, x, "relu"), (stock(x) + x).relu())
            target.assert_ran("batch_norm")
        return collectives()


def test_eval_and_a_group_of_one_do_not_communicate(world):
    assert world.run(without_communication) == [0, 0, 0]


def compiled(rank, groups):
    layer, x = gpu_nn2d.SyncBatchNorm(CHANNELS), random((2 + rank, CHANNELS, 3, 3), mean=rank)
    expected = copy.deepcopy(layer)(x, x, "relu")
    return torch.equal(torch.compile(layer, backend="eager")(x, x, "relu"), expected)


def test_torch_compile_still_synchronises(world):
    assert all(world.run(compiled))


@pytest.mark.parametrize(
    "shape", [(4, CHANNELS), (2, CHANNELS, 5), (2, CHANNELS, 3, 3), (2, CHANNELS, 2, 2, 2)]
)
def test_without_a_process_group_it_is_plain_batch_norm(shape):
    x = random(shape)
    torch.testing.assert_close(gpu_nn2d.SyncBatchNorm(CHANNELS)(x), nn.SyncBatchNorm(CHANNELS)(x))


@pytest.mark.parametrize(("shape", "message"), [((4,), "at least 2D"), ((4, 0, 2), "non-zero")])
def test_bad_shapes_raise_as_in_stock(shape, message):
    with pytest.raises(ValueError, match=message):
        gpu_nn2d.SyncBatchNorm(CHANNELS)(torch.ones(shape))
