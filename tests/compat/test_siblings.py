"""Group norm, instance norm and reflection padding under the tools of the other files here."""

import pytest
import torch
from torch import func, nn
from torch.utils.checkpoint import checkpoint

import gpu_nn2d
from tests.compat.test_compile import Graphs
from tests.compat.test_export import OTHER_SHAPE, reloaded
from tests.fusion.models import CHANNELS, assert_same_step, batch, fusions, sibling_layers, step, twins
from tests.support import torchscript
from tests.support.targets import activate


@pytest.fixture
def siblings():
    return twins(sibling_layers())


def test_compile_makes_one_graph_for_every_size(siblings):
    torch.compiler.reset()
    stock, fused = siblings
    graphs = Graphs()
    compiled = torch.compile(fused, backend=graphs, fullgraph=True, dynamic=True)
    with activate("torch"):
        for shape in ((3, CHANNELS, 5, 7), (5, CHANNELS, 8, 9)):
            assert_same_step(stock, fused, batch(shape), compiled)
    assert len(graphs) == 1
    assert len(graphs.our_ops()) == 1  # the padding


@pytest.mark.parametrize(
    "capture",
    [
        lambda model, x: reloaded(torchscript.script(model)),
        lambda model, x: reloaded(torchscript.trace(model, x)),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.export.export(
            model, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},)
        ).module(),
    ],
    ids=["script", "trace", "fx", "export"],
)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")  # Stock's instance norm compares sizes too.
def test_captured_models(siblings, capture):
    stock, fused = siblings
    captured = capture(fused, batch())
    assert_same_step(stock, captured, batch((OTHER_SHAPE[0], *batch().shape[1:])))
    assert fusions(fused, batch()) == ["relu", "silu"]


@pytest.mark.parametrize("capture", [torchscript.script, torch.fx.symbolic_trace], ids=["script", "fx"])
def test_a_call_that_is_fused_by_hand_keeps_its_epilogue_and_its_dtype(capture):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = gpu_nn2d.GroupNorm(2, CHANNELS, keep_dtype=True)

        def forward(self, x):
            return self.norm(x, residual=x, activation="silu")

    model, captured = twins(Block(), change=capture)
    assert_same_step(model, captured, batch())


def test_onnx(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    stock, fused = twins(sibling_layers().eval(), torch.float32, "cpu")
    x, path = batch(dtype=torch.float32, device="cpu"), str(tmp_path / "model.onnx")
    torch.onnx.export(fused, (x,), path, input_names=["x"], verbose=False)
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), stock(x))


def test_per_sample_gradients(siblings):
    x = batch()

    def gradients(model):
        def loss(parameters, x):
            return func.functional_call(model, parameters, (x,)).sin().sum()

        return func.vmap(func.grad(loss), (None, 0))(dict(model.named_parameters()), x[:, None])

    torch.testing.assert_close(gradients(siblings[1]), gradients(siblings[0]))


def test_a_gradient_penalty_and_checkpointing(target, siblings):
    x = batch().requires_grad_()

    def results(model):
        (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        penalty = torch.autograd.grad(slope.square().sum(), [*model.parameters()])
        steps = [
            step(model, x.detach(), lambda x, r=r: checkpoint(model, x, use_reentrant=r))
            for r in (True, False)
        ]
        return penalty, steps

    torch.testing.assert_close(results(siblings[1]), results(siblings[0]))
    assert target.calls[0].backend == target.name


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_opacus_takes_them_and_refuses_running_statistics(siblings):
    opacus = pytest.importorskip("opacus")
    x, samples = batch(), []
    with activate("torch"):
        for model in siblings:
            assert opacus.validators.ModuleValidator.validate(model) == []
            opacus.GradSampleModule(model)(x).sin().sum().backward()
            samples.append([parameter.grad_sample for parameter in model.parameters()])
    torch.testing.assert_close(*samples)
    leaky = gpu_nn2d.InstanceNorm2d(CHANNELS, affine=True, track_running_stats=True)
    assert opacus.validators.ModuleValidator.validate(nn.Sequential(leaky))
