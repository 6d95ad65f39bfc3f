"""Small models, and the comparison of a fused model with its stock twin."""

import copy
import random as python_random
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gpu_nn2d
from tests.support.targets import DEVICE
from tests.support.tensors import random

CHANNELS = 4
SHAPE = (3, CHANNELS, 5, 6)
_NORM = re.compile("(Batch|Group|Instance)Norm")


def conv(inputs=CHANNELS, outputs=CHANNELS):
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)


class Residual(nn.Module):
    def __init__(self, inputs=CHANNELS, outputs=CHANNELS, momentum=0.1):
        super().__init__()
        self.conv1, self.bn1 = conv(inputs, outputs), nn.BatchNorm2d(outputs, momentum=momentum)
        self.conv2, self.bn2 = conv(outputs, outputs), nn.BatchNorm2d(outputs, momentum=momentum)
        self.relu = nn.ReLU(inplace=True)
        self.shortcut = None
        if inputs != outputs:
            self.shortcut = nn.Sequential(conv(inputs, outputs), nn.BatchNorm2d(outputs, momentum=momentum))

    def forward(self, x):
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.bn2(self.conv2(out))
        if self.shortcut is not None:
            x = self.shortcut(x)
        out += x
        return F.relu(out)


def network(momentum=0.1, inputs=CHANNELS, width=6, classes=3):
    """A stem, a block of each kind and a classifier. It fuses as NETWORK_FUSES says."""
    return nn.Sequential(
        conv(inputs),
        nn.BatchNorm2d(CHANNELS, momentum=momentum),
        nn.SiLU(),
        Residual(momentum=momentum),
        Residual(CHANNELS, width, momentum),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(4 * width, classes),
    )


NETWORK_FUSES = ["silu", "relu", "add+relu", "relu", "", "add+relu"]


def every_layer(momentum=0.1):
    """All layers but CrossMapLRN2d, whose stock form fails under most tools."""
    return nn.Sequential(
        nn.ReplicationPad2d((1, 2, 0, 1)),
        conv(),
        nn.BatchNorm2d(CHANNELS, momentum=momentum),
        nn.SiLU(),
        nn.LocalResponseNorm(3, 0.8),
        Residual(CHANNELS, 6, momentum),
        nn.AdaptiveAvgPool2d((2, 3)),
        nn.Softmax2d(),
        nn.AdaptiveAvgPool2d((1, 3)),
    )


def sibling_layers():
    """The layers of diffusion models and GANs."""
    return nn.Sequential(
        nn.ReflectionPad2d((1, 2, 0, 1)),
        conv(),
        nn.InstanceNorm2d(CHANNELS, affine=True),
        nn.ReLU(),
        nn.GroupNorm(2, CHANNELS),
        nn.SiLU(),
    )


def frozen():
    return pytest.importorskip("torchvision").ops.FrozenBatchNorm2d


def foreign_layers():
    norm_act = pytest.importorskip("timm.layers.norm_act")
    return nn.Sequential(
        frozen()(CHANNELS),
        nn.ReLU(),
        norm_act.BatchNormAct2d(CHANNELS, momentum=None, act_layer=nn.SiLU),
        norm_act.FrozenBatchNormAct2d(CHANNELS, act_layer=nn.Hardswish),
    )


def description(model):
    return [(name, type(module), dict(vars(module))) for name, module in model.named_modules()]


def is_norm(module):
    return _NORM.search(type(module).__name__)


def twins(model, dtype=torch.float64, device=DEVICE, change=gpu_nn2d.fuse):
    """Give the norms values that are not the defaults. Return the model and a fused copy."""
    for module in filter(is_norm, model.modules()):
        for name in ("weight", "bias", "running_mean", "running_var"):
            if getattr(module, name, None) is not None:
                nn.init.uniform_(getattr(module, name), 0.5, 1.5)
    model.to(device, dtype)
    return model, change(copy.deepcopy(model))


def batch(shape=SHAPE, dtype=torch.float64, device=DEVICE, layout="nchw"):
    return random(shape, dtype, device, layout)


def fusions(model, *inputs):
    """What each norm call fused, in order."""
    return ["+".join(row.fused) for row in gpu_nn2d.explain(model, *inputs) if _NORM.search(row.kind)]


def step(model, x, call=None):
    """Run forward and backward from a fixed seed, and return all that comes of it."""
    torch.manual_seed(1)
    python_random.seed(1)
    model.zero_grad()
    x = x.clone().requires_grad_()
    y = (model if call is None else call)(x * 1)  # not a leaf, so that the model may change it
    y.sin().sum().backward()
    return {
        "output": y.detach(),
        "input gradient": x.grad,
        **{f"{name}.grad": p.grad for name, p in model.named_parameters()},
        **copy.deepcopy(model.state_dict()),
    }


def assert_same_step(stock, fused, x, call=None):
    expected, actual = step(stock, x), step(fused, x, call)
    torch.testing.assert_close(actual, expected)
    assert actual["output"].stride() == expected["output"].stride()
