"""`convert` changes classes and nothing else, and `revert` changes them back."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import gpu_nn2d
from tests.fusion.models import assert_same_step, batch, description, every_layer, fusions, twins
from tests.support import layers
from tests.support.layers import NAMES, SHAPE

CHANGES = [gpu_nn2d.convert, gpu_nn2d.fuse]


def test_a_converted_model_gives_stocks_results_and_fuses_nothing(target):
    stock, converted = twins(every_layer(), change=gpu_nn2d.convert)
    assert_same_step(stock, converted, batch())
    assert {call.backend for call in target.calls} == {target.name}
    assert fusions(converted, batch()) == [""] * 4


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", NAMES)
def test_a_layer_stays_the_same_object_and_reverts_exactly(name, change):
    layer = layers.stock(name).eval()
    layer.register_forward_hook(lambda *_: None)
    before = description(layer)
    assert change(layer, keep_layout=True) is layer
    assert type(layer) is getattr(gpu_nn2d, name)
    assert before[0][2].items() <= vars(layer).items()
    assert gpu_nn2d.revert(layer) is layer
    assert description(layer) == before


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(
    "name", ["Softmax2d", "ReplicationPad2d", "ReflectionPad2d", "CrossMapLRN2d", "InstanceNorm2d"]
)
def test_keep_layout(name, change):
    layer, x = layers.stock(name), batch(SHAPE, layout="nhwc")
    assert change(layer)(x).is_contiguous()
    assert change(layer, keep_layout=True)(x).is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("change", [*CHANGES, gpu_nn2d.revert])
def test_subclasses_and_other_layers_are_left_alone(change):
    class Mine(nn.BatchNorm2d):
        pass

    model = nn.Sequential(Mine(2), nn.LayerNorm(2), nn.LazyBatchNorm2d())
    before = description(model)
    assert description(change(model)) == before


def test_layers_built_as_ours_survive_revert():
    model = nn.ModuleList(map(layers.ours, NAMES))
    before = description(model)
    assert description(gpu_nn2d.revert(gpu_nn2d.fuse(model))) == before


def test_a_layer_whose_class_another_tool_changed_keeps_that_class():
    stock, fused = twins(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU()))
    for model in (stock, fused):
        parametrize.register_parametrization(model[0], "weight", nn.Softplus())
    assert fusions(fused, batch()) == ["relu"]
    assert_same_step(stock, fused, batch())
    assert fusions(gpu_nn2d.revert(fused), batch()) == [""]
    assert_same_step(stock, fused, batch())


@pytest.mark.parametrize("function", [*CHANGES, gpu_nn2d.revert, gpu_nn2d.explain])
def test_the_model_must_be_a_module(function):
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, not OrderedDict"):
        function(nn.BatchNorm2d(2).state_dict())


def test_fusing_imports_no_other_library():
    code = (
        "import sys, torch, gpu_nn2d\n"
        "model = gpu_nn2d.fuse(torch.nn.Sequential(torch.nn.BatchNorm2d(2), torch.nn.ReLU()))\n"
        "print(gpu_nn2d.explain(model, torch.randn(2, 2, 2, 2))[0].fused)\n"
        "print({'timm', 'torchvision', 'transformers', 'triton', 'cupy'} & set(sys.modules))"
    )
    root = gpu_nn2d.__path__[0] + "/.."
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=root, capture_output=True, text=True, check=True
    )
    assert result.stdout.split() == ["('relu',)", "set()"]
