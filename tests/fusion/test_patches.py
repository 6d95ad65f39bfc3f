"""Tools that patch torch, or a layer's `forward`, get what they would get from the stock model."""

import functools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gpu_nn2d
from gpu_nn2d._fusion.stand_in import StandIn
from tests.fusion.blocks import block
from tests.fusion.models import (
    CHANNELS,
    NETWORK_FUSES,
    assert_same_step,
    batch,
    every_layer,
    foreign_layers,
    fusions,
    network,
    twins,
)
from tests.support import layers
from tests.support.targets import activate


class GuidedReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clamp(min=0)

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(min=0) * (ctx.saved_tensors[0] > 0)


def test_guided_backpropagation(target, monkeypatch):
    stock, fused = twins(network())
    assert_same_step(stock, fused, batch())
    with monkeypatch.context() as patch:
        patch.setattr(F, "relu", lambda x, inplace=False: GuidedReLU.apply(x))
        assert_same_step(stock, fused, batch())
        assert fusions(fused, batch()) == ["silu", "", "add", "", "", "add"]
        assert "replaced torch.nn.functional.relu" in gpu_nn2d.explain(fused, batch())[1].reason
    assert fusions(fused, batch()) == NETWORK_FUSES


def shifted(function):
    """A patch that has the function's names, changes its result, and takes only real tensors."""

    @functools.wraps(function)
    def patch(*args, **kwargs):
        assert not any(isinstance(each, StandIn) for each in args)
        return function(*args, **kwargs) - 0.5

    return patch


def activated_by(module):
    return lambda: nn.Sequential(nn.BatchNorm2d(CHANNELS), module())


def dropped_by(module):
    return lambda: nn.Sequential(nn.BatchNorm2d(CHANNELS), module(), nn.ReLU()).eval()


def written(forward):
    return lambda: block(forward)


PATCHES = [
    (activated_by(nn.ReLU), torch, "relu"),
    (activated_by(lambda: nn.ReLU(inplace=True)), torch, "relu_"),
    (activated_by(nn.ReLU), nn.ReLU, "forward"),
    (activated_by(nn.ReLU), nn.ReLU, "_call_impl"),
    (activated_by(nn.ReLU6), F, "hardtanh"),
    (activated_by(nn.LeakyReLU), F, "leaky_relu"),
    (activated_by(nn.SiLU), F, "silu"),
    (activated_by(nn.SiLU), torch._C._nn, "silu"),
    (activated_by(nn.Hardswish), F, "hardswish"),
    (activated_by(nn.GELU), F, "gelu"),
    (dropped_by(nn.Dropout), F, "dropout"),
    (dropped_by(nn.Dropout2d), F, "dropout2d"),
    (written(lambda self, x: F.relu(self.bn(x))), torch, "relu"),
    (written(lambda self, x: torch.relu(self.bn(x))), F, "relu"),
    (written(lambda self, x: self.bn(x).relu()), Tensor, "relu"),
    (written(lambda self, x: self.bn(x) + x), Tensor, "__add__"),
    (written(lambda self, x: x + self.bn(x)), Tensor, "__add__"),
    (written(lambda self, x: self.bn(x).add_(x)), Tensor, "add_"),
]


@pytest.mark.parametrize(("build", "owner", "name"), PATCHES, ids=[name for *_, name in PATCHES])
def test_a_patch_runs_where_it_would_in_stock(build, owner, name, monkeypatch):
    stock, fused = twins(build())
    with activate("torch"):
        assert fusions(fused, batch()) != [""]
        monkeypatch.setattr(owner, name, shifted(getattr(owner, name)))
        assert fusions(fused, batch()) == [""]
        assert_same_step(stock, fused, batch())


@pytest.mark.parametrize(
    ("home", "module", "function"),
    [
        ("timm.layers.drop", lambda home: home.DropPath(0.1), "drop_path"),
        (
            "torchvision.ops.stochastic_depth",
            lambda home: home.StochasticDepth(0.1, "row"),
            "stochastic_depth",
        ),
    ],
)
def test_so_does_a_patch_of_another_library(home, module, function, monkeypatch):
    home = pytest.importorskip(home)
    stock, fused = twins(dropped_by(lambda: module(home))())
    assert fusions(fused, batch()) == ["relu"]
    monkeypatch.setattr(home, function, shifted(getattr(home, function)))
    assert_same_step(stock, fused, batch())


def test_a_patch_from_before_the_import_is_not_taken_for_torchs():
    code = (
        "import functools, torch, torch.nn.functional as F\n"
        "F.relu = functools.wraps(F.relu)(lambda x, inplace=False: torch.full(x.shape, 7.0))\n"
        "import gpu_nn2d\n"
        "model = gpu_nn2d.fuse(torch.nn.Sequential(torch.nn.BatchNorm2d(2), torch.nn.ReLU()))\n"
        "x = torch.randn(2, 2, 2, 2)\n"
        "print(model(x).mean().item(), gpu_nn2d.explain(model, x)[0].reason)"
    )
    root = gpu_nn2d.__path__[0] + "/.."
    result = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)
    assert result.stdout.startswith("7.0 ") and "replaced" in result.stdout, result.stderr


@pytest.mark.parametrize(
    ("owner", "name", "kind"),
    [
        (nn.BatchNorm2d, "forward", "BatchNorm2d"),
        (F, "batch_norm", "BatchNorm2d"),
        (torch, "batch_norm", "BatchNorm2d"),
        (F, "softmax", "Softmax2d"),
    ],
)
def test_a_layer_whose_own_code_is_patched_stays_stock(owner, name, kind, monkeypatch):
    monkeypatch.setattr(owner, name, shifted(getattr(owner, name)))
    stock, fused = twins(every_layer())
    with activate("torch"):
        assert_same_step(stock, fused, batch())
        rows = gpu_nn2d.explain(fused, batch())
    assert {row.kind for row in rows if row.backend == "stock"} == {kind}
    assert all(f"{name} has been replaced" in row.reason for row in rows if row.kind == kind)


def test_so_does_one_whose_check_of_the_rank_is_patched(monkeypatch):
    monkeypatch.setattr(nn.BatchNorm2d, "_check_input_dim", lambda self, x: None)
    assert_same_step(*twins(nn.BatchNorm2d(CHANNELS)), batch((3, CHANNELS, 5)))


def test_so_does_the_sync_batch_norm_that_replaces_one(monkeypatch):
    monkeypatch.setattr(F, "batch_norm", shifted(F.batch_norm))
    model = gpu_nn2d.fuse(nn.Sequential(gpu_nn2d.BatchNorm2d(CHANNELS)))
    assert type(gpu_nn2d.SyncBatchNorm.convert_sync_batchnorm(model)[0]) is nn.SyncBatchNorm


def wrap(layer):
    layer.forward = lambda x, inner=layer.forward: inner(x) * 2


@pytest.mark.parametrize("name", [*layers.NAMES, "SyncBatchNorm"])
def test_a_wrapper_that_holds_our_forward_survives_revert(name):
    layer = nn.SyncBatchNorm(layers.SHAPE[1]) if name == "SyncBatchNorm" else layers.stock(name)
    stock, fused = twins(layer.eval())
    wrap(stock), wrap(fused)
    x = batch(layers.SHAPE)
    with activate("torch") as target:
        assert [(row.backend, row.fused) for row in gpu_nn2d.explain(fused, x)] == [("torch", ())]
        target.calls.clear()
        assert torch.equal(gpu_nn2d.revert(fused)(x), stock(x))
        target.assert_ran()


@pytest.mark.parametrize("epilogue", [{"activation": "relu"}, {"residual": torch.ones(())}], ids=str)
@pytest.mark.parametrize("stock", [nn.BatchNorm2d, nn.SyncBatchNorm])
def test_a_reverted_layer_drops_no_epilogue_in_silence(stock, epilogue):
    layer = gpu_nn2d.convert(stock(CHANNELS))
    our_forward = layer.forward
    gpu_nn2d.revert(layer)
    with pytest.raises(TypeError, match="takes only an input"):
        our_forward(batch(dtype=torch.float32, device="cpu"), **epilogue)


def test_a_wrapper_survives_revert_around_another_librarys_layer():
    stock, fused = twins(
        foreign_layers().append(pytest.importorskip("timm").layers.SyncBatchNormAct(4).eval())
    )
    for layer in (*stock, *fused):
        wrap(layer)
    assert_same_step(stock, gpu_nn2d.revert(fused), batch())


def test_a_wrapper_that_holds_stocks_forward_is_explained():
    stock, fused = twins(every_layer(), change=lambda model: model)
    for model in (stock, fused):
        wrap(model[2]), wrap(model[4])
    rows = gpu_nn2d.explain(gpu_nn2d.fuse(fused), batch())
    assert [row.layer for row in rows if row.backend == "stock"] == ["2", "4"]
    assert "forward has been replaced on the instance" in rows[1].reason
    assert_same_step(stock, fused, batch())
