"""Frozen batch norms: their dtype, Hugging Face's classes, and those that users declare."""

import copy
import importlib
import pickle
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gpu_nn2d
from tests.fusion.models import CHANNELS, assert_same_step, batch, description, frozen, fusions, step, twins
from tests.support import torchscript
from tests.support.targets import activate
from tests.support.tensors import Allocations


class HalfPreserving(nn.Module):
    """It gives the input's dtype, and has two ways to compute that, as detectron2's has."""

    def __init__(self, channels, eps=1e-3):
        super().__init__()
        self.eps = eps
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.ones(channels))

    def forward(self, x):
        if not x.requires_grad:
            return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        xhat = (x - self.running_mean[:, None, None]) / torch.sqrt(self.running_var[:, None, None] + self.eps)
        return (xhat * self.weight[:, None, None] + self.bias[:, None, None]).to(x.dtype)


@gpu_nn2d.declare_frozen_batch_norm
class DeclaredFrozenBatchNorm(HalfPreserving):
    pass


def detr():
    return pytest.importorskip("transformers.models.detr.modeling_detr").DetrFrozenBatchNorm2d


def timm():
    cls = pytest.importorskip("timm.layers.norm_act").FrozenBatchNormAct2d
    return lambda channels: cls(channels, apply_act=False)


CLASSES = {"torchvision": frozen, "timm": timm, "detr": detr, "declared": lambda: DeclaredFrozenBatchNorm}


def model_of(kind):
    return nn.Sequential(CLASSES[kind]()(CHANNELS), nn.ReLU())


@pytest.mark.parametrize("kind", CLASSES)
def test_half_input_gives_stocks_dtype_in_one_launch_with_no_cast(kernel_target, kind):
    stock, fused = twins(model_of(kind), torch.float32)
    x = batch(dtype=torch.bfloat16)
    assert_same_step(stock, fused, x)
    kernel_target.assert_ran("batch_norm", "batch_norm_backward")
    assert len(kernel_target.launches) == 2
    with Allocations() as allocations, torch.no_grad():
        fused(x)
    assert len(set(allocations.storages)) == 1


@pytest.mark.parametrize("change", [gpu_nn2d.convert, gpu_nn2d.fuse])
@pytest.mark.parametrize("kind", CLASSES)
def test_keep_dtype(target, kind, change):
    stock, kept = twins(model_of(kind), torch.float32, change=lambda model: change(model, keep_dtype=True))
    x = batch(dtype=torch.bfloat16)
    expected = step(stock, x, lambda x: stock(x).bfloat16())
    torch.testing.assert_close(step(kept, x), expected)
    assert {call.backend for call in target.calls} == {target.name}


@pytest.mark.parametrize("kind", CLASSES)
def test_keep_dtype_holds_under_tracing_and_in_copies_until_revert(kind):
    stock = model_of(kind).to(batch().device)
    before, x = description(stock), batch(dtype=torch.bfloat16)
    stock_dtype = stock(x).dtype
    kept = gpu_nn2d.fuse(stock, keep_dtype=True)
    others = [
        copy.deepcopy(kept),
        pickle.loads(pickle.dumps(kept)),
        torchscript.script(copy.deepcopy(kept)),
        torch.compile(copy.deepcopy(kept), fullgraph=True, backend="eager"),
        torch.export.export(copy.deepcopy(kept), (x,)).module(),
    ]
    with activate("torch"):
        for other in others:
            torch.testing.assert_close(other(x), kept(x))
        assert [fusions(other, x) for other in others[:2]] == [["relu"]] * 2
        assert kept(x).dtype == torch.bfloat16
    assert description(gpu_nn2d.revert(kept)) == before
    assert kept(x).dtype == stock_dtype


@pytest.mark.parametrize("name", ["Softmax2d", "LocalResponseNorm"])
def test_keep_dtype_holds_under_autocast(kernel_target, name):
    layer = nn.Softmax2d() if name == "Softmax2d" else nn.LocalResponseNorm(3)
    x = batch(dtype=torch.bfloat16)
    with kernel_target.autocast():
        wide = gpu_nn2d.convert(layer)(x)
        narrow = gpu_nn2d.convert(layer, keep_dtype=True)(x)
    assert wide.dtype == torch.float32
    torch.testing.assert_close(narrow, wide.bfloat16())
    assert repr(layer).endswith("keep_dtype=True)")
    assert "keep_dtype" not in vars(gpu_nn2d.revert(layer))


def test_every_class_in_transformers():
    transformers = pytest.importorskip("transformers")
    classes = [
        getattr(importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}"), name)
        for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
        for name in re.findall(
            r"^class (\w*FrozenBatchNorm2d)", path.read_text(encoding="utf-8"), re.MULTILINE
        )
    ]
    assert len(classes) >= 14
    stock, fused = twins(nn.Sequential(*(layer for cls in classes for layer in (cls(CHANNELS), nn.ReLU()))))
    with activate("torch"):
        assert_same_step(stock, fused, batch())
        assert fusions(fused, batch()) == ["relu"] * len(classes)
    assert repr(fused) == repr(stock)


def test_a_stored_pickle_loads():
    """Never write this file again: users hold ones like it. `output` came from the stock model."""
    detr()
    saved = torch.load(Path(__file__).parents[1] / "fixtures" / "declared_layers_0.1.pt", weights_only=False)
    with activate("torch"):
        torch.testing.assert_close(saved["model"](saved["input"]), saved["output"])
        assert fusions(saved["model"], saved["input"]) == ["relu"]
    assert type(gpu_nn2d.revert(saved["model"])[0]) is detr()


def test_an_undeclared_class_stays_stock_and_explain_says_how_to_declare_it():
    cls = type("MyFrozenBatchNorm", (DeclaredFrozenBatchNorm,), {})
    model = gpu_nn2d.fuse(nn.Sequential(cls(CHANNELS), nn.ReLU()))
    (row,) = gpu_nn2d.explain(model, torch.randn(2, CHANNELS, 2, 2))
    assert row.backend == "stock"
    assert "declare_frozen_batch_norm" in row.reason


def test_a_hugging_face_class_that_computes_something_else_stays_stock():
    layer = detr()(CHANNELS)
    layer.eps = 0.1  # which its `forward` ignores
    assert type(gpu_nn2d.fuse(layer)) is detr()
    assert (
        "is not a frozen batch norm with eps=0.1"
        in gpu_nn2d.explain(layer, torch.ones(1, CHANNELS, 1, 1))[0].reason
    )


def test_eps_may_be_declared():
    class Fixed(detr()):
        pass

    gpu_nn2d.declare_frozen_batch_norm(Fixed, eps=1e-5)
    stock, fused = twins(nn.Sequential(Fixed(CHANNELS), nn.SiLU()))
    with activate("torch"):
        assert_same_step(stock, fused, batch())
        assert gpu_nn2d.explain(fused, batch())[0].fused == ("silu",)


def subclass(base, **methods):
    return type("Mine", (base,), methods)


def wrapping(change):
    """Return a class whose `forward` is `change(the right forward, x)`."""
    return subclass(HalfPreserving, forward=lambda self, x: change(HalfPreserving.forward.__get__(self), x))


def test_the_input_keeps_its_name():
    cls = subclass(HalfPreserving, forward=lambda self, input: HalfPreserving.forward(self, input))
    with torch.inference_mode():
        stock, fused = twins(gpu_nn2d.declare_frozen_batch_norm(cls)(CHANNELS))
    x = batch()
    assert type(fused) is not cls
    with activate("torch"):
        torch.testing.assert_close(fused(input=x), stock(input=x))


@pytest.mark.parametrize("kind", ["torchvision", "timm", "detr"])
def test_keep_dtype_leaves_integers_alone(kind):
    stock, kept = twins(model_of(kind), torch.float32, change=lambda m: gpu_nn2d.fuse(m, keep_dtype=True))
    x = batch().abs().to(torch.uint8)
    torch.testing.assert_close(kept(x), stock(x))


WRONG = {
    "eps": (lambda: subclass(HalfPreserving), 1e-5, "not a frozen batch norm with eps=1e-05"),
    "no eps": (lambda: subclass(detr()), None, "no number named eps"),
    "batch statistics": (lambda: subclass(nn.BatchNorm2d), None, "not a frozen batch norm"),
    "activation": (lambda: wrapping(lambda stock, x: stock(x).relu()), None, "not a frozen batch norm"),
    "one branch": (
        lambda: wrapping(lambda stock, x: stock(x) + x.requires_grad),
        None,
        "not a frozen batch norm",
    ),
    "no gradient": (lambda: wrapping(lambda stock, x: stock(x).detach()), None, "passes no gradient"),
    "one half type": (
        lambda: wrapping(lambda stock, x: stock(x if x.dtype == torch.float16 else x.float())),
        None,
        "only some of the time",
    ),
    "name": (lambda: subclass(HalfPreserving, _normalize=abs), None, "has an attribute _normalize"),
    "rank": (lambda: subclass(nn.BatchNorm1d), None, "fails on a small CPU tensor"),
    "no buffers": (lambda: subclass(nn.LayerNorm), None, "no tensor named running_mean"),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_declaration_raises_and_changes_nothing(name):
    build, eps, message = WRONG[name]
    cls = gpu_nn2d.declare_frozen_batch_norm(build(), eps=eps)
    model = nn.Sequential(nn.BatchNorm2d(CHANNELS), frozen()(CHANNELS), cls(CHANNELS))
    before, state = description(model), copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=f"2 is a Mine, .* {message}"):
        gpu_nn2d.fuse(model)
    assert description(model) == before
    torch.testing.assert_close(model.state_dict(), state)


@pytest.mark.parametrize(
    ("cls", "eps", "error", "message"),
    [
        (HalfPreserving(1), None, TypeError, "cls must be a subclass"),
        (nn.Bilinear, None, TypeError, "one input and nothing else"),
        (HalfPreserving, "1e-5", TypeError, "eps must be a number"),
        (HalfPreserving, -1.0, ValueError, "eps must not be negative"),
    ],
)
def test_bad_arguments_of_a_declaration(cls, eps, error, message):
    with pytest.raises(error, match=message):
        gpu_nn2d.declare_frozen_batch_norm(cls, eps=eps)
