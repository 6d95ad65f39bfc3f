"""The models of torchvision, timm and Hugging Face fuse at every site, and give stock's results."""

import collections
import contextlib
import copy
import pickle

import pytest
import torch
from torch import nn

import gpu_nn2d
from tests.fusion.models import (
    CHANNELS,
    assert_same_step,
    batch,
    foreign_layers,
    frozen,
    fusions,
    step,
    twins,
)
from tests.support import torchscript
from tests.support.targets import activate
from tests.support.tensors import saved_by


def torchvision_model(name, **options):
    return pytest.importorskip("torchvision").models.get_model(name, **options)


def timm_model(name, **options):
    return pytest.importorskip("timm").create_model(name, **options)


def hugging_face_resnet(**options):
    transformers = pytest.importorskip("transformers")
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**options))


def on_meta(build, *args, **options):
    with torch.device("meta"):
        return build(*args, **options)


# Counted from each architecture. A block's add is one site, though two batch norms may feed it.
RESNET_50 = {"relu+max_pool": 1, "relu": 32, "add+relu": 16, "": 4}
REGNET = {"relu": 17, "relu+squeeze_excite": 16, "add+relu": 16, "": 4}
EFFICIENTNET = {"silu": 17, "silu+squeeze_excite": 16, "add": 9, "": 7}
MOBILENET_V3 = {
    **{"relu": 8, "relu+squeeze_excite": 3, "hardswish": 15, "hardswish+squeeze_excite": 5},
    **{"add": 10, "": 5},
}
SITES = {
    "resnet50": (lambda: on_meta(torchvision_model, "resnet50"), RESNET_50),
    "frozen resnet50": (lambda: on_meta(torchvision_model, "resnet50", norm_layer=frozen()), RESNET_50),
    "regnet": (lambda: torchvision_model("regnet_y_400mf").to("meta"), REGNET),
    "densenet": (lambda: on_meta(torchvision_model, "densenet121"), {"relu+max_pool": 1, "relu": 120}),
    "vgg": (lambda: on_meta(torchvision_model, "vgg16_bn"), {"relu": 8, "relu+max_pool": 5}),
    "mobilenet_v2": (lambda: on_meta(torchvision_model, "mobilenet_v2"), {"relu6": 35, "add": 10, "": 7}),
    "mobilenet_v3": (lambda: on_meta(torchvision_model, "mobilenet_v3_large"), MOBILENET_V3),
    "efficientnet": (lambda: on_meta(torchvision_model, "efficientnet_b0"), EFFICIENTNET),
    "deeplabv3": (
        lambda: on_meta(torchvision_model, "deeplabv3_resnet50", weights_backbone=None),
        {**RESNET_50, "relu": 39},
    ),
    "timm resnet50": (lambda: on_meta(timm_model, "resnet50"), RESNET_50),
    "timm features": (
        lambda: on_meta(timm_model, "resnet50", features_only=True, out_indices=(1, 2, 3, 4)),
        RESNET_50,
    ),
    "timm regnet": (lambda: on_meta(timm_model, "regnety_004"), REGNET),
    "timm efficientnet": (lambda: on_meta(timm_model, "efficientnet_b0"), EFFICIENTNET),
    "timm mobilenet_v3": (lambda: on_meta(timm_model, "mobilenetv3_large_100"), MOBILENET_V3),
    "timm resnetv2": (lambda: on_meta(timm_model, "resnetv2_50"), {"relu": 49}),
    "timm cspdarknet": (
        lambda: on_meta(timm_model, "cspdarknet53"),
        {"leaky_relu": 44, "leaky_relu+add": 23},
    ),
    "hugging face resnet": (lambda: on_meta(hugging_face_resnet), RESNET_50),
}
# The first block drops nothing. In the other three that have a shortcut, its batch norm takes the add.
TRAINING_SITES = {
    "efficientnet": (
        lambda: on_meta(torchvision_model, "efficientnet_b0"),
        {"silu": 17, "silu+squeeze_excite": 16, "scale+add": 9, "": 7},
    ),
    "timm resnet50": (
        lambda: on_meta(timm_model, "resnet50", drop_path_rate=0.05),
        {"relu+max_pool": 1, "relu": 32, "scale+add+relu": 12, "add+relu": 4, "scale": 3, "": 1},
    ),
    "timm seresnet50": (
        lambda: on_meta(timm_model, "seresnet50", drop_path_rate=0.05),
        {
            **{"relu+max_pool": 1, "relu": 32, "squeeze_excite+scale+add+relu": 12},
            **{"add+relu": 4, "squeeze_excite+scale": 3, "squeeze_excite": 1},
        },
    ),
    "timm resnet with prelu": (
        lambda: on_meta(timm_model, "resnet10t", act_layer="prelu"),
        {"prelu": 7, "add+prelu": 4, "": 3},
    ),
}


@pytest.mark.parametrize(
    ("name", "training"), [*((name, False) for name in SITES), *((name, True) for name in TRAINING_SITES)]
)
def test_every_site_fuses(name, training):
    build, expected = (TRAINING_SITES if training else SITES)[name]
    model = gpu_nn2d.fuse(build()).train(training)
    assert collections.Counter(fusions(model, torch.empty(2, 3, 32, 32, device="meta"))) == expected


def small_densenet():
    models = pytest.importorskip("torchvision").models
    return models.DenseNet(4, (2, 2), 8, num_classes=3, memory_efficient=True)


SMALL = {
    "resnet": lambda: torchvision_model("resnet18").layer2,
    "frozen resnet": lambda: torchvision_model("resnet18", norm_layer=frozen()).layer2,
    "regnet": lambda: torchvision_model("regnet_y_400mf").trunk_output[:2],
    "densenet": small_densenet,
    "mobilenet_v2": lambda: torchvision_model("mobilenet_v2", width_mult=0.25).features[:5],
    "mobilenet_v3": lambda: torchvision_model("mobilenet_v3_small").features[:6],
    "efficientnet": lambda: torchvision_model("efficientnet_b0").features[:3],
    "timm resnet": lambda: timm_model("test_resnet", drop_path_rate=0.3),
    "timm efficientnet": lambda: timm_model("test_efficientnet", act_layer="gelu", drop_path_rate=0.3),
    "timm byobnet": lambda: timm_model("test_byobnet"),
    "hugging face resnet": lambda: hugging_face_resnet(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 2]
    ).resnet.encoder.stages[1],
}


@pytest.mark.parametrize("name", SMALL)
def test_results_are_stocks(name):
    stock, fused = twins(SMALL[name]())
    channels = next(module.in_channels for module in stock.modules() if isinstance(module, nn.Conv2d))
    x = batch((4, channels, 32, 32) if channels == 3 else (4, channels, 6, 6))
    with activate("torch"):
        for training in (True, False):
            assert_same_step(stock.train(training), fused.train(training), x)
            assert any(fusions(fused, x))


def test_other_libraries_layers_run_on_every_backend(target):
    stock, fused = twins(foreign_layers())
    assert_same_step(stock, fused, batch())
    assert [call.backend for call in target.calls if call.op == "batch_norm"] == [target.name] * 3
    assert fusions(fused, batch()) == ["relu", "silu", "hardswish"]


def test_other_libraries_layers_pickle_script_and_revert():
    stock, fused = twins(foreign_layers())
    assert repr(fused) == repr(stock)
    assert_same_step(copy.deepcopy(stock), pickle.loads(pickle.dumps(fused)), batch())
    assert_same_step(copy.deepcopy(stock), torchscript.script(copy.deepcopy(fused)), batch())
    gpu_nn2d.revert(fused)
    assert [(type(m), set(vars(m))) for m in fused] == [(type(m), set(vars(m))) for m in stock]


def test_convert_leaves_other_libraries_layers():
    stock, converted = twins(foreign_layers(), change=gpu_nn2d.convert)
    assert list(map(type, converted)) == list(map(type, stock))


def test_a_frozen_layer_widens_half_input_as_stock_does(target):
    stock, fused = twins(nn.Sequential(frozen()(CHANNELS), nn.ReLU()), torch.float32)
    x = batch(dtype=torch.bfloat16)
    assert_same_step(stock, fused, x)
    assert fusions(fused, x) == ["relu"]


@pytest.mark.parametrize(
    ("shape", "dtype", "eps"),
    [((2, 1, 3, 3), torch.float32, 1e-5), ((CHANNELS, 3, 3), torch.float32, 1e-5),
     ((2, CHANNELS, 3, 3), torch.float64, 1e-5), ((2, CHANNELS, 3, 3), torch.float32, 0.0)],
)  # fmt: skip
def test_a_frozen_layer_takes_what_a_batch_norm_would_refuse(target, shape, dtype, eps):
    stock, fused = twins(nn.Sequential(frozen()(CHANNELS, eps), nn.ReLU()), torch.float32)
    x = batch(shape, dtype)
    torch.testing.assert_close(step(fused, x), step(stock, x), rtol=1e-5, atol=1e-5)


def test_a_frozen_layer_does_not_keep_its_input(target):
    _, fused = twins(nn.Sequential(frozen()(CHANNELS), nn.ReLU()))
    x = batch().requires_grad_()
    _, saved = saved_by(lambda: fused(x))
    assert saved
    assert all(tensor.data_ptr() != x.data_ptr() for tensor in saved)


@pytest.mark.parametrize("everywhere", [False, True])
def test_hooks_inside_timms_layer_see_tensors(everywhere):
    stock, fused = twins(foreign_layers())
    with contextlib.ExitStack() as stack:
        registers = [model[2].act.register_forward_pre_hook for model in (stock, fused)]
        for register in [nn.modules.module.register_module_forward_pre_hook] if everywhere else registers:
            stack.enter_context(register(lambda module, args: args[0] * 2))
        assert_same_step(stock, fused, batch())
