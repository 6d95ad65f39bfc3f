"""Each module can stand where the stock one stood."""

import inspect
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import gpu_nn2d
from tests.fusion.models import fusions
from tests.support import layers
from tests.support.layers import KEEP_DTYPE, KEEP_LAYOUT, NAMES, SHAPE
from tests.support.tensors import random

BATCH_NORM_OPTIONS = [
    {},
    {"eps": 1e-3, "momentum": None, "dtype": torch.float64},
    {"affine": False},
    {"track_running_stats": False},
    *([{"bias": False}] if "bias" in inspect.signature(nn.BatchNorm2d).parameters else []),
]


def public(module):
    return {name: value for name, value in vars(module).items() if not name.startswith("_")}


@pytest.mark.parametrize("name", [*NAMES, "CrossEntropyLoss"])
def test_the_constructor_is_stocks(name):
    ours, stock = (inspect.signature(getattr(home, name)).parameters for home in (gpu_nn2d, nn))
    expected = [(p.name, p.kind, p.default) for p in stock.values() if p.name not in ("args", "kwargs")]
    if name in KEEP_LAYOUT:
        expected.append(("keep_layout", inspect.Parameter.KEYWORD_ONLY, False))
    if name in KEEP_DTYPE:
        expected.append(("keep_dtype", inspect.Parameter.KEYWORD_ONLY, False))
    assert [(p.name, p.kind, p.default) for p in ours.values()] == expected


@pytest.mark.parametrize("name", NAMES)
def test_attributes_repr_and_state_dict_are_stocks(name):
    ours, stock = layers.ours(name), layers.stock(name)
    assert isinstance(ours, type(stock))
    assert (repr(ours), public(ours)) == (repr(stock), public(stock))
    assert ours.state_dict()._metadata == stock.state_dict()._metadata
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert type(pickle.loads(pickle.dumps(ours))) is type(ours)


@pytest.mark.parametrize("name", KEEP_LAYOUT)
def test_keep_layout_shows_in_the_repr(name):
    assert repr(getattr(gpu_nn2d, name)(*layers.ARGUMENTS[name], keep_layout=True)).endswith(
        "keep_layout=True)"
    )


@pytest.mark.parametrize("options", BATCH_NORM_OPTIONS, ids=str)
@pytest.mark.parametrize("homes", [(nn, gpu_nn2d), (gpu_nn2d, nn)], ids=["to ours", "to stock"])
def test_checkpoints_move_both_ways(tmp_path, homes, options):
    source, destination = (home.BatchNorm2d(SHAPE[1], **options) for home in homes)
    assert (repr(source), public(source)) == (repr(destination), public(destination))
    x = random(SHAPE, options.get("dtype", torch.float32))
    for parameter in source.parameters():
        nn.init.normal_(parameter)
    with gpu_nn2d.use_backend("torch"):
        source(x)
        torch.save(source.state_dict(), tmp_path / "weights.pt")
        destination.load_state_dict(torch.load(tmp_path / "weights.pt", weights_only=True))
        torch.testing.assert_close(destination.state_dict(), source.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(destination.eval()(x), source.eval()(x))


def test_a_checkpoint_from_before_the_counter_loads():
    old = {name: value + 1 for name, value in nn.BatchNorm2d(3).state_dict().items() if value.dim()}
    layer = gpu_nn2d.BatchNorm2d(3)
    layer.load_state_dict(old)
    assert (layer.running_var.tolist(), layer.num_batches_tracked) == ([2, 2, 2], 0)


def test_skip_init():
    assert nn.utils.skip_init(gpu_nn2d.BatchNorm2d, 3).weight.shape == (3,)


def test_a_model_pickled_by_the_first_release_loads():
    """Never write this file again: users hold ones like it. `output` came from the stock model."""
    pytest.importorskip("timm")
    saved = torch.load(Path(__file__).parent / "fixtures" / "fused_model_0.1.pt", weights_only=False)
    model, x = saved["model"], saved["input"]
    with gpu_nn2d.use_backend("torch"):
        torch.testing.assert_close(model(x), saved["output"])
        assert model(x).is_contiguous(memory_format=torch.channels_last)
        assert fusions(model, x) == ["relu", "add+relu", "relu6", "silu", "hardswish", "gelu"]
        gpu_nn2d.revert(model)
        torch.testing.assert_close(model(x), saved["output"])
    assert [module for module in model.modules() if type(module).__module__.startswith("gpu_nn2d")] == [
        model[5]
    ]
