"""`torch.compile`, and the registered ops that it uses."""

import pytest
import torch
from torch import nn
from torch._dynamo.backends.debugging import aot_eager

import gpu_nn2d
from tests.fusion.models import (
    CHANNELS,
    Residual,
    assert_same_step,
    batch,
    every_layer,
    foreign_layers,
    step,
    twins,
)
from tests.support import layers
from tests.support.targets import activate


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Graphs(list):
    """A compiler backend that keeps the graphs."""

    def __call__(self, graph, inputs):
        compiled = aot_eager(graph, inputs)  # It may raise, to have the graph traced again.
        self.append(graph)
        return compiled

    def our_ops(self):
        names = [str(node.target) for graph in self for node in graph.graph.nodes]
        return [name.split(".")[1] for name in names if name.startswith("gpu_nn2d.")]


def test_one_graph_serves_every_size(make_pair):
    stock, ours = make_pair(momentum=None)
    graphs = Graphs()
    compiled = torch.compile(ours, backend=graphs, fullgraph=True, dynamic=True)
    with activate("torch"):
        for shape in ((3, CHANNELS, 5, 7), (5, CHANNELS, 8, 9)):
            assert_same_step(stock, ours, batch(shape), compiled)
    assert len(graphs) == 1
    assert graphs.our_ops() == ["pad", "lrn", "pool", "pool"]


def test_registered_ops_use_the_selected_backend(target):
    stock, fused = twins(every_layer().eval())
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True)
    assert_same_step(stock, fused, batch(layout="nhwc"), compiled)
    forward = ["pad", "lrn", "pool", "pool"]
    target.assert_ran(*forward, *(f"{op}_backward" for op in reversed(forward)))


def test_inductor():
    model = nn.Sequential(nn.ReplicationPad2d(1), nn.BatchNorm2d(CHANNELS, momentum=None), nn.ReLU())
    stock, fused = twins(model.append(nn.AdaptiveAvgPool2d(3)))
    compiled = torch.compile(fused, fullgraph=True)
    with activate("torch"):
        for _ in range(2):
            assert_same_step(stock, fused, batch(), compiled)


def test_global_pooling_cross_map_lrn_and_explicit_fusion():
    lrn, norm = (
        layers.ours("CrossMapLRN2d", dtype=torch.float64),
        layers.ours("BatchNorm2d", dtype=torch.float64),
    )
    model, activation = nn.ModuleList([lrn, norm.eval()]), nn.LeakyReLU(0.3)

    def call(x):
        return gpu_nn2d.functional.adaptive_avg_pool2d(norm(lrn(x), residual=x, activation=activation), 1)

    graphs, x = Graphs(), batch(layers.SHAPE, device="cpu")
    compiled = torch.compile(call, backend=graphs, fullgraph=True, dynamic=True)
    torch.testing.assert_close(step(model, x, compiled), step(model, x, call))
    assert graphs.our_ops() == ["lrn"]


def test_other_libraries_layers():
    stock, fused = twins(foreign_layers())
    assert_same_step(stock, fused, batch(), torch.compile(fused, backend="aot_eager", fullgraph=True))


@pytest.mark.parametrize("part", ["bn1", "relu", "disabled bn2"])
def test_a_model_that_is_compiled_in_part(part):
    stock, fused = twins(Residual())
    call = fused
    if part == "disabled bn2":
        fused.bn2.forward = torch.compiler.disable(fused.bn2.forward)
        call = torch.compile(fused, backend="eager")
    else:
        getattr(fused, part).compile(backend="eager")
    with activate("torch"):
        assert_same_step(stock, fused, batch(), call)


WINDOW = (1, 2, False, 0.2, 0.75, 1.5)


@pytest.mark.parametrize("op", ["lrn", "pad", "pool"])
@pytest.mark.parametrize(("name", "layout"), [("torch", "nchw"), ("triton", "nhwc")])
def test_opcheck(op, name, layout):
    x = batch((2, 4, 3, 5), torch.float32, layout=layout)
    channels_last = layout == "nhwc"
    arguments, backward_arguments = {
        "lrn": ((*WINDOW, True, x.dtype), (x, *WINDOW)),
        "pad": (([1, 2, 0, 1], channels_last), (list(x.shape), [1, 2, 0, 1], channels_last)),
        "pool": (([2, 3],), (list(x.shape), channels_last)),
    }[op]
    forward, backward = (getattr(torch.ops.gpu_nn2d, op + suffix) for suffix in ("", "_backward"))
    with activate(name):
        grad_output = torch.randn_like(forward(x, *arguments, name))
        results = [
            torch.library.opcheck(forward, (x.clone().requires_grad_(), *arguments, name)),
            torch.library.opcheck(backward, (grad_output, *backward_arguments, name)),
        ]
    assert {outcome for result in results for outcome in result.values()} == {"SUCCESS"}
