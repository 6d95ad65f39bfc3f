"""A remembered decision is used while its facts hold, and no longer. conftest.py checks each decision."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import gpu_nn2d
from tests.fusion.models import CHANNELS, assert_same_step, batch, fusions, network, twins

activation = F.relu


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn, self.act, self.drop = nn.BatchNorm2d(CHANNELS), nn.ReLU(), nn.Dropout(0.0)
        self.chain = nn.Sequential(nn.BatchNorm2d(CHANNELS), nn.Identity(), nn.ReLU())
        self.extra, self.steps, self.options, self.names = nn.Tanh(), [nn.ReLU()], {"on": True}, {"relu"}
        self.flag = True

    def child(self, x):
        return self.act(self.drop(self.bn(x)))

    def optional(self, x):
        y = self.bn(x)
        if self.extra is not None:
            y = self.extra(y)
        return self.act(y)

    def sequential(self, x):
        return self.chain(x)

    def listed(self, x):
        return self.steps[0](self.bn(x))

    def by_global(self, x):
        y = self.bn(x)
        return activation(y)

    def by_dict(self, x):
        y = self.bn(x)
        return self.act(y) if self.options["on"] else y * y

    def by_set(self, x):
        y = self.bn(x)
        return self.act(y) if "relu" in self.names else y * y

    def by_identity(self, x):
        other = x if self.flag else x + 1
        y = self.bn(x)
        return self.act(y) if other is x else y * y

    def by_variable(self, x):
        other = x if self.flag else 2.0
        return self.act(self.bn(x) + other)

    def by_tensor_attribute(self, x):
        x.wanted = self.flag
        y = self.bn(x)
        return self.act(y) if x.wanted else y * y

    def tensor_methods(self, x):
        return self.bn(x).add(x).relu()

    def by_caller(self, x):
        return self.act(self.normalise(x)) if self.flag else self.normalise(x).square()

    def normalise(self, x):
        return self.bn(x)

    def forward(self, x):
        return getattr(self, self.method)(x)


class Squared(nn.ReLU):
    def forward(self, x):
        return x * x


def unset_flag(model):
    model.flag = False


# A method, a change to the model, and what is fused before and after it.
CHANGES = {
    "child swapped": ("child", lambda m: setattr(m, "act", nn.SiLU()), "relu", "silu"),
    "child's class changed": ("child", lambda m: setattr(m.act, "__class__", Squared), "relu", ""),
    "child shadowed": ("child", lambda m: vars(m).update(act=torch.square), "relu", ""),
    "dropout switched on": ("child", lambda m: setattr(m.drop, "p", 0.5), "relu", ""),
    "child freed for None": ("optional", lambda m: setattr(m, "extra", None), "", "relu"),
    "layer inserted": ("sequential", lambda m: m.chain.insert(1, nn.Tanh()), "relu", ""),
    "layer removed": ("sequential", lambda m: m.chain.pop(2), "relu", ""),
    "list item swapped": ("listed", lambda m: m.steps.insert(0, nn.Tanh()), "relu", ""),
    "global swapped": ("by_global", lambda m: globals().update(activation=torch.square), "relu", ""),
    "dict changed": ("by_dict", lambda m: m.options.update(on=False), "relu", ""),
    "set changed": ("by_set", lambda m: m.names.clear(), "relu", ""),
    "two tensors differ": ("by_identity", unset_flag, "relu", ""),
    "variable of another type": ("by_variable", unset_flag, "add+relu", ""),
    "tensor's attribute changed": ("by_tensor_attribute", unset_flag, "relu", ""),
    "another caller": ("by_caller", unset_flag, "relu", ""),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_counts_at_the_next_call(name, monkeypatch):
    monkeypatch.setitem(globals(), "activation", F.relu)  # and restore it afterwards
    method, change, before, after = CHANGES[name]
    stock, fused = twins(Block())
    stock.method = fused.method = method
    x = batch()
    for expected in before, after:
        for _ in range(2):
            assert_same_step(stock, fused, x)
            assert fusions(fused, x) == [expected]
        if expected is before:
            change(stock), change(fused)


def test_a_second_step_looks_ahead_nowhere(remembered):
    _, fused = twins(network())
    for _ in range(2):
        remembered.clear()
        fused(batch())
    assert remembered == [True] * 6


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small", "efficientnet_b0", "densenet121"])
def test_nor_does_one_of_a_library_model(name, remembered):
    models = pytest.importorskip("torchvision.models")
    with torch.device("meta"):
        model, x = gpu_nn2d.fuse(models.get_model(name)), torch.empty(2, 3, 64, 64)
    for _ in range(2):
        remembered.clear()
        model(x)
    assert len(remembered) >= 20 and all(remembered)


def test_a_layer_that_is_called_from_two_places_is_remembered_for_both(remembered):
    _, fused = twins(Block())
    for fused.method in ["child", "listed"] * 2:
        fused(batch())
    assert remembered == [False, False, True, True]


def test_a_decision_about_tensor_methods_is_remembered(remembered):
    _, fused = twins(Block())
    fused.method = "tensor_methods"
    for _ in range(2):
        fused(batch())
    assert remembered == [False, True]


@pytest.mark.parametrize("cyclic", [False, True])
def test_nothing_that_is_remembered_keeps_a_model_alive(target, cyclic):
    _, fused = twins(network())
    if cyclic:
        fused[3].own_forward = fused[3].forward
    x = batch().requires_grad_()
    for _ in range(2):
        fused(x).sum().backward()
    objects = [weakref.ref(each) for each in (x, *fused.modules(), *fused.parameters(), *fused.buffers())]
    gc.collect()
    del fused, x
    if cyclic:
        gc.collect()
    assert [each() for each in objects if each() is not None] == []


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn, self.act, self.weight = nn.BatchNorm2d(CHANNELS), nn.ReLU(), nn.Parameter(torch.ones(1))

    def forward(self, x):
        return self.act(self.bn(x)) * self.weight


def test_nor_a_module_that_has_a_class_of_its_own():
    """A parametrisation makes a class that refers to its one module."""
    model = gpu_nn2d.fuse(nn.Sequential(weight_norm(Scaled())))
    assert fusions(model, batch(dtype=torch.float32, device="cpu")) == ["relu"]
    objects = [weakref.ref(each) for each in (*model.modules(), *model.parameters())]
    del model
    gc.collect()
    assert [each() for each in objects if each() is not None] == []


def test_an_attribute_that_becomes_a_property_counts_at_the_next_call(monkeypatch):
    stock, fused = twins(Scaled())
    assert_same_step(stock, fused, batch())
    monkeypatch.setattr(
        Scaled, "act", property(lambda self: lambda x: x * isinstance(x, torch.Tensor)), False
    )
    assert_same_step(stock, fused, batch())
