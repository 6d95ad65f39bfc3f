"""What every layer promises, for the loss: autograd, transforms, the compiler and the exporters."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import gpu_nn2d
from gpu_nn2d import functional
from tests.support import targets, torchscript
from tests.support.cross_entropy import CrossEntropyCase as Case
from tests.support.tensors import random

FULL = Case((2, 5, 4, 6), weighted=True, smoothing=0.2)
DOUBLE = FULL._replace(dtype=torch.float64)


def loss_function(case, device):
    """Return logits, and the loss as a function of them."""
    x, labels, weight = case.tensors(device)
    return x, lambda x: functional.cross_entropy(x, labels, weight, **case.options)


def step(function, x, *others):
    loss = function(x, *others)
    return loss, *torch.autograd.grad(loss, x)


def test_inputs_are_never_written_and_runs_are_identical(target):
    tensors = FULL.tensors(target.device)
    copies = [tensor.clone() for tensor in tensors]
    torch.use_deterministic_algorithms(True)
    try:
        runs = [FULL.run(target.device, tensors)[1:] for _ in range(2)]
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close((runs[0], tensors), (runs[1], copies), rtol=0, atol=0)


def test_the_loss_may_be_changed_in_place(target):
    x, loss = loss_function(FULL, target.device)
    torch.testing.assert_close(step(lambda x: loss(x).mul_(3), x), step(lambda x: loss(x) * 3, x))


def test_changing_the_labels_before_backward_is_an_error(target):
    x, labels, weight = FULL.tensors(target.device)
    loss = functional.cross_entropy(x, labels, weight, **FULL.options)
    labels.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_change_of_smoothing_takes_effect(kernel_target):
    for smoothing in (0.2, 0.05):
        FULL._replace(smoothing=smoothing).check(kernel_target)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_gradcheck(target, reduction):
    x, loss = loss_function(DOUBLE._replace(reduction=reduction), target.device)
    assert torch.autograd.gradcheck(loss, x, fast_mode=True, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(loss, x, fast_mode=True)
    assert target.calls[0].backend == target.name


@pytest.mark.parametrize("case", [FULL, FULL._replace(reduction="sum"), Case(FULL.shape)], ids=str)
def test_a_differentiable_backward_gives_the_same_gradient(kernel_target, case):
    x, loss = loss_function(case, kernel_target.device)
    y = loss(x)
    (differentiable,) = torch.autograd.grad(y, x, create_graph=True)
    assert differentiable.requires_grad
    torch.testing.assert_close(differentiable, torch.autograd.grad(y, x)[0])
    assert [call.backend for call in kernel_target.calls] == [kernel_target.name, "torch", kernel_target.name]


def test_transforms_agree_with_autograd(target):
    x, loss = loss_function(DOUBLE, target.device)
    _, expected = step(loss, x)
    x, tangent = x.detach(), torch.randn_like(x)
    target.launches.clear()
    torch.testing.assert_close(torch.func.grad(loss)(x), expected)
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(loss))(x.expand(3, *x.shape))[2], expected)
    torch.testing.assert_close(torch.func.jvp(loss, (x,), (tangent,))[1], (expected * tangent).sum())
    with forward_ad.dual_level():
        derivative = forward_ad.unpack_dual(loss(forward_ad.make_dual(x, tangent))).tangent
    torch.testing.assert_close(derivative, (expected * tangent).sum())
    assert not target.launches


@pytest.mark.parametrize("position", range(3), ids=["logits", "labels", "weight"])
def test_subclasses_and_lazy_negation_run_on_torch_ops(kernel_target, position):
    class Tagged(torch.Tensor):
        pass

    tensors = FULL.tensors(kernel_target.device)
    for odd in tensors[position].as_subclass(Tagged), torch._neg_view(-tensors[position]):
        loss = functional.cross_entropy(*tensors[:position], odd, *tensors[position + 1 :], **FULL.options)
        assert type(loss) is type(odd)
        torch.testing.assert_close(loss.as_subclass(torch.Tensor), F.cross_entropy(*tensors, **FULL.options))
    assert not kernel_target.launches


def test_hooks_may_change_the_dtypes_and_strides_of_saved_tensors(kernel_target):
    def pack(tensor):
        tensor = tensor.detach().to(torch.float64 if tensor.is_floating_point() else torch.uint8)
        return tensor.mT.contiguous().mT if tensor.dim() > 2 else tensor

    x, loss = loss_function(FULL, kernel_target.device)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        hooked = step(loss, x)
    kernel_target.assert_ran("cross_entropy", "cross_entropy_backward")
    torch.testing.assert_close(hooked, step(loss, x))


def test_checkpoints_and_a_retained_graph_give_the_same_gradient(target):
    x, loss = loss_function(FULL, target.device)
    expected = step(loss, x)

    torch.testing.assert_close(step(lambda x: checkpoint(loss, x, use_reentrant=False), x), expected)
    checkpoint(loss, x, use_reentrant=True).backward()
    torch.testing.assert_close(x.grad, expected[1])
    y = loss(x)
    torch.testing.assert_close([torch.autograd.grad(y, x, retain_graph=True)[0] for _ in "ab"], [x.grad] * 2)
    assert {call.backend for call in target.calls} == {target.name}


class Head(nn.Module):
    def __init__(self, criterion):
        super().__init__()
        self.criterion = criterion

    def forward(self, x, labels):
        return self.criterion(x * 2, labels)


def heads(device, smoothing=0.2):
    """Return our model and stock's."""
    weight = random([5], device=device).abs()
    return [
        Head(module.CrossEntropyLoss(weight, ignore_index=255, label_smoothing=smoothing))
        for module in (gpu_nn2d, nn)
    ]


def batch(device, shape=FULL.shape):
    return Case(shape).tensors(device)[:2]


def test_compile_makes_one_graph_for_every_size_with_no_atomic_sum():
    torch.compiler.reset()
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    ours, stock = heads(targets.DEVICE)
    compiled = torch.compile(ours, backend=keep, fullgraph=True, dynamic=True)
    for shape in FULL.shape, (3, 5, 7, 9):
        tensors = batch(targets.DEVICE, shape)
        torch.testing.assert_close(step(compiled, *tensors), step(stock, *tensors))
    (graph,) = graphs
    (call,) = (node for node in graph.graph.nodes if node.target is F.cross_entropy)
    assert call.kwargs["reduction"] == "none"


TRACERS = {
    "export": lambda model, tensors: torch.export.export(model, tensors, strict=False).module(),
    "strict export": lambda model, tensors: torch.export.export(model, tensors, strict=True).module(),
    "fx": lambda model, tensors: torch.fx.symbolic_trace(model),
    "script": lambda model, tensors: torchscript.script(model),
    "trace": lambda model, tensors: torchscript.trace(model, tensors, check_trace=False),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_tracers_get_torch_ops(tracer):
    ours, stock = heads(targets.DEVICE)
    with targets.activate("triton") as target:
        traced = TRACERS[tracer](ours, batch(target.device))
        tensors = batch(target.device)
        torch.testing.assert_close(step(traced, *tensors), step(stock, *tensors))
    assert not target.launches


@pytest.mark.parametrize("dynamo", [True, False] if targets.THOROUGH else [False])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_onnx(tmp_path, dynamo):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    (ours, stock), path = heads("cpu", smoothing=0.0), str(tmp_path / "loss.onnx")
    torch.onnx.export(ours.eval(), batch("cpu"), path, input_names=["x", "t"], dynamo=dynamo, verbose=False)
    x, labels = batch("cpu")
    (loss,) = onnxruntime.InferenceSession(path).run(None, {"x": x.detach().numpy(), "t": labels.numpy()})
    torch.testing.assert_close(torch.from_numpy(loss), stock(x, labels))
