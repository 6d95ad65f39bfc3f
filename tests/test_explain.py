"""`explain` reports what really ran, and leaves no trace."""

import collections
import copy
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import gpu_nn2d
from gpu_nn2d._fusion.lookahead import bytecode
from tests.fusion.blocks import block
from tests.fusion.models import (
    CHANNELS,
    SHAPE,
    Residual,
    batch,
    conv,
    description,
    every_layer,
    foreign_layers,
    twins,
)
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


def test_the_table_and_its_summary():
    layers = nn.BatchNorm2d(2), nn.ReLU(), nn.BatchNorm2d(2), nn.MaxPool2d(2), nn.BatchNorm2d(2), nn.Tanh()
    model = gpu_nn2d.fuse(nn.Sequential(*layers, nn.LayerNorm(2))).append(nn.Softmax2d())
    with gpu_nn2d.use_backend("auto"):
        rows = gpu_nn2d.explain(model, torch.randn(3, 2, 4, 4))
    on_cpu = "the tensor is on cpu"
    assert str(rows).splitlines() == [
        "layer  kind         shape    backend  fused  reason",
        f"0      BatchNorm2d  3x2x4x4  torch    relu   {on_cpu}",
        "2      BatchNorm2d  3x2x4x4  torch    -      "
        f"nothing follows to fuse (the max_pool that follows cannot be fused there); {on_cpu}",
        f"4      BatchNorm2d  3x2x2x2  torch    -      missed tanh (its result goes to Tanh); {on_cpu}",
        "6      LayerNorm    3x2x2x2  stock    -      gpu_nn2d cannot convert this kind of norm",
        "7      Softmax2d    3x2x2x2  stock    -      convert has not been called on it",
        "layer calls: 5, on kernels: 0, fused: 1",
        "by input size: 0% on kernels; 36% fused, 36% with nothing to fuse, 9% missed, 18% stock",
        "main reasons:",
        f"   82%  torch ops: {on_cpu}",
        "    9%  missed tanh (its result goes to Tanh)",
        "    9%  stock LayerNorm: gpu_nn2d cannot convert this kind of norm",
        "    9%  stock Softmax2d: convert has not been called on it",
    ]
    assert [row.missed for row in rows] == [False, False, True, False, False]
    assert rows[0]._fields == ("layer", "kind", "shape", "backend", "fused", "reason")
    assert pickle.loads(pickle.dumps(rows)) == rows


def test_the_summary_of_a_model_that_loses_nothing(kernel_target):
    _, fused = twins(Residual(CHANNELS, 6))
    rows = gpu_nn2d.explain(fused, batch())
    assert str(rows).splitlines()[-1] == (
        "by input size: 100% on kernels; 67% fused, 33% with nothing to fuse, 0% missed, 0% stock"
    )


def test_a_model_with_no_such_layer():
    assert str(gpu_nn2d.explain(nn.ReLU(), batch())).endswith("layer calls: 0, on kernels: 0, fused: 0")


def skips(self, x):
    y = self.bn(x)
    return F.max_pool2d(y, 1) + y


def gated(self, x):
    y = self.bn(x)
    return F.relu(y * y.mean((2, 3), keepdim=True).sigmoid() + x)


@pytest.mark.parametrize(
    ("forward", "verdicts"),
    [
        (lambda self, x: self.conv(self.bn(x)).relu(), ["nothing follows to fuse"]),
        (skips, ["nothing follows to fuse"]),
        (lambda self, x: F.relu(torch.cat([self.bn(x), x])), ["nothing follows to fuse"]),
        (lambda self, x: F.relu(self.bn(x) + self.bn2(x)), ["nothing follows to fuse", ""]),
        (lambda self, x: F.elu(self.bn(x)), ["missed elu"]),
        (lambda self, x: F.elu(self.bn(x) + x), ["missed elu"]),
        (lambda self, x: F.max_pool2d(F.silu(self.bn(x)), 2), ["missed max_pool"]),
        (lambda self, x: F.max_pool2d(self.bn(x).relu(), 3, 1), ["missed max_pool"]),
        (lambda self, x: F.max_pool2d(self.bn(x), 2), ["nothing follows to fuse"]),
        (lambda self, x: F.relu(F.dropout(self.bn(x), 0.5) + x), ["missed add + relu"]),
        (gated, ["missed add + relu"]),
        (lambda self, x: self.bn(x) + 1, ["nothing follows to fuse"]),
        (lambda self, x: torch.add(*[self.bn(x), self.bn2(x)]), ["nothing follows to fuse", "missed add"]),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_it_tells_nothing_to_fuse_from_missed(forward, verdicts, mode):
    _, fused = twins(block(forward))
    with activate("torch"), mode():
        rows = gpu_nn2d.explain(fused, batch())
    reasons = [row.reason.removesuffix("the torch backend is selected") for row in rows]
    assert [reason.partition(" (")[0] for reason in reasons] == verdicts


def test_mobilenet_v4_misses_nothing():
    with torch.device("meta"):
        model = gpu_nn2d.fuse(pytest.importorskip("timm").create_model("mobilenetv4_conv_medium"))
        rows = gpu_nn2d.explain(model, torch.empty(2, 3, 64, 64))
    assert not any(row.missed for row in rows)
    assert sum("nothing follows" in row.reason for row in rows) > 30


def test_norms_that_it_cannot_convert_are_listed():
    ops = pytest.importorskip("torchvision").ops
    model = nn.Sequential(
        ops.Conv2dNormActivation(CHANNELS, CHANNELS, norm_layer=lambda _: nn.RMSNorm(SHAPE[-1])),
        weight_norm(conv()),
        nn.Flatten(2),
        nn.LayerNorm(30),
    )
    rows = gpu_nn2d.explain(gpu_nn2d.fuse(model), torch.randn(SHAPE))
    assert [row.kind for row in rows] == ["RMSNorm", "LayerNorm"]
    assert {row[3:] for row in rows} == {("stock", (), "gpu_nn2d cannot convert this kind of norm")}


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_transformer_that_packs_its_input_as_a_nested_tensor():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    rows = gpu_nn2d.explain(model, torch.randn(2, 5, 8), src_key_padding_mask=padding)
    assert [(row.kind, row.shape) for row in rows] == [("LayerNorm", (64,))] * 2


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


def test_a_diffusers_model_keeps_its_config(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2)
    config = dict(model.config)
    rows = gpu_nn2d.explain(gpu_nn2d.fuse(model), torch.randn(1, 3, 8, 8))
    assert {row.kind for row in rows} == {"GroupNorm"}
    assert dict(model.config) == config
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())


def guarded(kind):
    def refuse(*_):
        raise TypeError("read-only")

    writers = "clear", "update", "extend", "__setitem__", "__delitem__", "copy"
    return type("Guarded", (kind,), dict.fromkeys(writers, refuse))


@pytest.mark.parametrize("changes", [False, True])
def test_containers_of_any_class_are_restored(changes):
    def forward(self, x):
        if changes:
            self.ordered.move_to_end("a"), self.table.pop("a"), self.counts.setdefault("b", 2)
            self.sequence.reverse(), self.queue.append(3), self.names.add("b")
        return x

    def build():
        return {
            "ordered": type("Ordered", (collections.OrderedDict,), {"update": None, "clear": None})(a=1, b=2),
            "table": guarded(dict)(a=1),
            "counts": collections.Counter(a=5),
            "sequence": guarded(list)([1, 2]),
            "queue": collections.deque([1, 2], maxlen=2),
            "names": guarded(set)("a"),
        }

    model = block(forward)
    vars(model).update(build())
    gpu_nn2d.explain(model, batch())
    assert {name: vars(model)[name] for name in build()} == build()


def test_swapped_tensors_come_back_and_others_are_not_written_to():
    def forward(self, x):
        self.conv.weight.data = self.conv.weight.data.half()[:1]
        self.bn.weight = nn.Parameter(self.bn.weight * 2)
        return self.scripted(x)

    model = block(forward)
    model.scripted = torchscript.script(nn.BatchNorm2d(CHANNELS))
    model.expanded = nn.Parameter(torch.full((1,), torch.nan).expand(3))  # `copy_` would raise
    model.offloaded = nn.Parameter(torch.ones(1, device="meta"))

    def places():
        return {name: (id(t), t.data_ptr(), t.shape) for name, t in model.state_dict(keep_vars=True).items()}

    before = places()
    gpu_nn2d.explain(model, torch.randn(SHAPE))
    assert places() == before
    assert model.scripted.num_batches_tracked == 0


@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_model_that_trains_itself_in_forward(has_gradients):
    def forward(self, x):
        with torch.enable_grad():
            (self.bn(x).square().sum() * self.bn.running_mean.scale).backward()
        self.bn.requires_grad_(False)

    model = block(forward)
    model.bn.running_mean.scale = 2
    gradient = model.bn.weight.grad = torch.ones(CHANNELS) if has_gradients else None
    gpu_nn2d.explain(model, torch.randn(SHAPE))
    assert model.bn.weight.requires_grad and model.bn.weight.grad is gradient and model.bn.bias.grad is None
    assert gradient is None or gradient.tolist() == [1] * CHANNELS


def test_other_libraries_layers_have_rows_when_their_own_code_runs():
    _, fused = twins(foreign_layers())
    rows = gpu_nn2d.explain(fused, batch().as_subclass(Tagged))
    assert [(row.layer, row.backend) for row in rows] == [("0", "stock"), ("2", "stock"), ("3", "stock")]
    assert all("tensor subclass" in row.reason for row in rows)


def test_a_model_that_starts_the_compiler_by_itself():
    code = (
        "import torch, gpu_nn2d\n"
        "class Model(torch.nn.Sequential):\n"
        "    def forward(self, x):\n"
        "        return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (self[0](x),))\n"
        "print(len(gpu_nn2d.explain(gpu_nn2d.fuse(Model(torch.nn.BatchNorm2d(2))), torch.ones(2, 2, 2, 2))))"
    )
    root = gpu_nn2d.__path__[0] + "/.."
    result = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)
    assert result.stdout == "1\n", result.stderr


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
