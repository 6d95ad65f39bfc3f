"""`explain` reports what really ran, and leaves no trace."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

import gpu_nn2d
from gpu_nn2d._fusion import bytecode
from tests.fusion.models import CHANNELS, SHAPE, Residual, batch, description, every_layer, twins
from tests.support import torchscript
from tests.support.targets import activate


def test_rows_name_each_call_and_its_backend(target):
    _, fused = twins(every_layer())
    rows = gpu_nn2d.explain(fused, batch())
    assert [(row.layer, row.kind, row.shape, row.fused) for row in rows] == [
        ("0", "ReplicationPad2d", SHAPE, ()),
        ("2", "BatchNorm2d", (3, 4, 6, 9), ("silu",)),
        ("4", "LocalResponseNorm", (3, 4, 6, 9), ()),
        ("5.bn1", "BatchNorm2d", (3, 6, 6, 9), ("relu",)),
        ("5.bn2", "BatchNorm2d", (3, 6, 6, 9), ()),
        ("5.shortcut.1", "BatchNorm2d", (3, 6, 6, 9), ("add", "relu")),
        ("6", "AdaptiveAvgPool2d", (3, 6, 6, 9), ()),
        ("7", "Softmax2d", (3, 6, 2, 3), ()),
        ("8", "AdaptiveAvgPool2d", (3, 6, 2, 3), ()),
    ]
    assert [row.backend for row in rows] == [call.backend for call in target.calls] == [target.name] * 9
    assert rows[1].reason == ("the torch backend is selected" if target.name == "torch" else "")


def test_the_table():
    model = gpu_nn2d.fuse(nn.Sequential(nn.BatchNorm2d(2), nn.ReLU(), nn.BatchNorm2d(2), nn.Tanh()))
    model.append(nn.Softmax2d())
    with gpu_nn2d.use_backend("auto"):
        table = str(gpu_nn2d.explain(model, torch.randn(3, 2, 4, 4)))
    assert table.splitlines() == [
        "layer  kind         shape    backend  fused  reason",
        "0      BatchNorm2d  3x2x4x4  torch    relu   the tensor is on cpu",
        "2      BatchNorm2d  3x2x4x4  torch    -      its result goes to Tanh; the tensor is on cpu",
        "4      Softmax2d    3x2x4x4  stock    -      convert has not been called on it",
        "layer calls: 3, on kernels: 0, fused: 1",
    ]


class Mine(nn.BatchNorm2d):
    pass


class Tagged(torch.Tensor):
    pass


def hook_on(name):
    return lambda model: gpu_nn2d.fuse(model).get_submodule(name).register_forward_hook(lambda *_: None)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: None, "convert has not been called on it"),
        (gpu_nn2d.convert, "fuse has not been called on it"),
        (hook_on("bn1"), "a hook is set on it"),
        (hook_on("relu"), "its result goes to ReLU, which has a hook"),
        (lambda model: setattr(gpu_nn2d.fuse(model), "bn1", Mine(CHANNELS)), "no layer for this exact class"),
    ],
)
def test_reasons(change, reason):
    model = Residual()
    change(model)
    with activate("torch"):
        row = gpu_nn2d.explain(model, x=torch.randn(SHAPE))[0]
    assert (row.layer, row.fused) == ("bn1", ())
    assert reason in row.reason


def test_reasons_that_lie_outside_the_model(monkeypatch):
    _, fused = twins(Residual())
    row = gpu_nn2d.explain(fused, batch().as_subclass(Tagged))[0]
    assert row.backend == "torch"
    assert "tensor subclass" in row.reason
    assert "its result leaves the model" in gpu_nn2d.explain(fused.bn1, batch())[0].reason
    monkeypatch.setattr(bytecode, "IS_SUPPORTED", False)
    assert "this Python" in gpu_nn2d.explain(fused, batch())[0].reason


class Restless(Residual):
    def __init__(self):
        super().__init__()
        self.calls, self.history, self.total, self.fails = 0, [], torch.zeros(()), False

    def forward(self, x):
        self.calls += 1
        self.history.append(random.random() + np.random.rand() + torch.rand((), device=x.device).item())
        self.total += 1
        self.conv1.weight.data.mul_(2)
        self.cache = y = super().forward(x)
        if self.fails:
            raise KeyError("from the model")
        return y


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_and_the_generators_are_left_untouched(fails):
    _, model = twins(nn.Sequential(Restless(), nn.Softmax2d()))
    model[0].fails, x = fails, batch()
    before, values, buffers = description(model), copy.deepcopy(model.state_dict()), list(model.buffers())

    def draws(run):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        run()
        return random.random(), np.random.rand(), torch.rand((), device=x.device).item()

    def explain():
        with pytest.raises(KeyError, match="from the model") if fails else torch.enable_grad():
            gpu_nn2d.explain(model, x)

    assert draws(explain) == draws(lambda: None)
    assert description(model) == before
    assert (model[0].history, model[0].total, model[1]._forward_hooks) == ([], 0, {})
    assert list(map(id, model.buffers())) == list(map(id, buffers))
    torch.testing.assert_close(model.state_dict(), values, rtol=0, atol=0)


def test_it_may_run_between_forward_and_backward(target):
    stock, fused = twins(Residual())
    x = batch()
    losses = [model(x).sum() for model in (stock, fused)]
    gpu_nn2d.explain(fused, batch())
    expected, actual = (
        torch.autograd.grad(loss, m.conv1.weight) for loss, m in zip(losses, (stock, fused), strict=True)
    )
    torch.testing.assert_close(actual, expected)


def test_a_compiled_model_is_explained_as_it_runs_eagerly():
    _, fused = twins(Residual())
    rows = gpu_nn2d.explain(torch.compile(fused, backend="eager", fullgraph=True), batch())
    assert [row.fused for row in rows] == [("relu",), ("add", "relu")]


def test_models_that_it_cannot_explain():
    with pytest.raises(ValueError, match=r"0\.weight is not initialised yet"):
        gpu_nn2d.explain(nn.Sequential(nn.LazyBatchNorm2d()), batch())
    with pytest.raises(TypeError, match="TorchScript"):
        gpu_nn2d.explain(torchscript.script(nn.ReLU()), batch())
