"""Exported, scripted and traced models hold torch ops only, and leave the original as it was."""

import io
import warnings

import pytest
import torch
from torch import nn

import gpu_nn2d
from tests.fusion.models import (
    CHANNELS,
    assert_same_step,
    batch,
    description,
    every_layer,
    foreign_layers,
    fusions,
    step,
    twins,
)
from tests.support import layers, torchscript

OTHER_SHAPE = (5, CHANNELS, 7, 9)


@pytest.mark.parametrize(("strict", "training"), [(False, True), (True, False)])
def test_export(pair, strict, training):
    stock, ours = (model.train(training) for model in pair)
    before = description(ours), fusions(ours, batch())
    program = torch.export.export(
        ours, (batch(),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), strict=strict
    )
    assert (description(ours), fusions(ours, batch())) == before
    assert not [node for node in program.graph.nodes if "gpu_nn2d" in str(node.target)]
    x = batch((5, CHANNELS, 5, 6))
    expected, actual = step(stock, x), step(program.module(), x)
    unused = [] if training else [key for key in expected if key.endswith("num_batches_tracked")]
    torch.testing.assert_close(*({k: v for k, v in r.items() if k not in unused} for r in (actual, expected)))


# The TorchScript exporter is deprecated, but people still use it.
_OLD_EXPORTER = pytest.mark.filterwarnings(
    "ignore:You are using the legacy TorchScript",
    "ignore:The feature will be removed",
    "ignore:Constant folding",
)


@pytest.mark.parametrize("dynamo", [True, pytest.param(False, marks=_OLD_EXPORTER)])
def test_onnx(tmp_path, dynamo):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    # The TorchScript exporter loses the sizes in padding and LRN, and then cannot export stock's pooling.
    model = every_layer() if dynamo else every_layer()[:6].append(nn.Softmax2d())
    stock, fused = twins(model.append(layers.stock("CrossMapLRN2d")).eval(), torch.float32, "cpu")
    x, path = batch(dtype=torch.float32, device="cpu"), str(tmp_path / "model.onnx")
    torch.onnx.export(fused, (x,), path, input_names=["x"], dynamo=dynamo, verbose=False)
    x = batch(dtype=torch.float32, device="cpu")
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), stock(x))
    assert any(fusions(fused, x))


def reloaded(scripted):
    file = io.BytesIO()
    torch.jit.save(scripted, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("momentum", [0.1, None])
def test_script(make_pair, momentum):
    stock, ours = make_pair(momentum=momentum)
    for module in ours.modules():
        module.__overloads__ = {}  # which scripting sets on any module
    before = description(ours), fusions(ours, batch())
    scripted = reloaded(torchscript.script(ours))
    assert (description(ours), fusions(ours, batch())) == before
    for training in (True, False):
        assert_same_step(stock.train(training), scripted.train(training), batch())


@pytest.mark.parametrize("training", [True, False])
def test_trace_warns_of_nothing_and_serves_other_sizes(make_pair, training):
    stock, ours = (model.train(training) for model in make_pair(momentum=None))
    x = batch()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", torch.jit.TracerWarning)
        traced = reloaded(torchscript.trace(ours, x, check_trace=False))
    assert not [warning for warning in caught if warning.filename.startswith(gpu_nn2d.__path__[0])]
    stock(x)
    assert_same_step(stock, traced, batch(OTHER_SHAPE))


@pytest.mark.parametrize("keep_layout", [False, True])
@pytest.mark.parametrize(
    "capture",
    [
        lambda model, x: torchscript.script(model),
        lambda model, x: torchscript.trace(model, x),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.export.export(model, (x,)).module(),
    ],
    ids=["script", "trace", "fx", "export"],
)
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_cross_map_lrn_which_stock_cannot_capture(capture, keep_layout):
    model = nn.Sequential(nn.ReplicationPad2d(1), layers.stock("CrossMapLRN2d"), nn.Softmax2d())
    gpu_nn2d.convert(model, keep_layout=keep_layout)
    x = batch(layers.SHAPE, layout="nhwc")
    torch.testing.assert_close(step(capture(model, x), x), step(model, x))


def test_fx_follows_train_and_eval_and_fires_hooks_once(pair):
    for model in pair:
        model[2].register_forward_hook(lambda module, args, output: output * 2)
    stock, traced = pair[0], torch.fx.symbolic_trace(pair[1])
    for training in (True, False):
        assert_same_step(stock.train(training), traced.train(training), batch())
    assert fusions(traced, batch())[1] == fusions(pair[1], batch())[1]
    gpu_nn2d.revert(traced)
    assert not [module for module in traced.modules() if type(module).__module__.startswith("gpu_nn2d")]


def test_fx_keeps_an_explicitly_fused_call():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.bn = gpu_nn2d.BatchNorm2d(CHANNELS)

        def forward(self, x):
            return self.bn(x, residual=x, activation="silu")

    model, copied = twins(Block(), change=torch.fx.symbolic_trace)
    assert_same_step(model.eval(), copied.eval(), batch())


def test_fx_refuses_to_step_inside_a_batch_norm_as_with_stock():
    class Derived(gpu_nn2d.BatchNorm2d):
        pass

    for model in (nn.BatchNorm2d(2), gpu_nn2d.BatchNorm2d(2), nn.Sequential(Derived(2))):
        with pytest.raises(torch.fx.proxy.TraceError):
            torch.fx.symbolic_trace(model)


def test_torchvisions_feature_extractor():
    torchvision = pytest.importorskip("torchvision")
    extraction = pytest.importorskip("torchvision.models.feature_extraction")
    model = every_layer().extend([torchvision.ops.FrozenBatchNorm2d(6), nn.ReLU()])
    nodes = ["2", "4", "5.bn2", "5.add", "5.shortcut.1", "6", "9", "10"]
    stock, fused = (extraction.create_feature_extractor(twin, nodes) for twin in twins(model))
    x = batch()
    for training in (True, False):
        torch.testing.assert_close(fused.train(training)(x), stock.train(training)(x))


@pytest.mark.parametrize("capture", ["trace", "export"])
def test_other_libraries_layers(capture):
    stock, fused = twins(foreign_layers().eval())
    x = batch()
    captured = (
        torchscript.trace(fused, x) if capture == "trace" else torch.export.export(fused, (x,)).module()
    )
    assert_same_step(stock, captured, batch())
