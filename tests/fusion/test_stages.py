"""Drop path, squeeze-excite and max-pool fuse with stock's results, whatever watches or interrupts them."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gpu_nn2d
from tests.fusion.models import CHANNELS, assert_same_step, batch, conv, frozen, fusions, step, twins
from tests.fusion.test_debugging import inspect_lines
from tests.fusion.test_saved_tensors import checkpointed_step
from tests.support.targets import activate
from tests.support.tensors import saved_by

ops = pytest.importorskip("torchvision.ops")
layers = pytest.importorskip("timm.layers")

# Only Triton has the stages' kernels. With its name in their ids, runs that lack it can skip these tests.
on_triton = pytest.mark.parametrize("backend", ["triton"])


class Tail(nn.Module):
    """The end of an SE-ResNet's block."""

    def __init__(self, se=None, drop=None, act=None, norm=nn.BatchNorm2d):
        super().__init__()
        self.conv, self.bn = conv(), norm(CHANNELS)
        self.se, self.drop, self.act = (
            se or nn.Identity(),
            drop or nn.Identity(),
            act or nn.ReLU(inplace=True),
        )

    def forward(self, x):
        out = self.bn(self.conv(x))
        out = self.se(out)
        out = self.drop(out)
        out += x
        return self.act(out)


class Head(Tail):
    """The same parts, with the activation first."""

    def forward(self, x):
        out = self.act(self.bn(self.conv(x)))
        return x + self.drop(self.se(out))


def torchvision_se():
    return ops.SqueezeExcitation(CHANNELS, 2, nn.SiLU)


def timm_se(**options):
    return layers.SEModule(CHANNELS, rd_channels=2, **options)


def stem(norm=nn.BatchNorm2d):
    return nn.Sequential(conv(), norm(CHANNELS), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))


def drop_path():
    return layers.DropPath(0.4)


# Each model, and what it fuses.
MODELS = {
    "drop path": (lambda: Tail(drop=drop_path()), "scale+add+relu"),
    "stochastic depth": (lambda: Head(drop=ops.StochasticDepth(0.4, "row"), act=nn.SiLU()), "silu+scale+add"),
    "se-resnet": (lambda: Tail(timm_se(), drop_path()), "squeeze_excite+scale+add+relu"),
    "efficientnet": (lambda: Head(torchvision_se(), drop_path(), nn.SiLU()), "silu+squeeze_excite+scale+add"),
    "stem": (stem, "relu+max_pool"),
    "prelu": (lambda: Tail(act=nn.PReLU(CHANNELS)), "add+prelu"),
}
# What runs in the first of them, on Triton.
OPS = {"se-resnet": ["squeeze", "excite"], "efficientnet": ["squeeze", "excite"], "stem": ["relu_max_pool"]}


@pytest.mark.parametrize("name", MODELS)
def test_results_are_stocks_on_every_backend(target, name):
    build, expected = MODELS[name]
    stock, fused = twins(build())
    x = batch()
    assert_same_step(stock, fused, x)
    assert {call.backend for call in target.calls} == {target.name}
    if target.name == "triton":
        forward = OPS.get(name, ["batch_norm"])
        target.assert_ran(*forward, *(f"{op}_backward" for op in reversed(forward)))

    (row,) = (row for row in gpu_nn2d.explain(fused, x) if row.kind == "BatchNorm2d")
    assert ("+".join(row.fused), row.backend) == (expected, target.name)
    assert ("ran as separate ops" in row.reason) == (target.name == "cupy" and name in OPS)


def hugging_face_se(kind):
    models = pytest.importorskip("transformers.models")
    if kind == "regnet":
        return models.regnet.modeling_regnet.RegNetSELayer(CHANNELS, 2)
    config = models.efficientnet.EfficientNetConfig()
    return models.efficientnet.modeling_efficientnet.EfficientNetSqueezeExciteLayer(
        config, CHANNELS, CHANNELS
    )


GATES = {
    "torchvision": torchvision_se,
    "timm": timm_se,
    "timm with a norm": lambda: timm_se(norm_layer=nn.BatchNorm2d),
    "timm effective": lambda: layers.EffectiveSEModule(CHANNELS),
    "timm efficientnet": lambda: pytest.importorskip("timm.models._efficientnet_blocks").SqueezeExcite(
        CHANNELS
    ),
    "timm senet": lambda: pytest.importorskip("timm.models.senet").SEModule(CHANNELS, 2),
    "hugging face efficientnet": lambda: hugging_face_se("efficientnet"),
    "hugging face regnet": lambda: hugging_face_se("regnet"),
}


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("gate", GATES)
def test_every_known_squeeze_excite_module(gate, layout):
    stock, fused = twins(nn.Sequential(nn.BatchNorm2d(CHANNELS), nn.Hardswish(), GATES[gate]()))
    x = batch(layout=layout)
    with activate("torch"):
        for training in (True, False):
            assert_same_step(stock.train(training), fused.train(training), x)
            assert "hardswish+squeeze_excite" in fusions(fused, x)


class OwnGate(ops.SqueezeExcitation):
    def _scale(self, input):
        return super()._scale(input) * (type(input) is torch.Tensor)


def changed(module, **attributes):
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


UNUSUAL = {
    "max-pooling gate": (lambda: Tail(timm_se(add_maxpool=True)), ""),
    "overridden gate": (lambda: Tail(OwnGate(CHANNELS, 2)), ""),
    "unknown child": (lambda: Tail(changed(timm_se(), gate=nn.Softmax(1))), ""),
    "no global pool": (lambda: Tail(changed(torchvision_se(), avgpool=nn.AdaptiveAvgPool2d((5, 1)))), ""),
    "another pool": (lambda: Tail(changed(torchvision_se(), avgpool=nn.Sequential(nn.Tanh()))), ""),
    "one gate for all channels": (lambda: Tail(changed(timm_se(), fc2=nn.Conv2d(2, 1, 1))), ""),
    "one draw for the batch": (lambda: Tail(drop=ops.StochasticDepth(0.1, "batch")), "scale+add+relu"),
    "everything dropped": (lambda: Tail(drop=layers.DropPath(1.0)), "scale+add+relu"),
    "two drop paths": (lambda: Tail(drop_path(), drop_path()), "scale"),
    "drop path before the gate": (lambda: Tail(drop_path(), timm_se()), "scale"),
    "prelu before the gate": (lambda: Head(timm_se(), act=nn.PReLU()), "prelu+squeeze_excite+add"),
    "prelu after the gate": (lambda: Tail(timm_se(), act=nn.PReLU()), "squeeze_excite+add+prelu"),
    "frozen gate": (lambda: Head(timm_se(), act=nn.SiLU(), norm=frozen()), "silu+squeeze_excite+add"),
    "frozen stem": (lambda: stem(frozen()), "relu+max_pool"),
}


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_modules(name, backend):
    build, expected = UNUSUAL[name]
    stock, fused = twins(build())
    with activate(backend):
        assert_same_step(stock, fused, batch())
        assert fusions(fused, batch()) == [expected]


def test_a_pool_that_stock_refuses_raises_after_the_norm_has_run(target):
    for model in twins(nn.Sequential(nn.BatchNorm2d(CHANNELS), nn.ReLU(), nn.MaxPool2d(3, 2))):
        with pytest.raises(RuntimeError, match="too small"):
            model(batch((3, CHANNELS, 2, 6)))
        assert model[0].num_batches_tracked == 1


@pytest.mark.parametrize(
    ("name", "child", "expected", "missed"),
    [
        ("se-resnet", "se", "", "squeeze_excite"),
        ("se-resnet", "se.fc1", "", "squeeze_excite"),
        ("se-resnet", "drop", "squeeze_excite", "scale"),
        ("efficientnet", "se.avgpool", "silu", "squeeze_excite"),
        ("stem", "3", "relu", "max_pool"),
    ],
)
def test_a_hook_sees_tensors_and_costs_fusion_only_while_it_is_there(name, child, expected, missed):
    build, everything = MODELS[name]
    pair, x = twins(build()), batch()
    with activate("torch"):
        assert_same_step(*pair, x)
        with contextlib.ExitStack() as stack:
            for model in pair:
                register = model.get_submodule(child).register_forward_pre_hook
                stack.enter_context(register(lambda _, args: args[0] * 2 * (type(args[0]) is torch.Tensor)))
            assert_same_step(*pair, x)
            assert fusions(pair[1], x) == [expected]
            assert gpu_nn2d.explain(pair[1], x)[0].reason.startswith(f"missed {missed}")
        assert fusions(pair[1], x) == [everything]


@pytest.mark.parametrize(
    ("name", "owner", "function"),
    [("stem", F, "max_pool2d"), ("se-resnet", torch.Tensor, "mean"), ("prelu", F, "prelu")],
)
def test_a_replaced_function_still_runs(name, owner, function, monkeypatch):
    original = getattr(owner, function)
    replacement = functools.wraps(original)(lambda x, *args, **kwargs: original(x.sin(), *args, **kwargs))
    pair = twins(MODELS[name][0]())
    with activate("torch"):
        assert_same_step(*pair, batch())
        monkeypatch.setattr(owner, function, replacement, raising=False)
        assert_same_step(*pair, batch())
        assert fusions(pair[1], batch()) != [MODELS[name][1]]


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_look_between_the_two_halves_gives_the_tensor(backend):
    x, results = batch(), []
    for model in twins(Head(timm_se(), act=nn.SiLU())):
        seen = []

        def look(variables, seen=seen):
            if "x_se" in variables:
                seen.append(variables["x"].clone())

        with activate(backend):
            results.append(
                (step(model, x, functools.partial(inspect_lines, model, look=look, of=model.se)), seen)
            )
    assert len(results[1][1]) > 1
    torch.testing.assert_close(*results)


@contextlib.contextmanager
def hooks_on_the_later_modules(model):
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, (layers.DropPath, ops.StochasticDepth, nn.MaxPool2d, nn.PReLU)):
                stack.enter_context(module.register_forward_hook(lambda *_: None))
        yield


@pytest.mark.parametrize("when", ["never", "forward_context", "backward_context"])
@pytest.mark.parametrize("name", MODELS)
@on_triton
def test_a_checkpoint_may_be_watched_in_one_pass_only(name, when, backend):
    x, options = batch(), {} if when == "never" else {when: hooks_on_the_later_modules}
    with activate(backend) as target:
        torch.testing.assert_close(
            *(checkpointed_step(model, x, **options) for model in twins(MODELS[name][0]()))
        )
    assert {call.backend for call in target.calls} == {"triton"}


@pytest.mark.parametrize("name", OPS)
@on_triton
def test_a_reentrant_checkpoint_keeps_every_fusion(name, backend):
    x = batch()
    with activate(backend) as target:
        pair = twins(MODELS[name][0]())
        results = [step(model, x, functools.partial(checkpoint, model, use_reentrant=True)) for model in pair]
    torch.testing.assert_close(*results)
    assert [call.op for call in target.calls if "backward" not in call.op] == OPS[name] * 2


@pytest.mark.parametrize("name", MODELS)
@on_triton
def test_second_derivatives(name, backend):
    def penalty(model):
        torch.manual_seed(1)
        (slope,) = torch.autograd.grad(model(x * 1).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *model.parameters()])

    x = batch().requires_grad_()
    with activate(backend):
        torch.testing.assert_close(*map(penalty, twins(MODELS[name][0]())))


@pytest.mark.parametrize("name", ["se-resnet", "efficientnet", "stem"])
@on_triton
def test_only_the_input_is_kept_at_full_size(name, backend):
    _, fused = twins(MODELS[name][0]())
    x = batch().requires_grad_()
    with activate(backend):
        y, saved = saved_by(lambda: fused(x))
    large = {tensor.data_ptr() for tensor in saved if tensor.shape == x.shape}
    assert len(large - {x.data_ptr(), y.data_ptr()}) == 1


def overwrites_the_shortcut(self, x):
    shortcut = x * 2
    out = self.act(self.se(self.bn(x)) + shortcut)
    return shortcut.add_(out)


def overwrites_the_input(self, x):
    hidden = x * 2 if self.is_frozen else x.detach() * 2
    out = self.se(self.act(self.bn(hidden)))
    for buffer in self.bn.buffers():
        buffer.mul_(2)
    return out * x + hidden.mul_(2)


@pytest.mark.parametrize(
    ("forward", "is_frozen"),
    [(overwrites_the_shortcut, False), (overwrites_the_input, False), (overwrites_the_input, True)],
)
@on_triton
def test_what_stock_does_not_save_may_be_overwritten(forward, is_frozen, backend):
    cls = type("Block", (Tail,), {"forward": forward, "is_frozen": is_frozen})
    stock = cls(timm_se(), act=nn.SiLU(), norm=frozen() if is_frozen else nn.BatchNorm2d)
    stock.bn.requires_grad_(forward is overwrites_the_shortcut)
    stock, fused = twins(stock)
    with activate(backend):
        assert_same_step(stock, fused, batch())
        assert "squeeze_excite" in fusions(fused, batch())[0]


@pytest.mark.parametrize(
    ("dtype", "autocast", "expected"),
    [(torch.bfloat16, True, "prelu"), (torch.float32, True, ""), (torch.bfloat16, False, None)],
)
def test_prelu_has_stocks_dtype_or_stocks_error(dtype, autocast, expected):
    stock, fused = twins(nn.Sequential(nn.BatchNorm2d(CHANNELS), nn.PReLU(CHANNELS)), torch.float32)
    x = batch(dtype=dtype)
    with activate("torch"), torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        if expected is None:
            for model in (stock, fused):
                with pytest.raises(RuntimeError, match=r"(?i)type"):
                    model(x)
        else:
            torch.testing.assert_close(fused(x), stock(x))
            assert fusions(fused, x) == [expected]


@on_triton
def test_prelus_weight_may_change_before_backward_where_autocast_allows_that(backend):
    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            out = self.act(self.bn(x))
        with torch.no_grad():
            self.act.weight += 1
        return out.float()

    stock = type("Block", (Tail,), {"forward": forward})(act=nn.PReLU(CHANNELS))
    stock.bn.requires_grad_(False)
    x = batch(dtype=torch.bfloat16)
    with activate(backend) as target:
        expected, actual = (step(model, x)["act.weight.grad"] for model in twins(stock, torch.float32))
    target.assert_ran("batch_norm", "batch_norm_backward")
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=0.02 * expected.abs().max().item())


def test_a_block_that_was_first_called_alone_still_fuses_its_callers_add():
    inner = nn.Sequential(nn.BatchNorm2d(CHANNELS), nn.SiLU())
    outer = type("Block", (nn.Sequential,), {"forward": lambda self, x: x + self[0](x)})(inner)
    _, fused = twins(outer)
    with activate("torch"):
        assert (fusions(fused[0], batch()), fusions(fused, batch())) == (["silu"], ["silu+add"])


@pytest.mark.parametrize("tool", ["compile", "export"])
def test_compile_and_export_take_a_fused_model(tool):
    stock, fused = twins(nn.Sequential(*(build() for name, (build, _) in MODELS.items())))
    x = batch()
    if tool == "compile":
        assert_same_step(stock, fused, x, torch.compile(fused, fullgraph=True, backend="aot_eager"))
    else:
        program = torch.export.export(copy.deepcopy(fused).eval(), (x,))
        assert "gpu_nn2d" not in {getattr(node.target, "namespace", "") for node in program.graph.nodes}
        torch.testing.assert_close(program.module()(x), stock.eval()(x))


@pytest.mark.parametrize(
    ("norm", "shape", "layout"),
    [
        (nn.BatchNorm1d, (6, CHANNELS), "nchw"),
        (nn.BatchNorm1d, (3, CHANNELS, 30), "nchw"),
        (nn.BatchNorm3d, (3, CHANNELS, 2, 3, 5), "nchw"),
        (nn.BatchNorm3d, (3, CHANNELS, 2, 3, 5), "nhwc"),
    ],
)
def test_other_ranks(target, norm, shape, layout):
    stock = Tail(drop=drop_path(), norm=norm)
    stock.conv = nn.Tanh()
    stock, fused = twins(stock)
    x = batch(shape, layout=layout)
    assert type(fused.bn) is getattr(gpu_nn2d, norm.__name__)
    assert_same_step(stock, fused, x)
    target.assert_ran("batch_norm", *([] if target.name == "torch" else ["batch_norm_backward"]))
    assert fusions(fused, x) == ["scale+add+relu"]
    with pytest.raises(ValueError, match=r"expected .* input \(got 4D"):
        fused(batch())
