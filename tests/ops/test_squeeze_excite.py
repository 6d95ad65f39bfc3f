"""Batch norm with squeeze-excite, on the one backend that has kernels for it.

tests/triton_kernels/cases.py has the layouts and dtypes. Most tests here share one float64 shape, and with it
their compiled kernels.
"""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gpu_nn2d
from gpu_nn2d import reference
from gpu_nn2d._backends.tracing import eager_signature
from gpu_nn2d._norm_arguments import Affine, Epilogue, Running
from gpu_nn2d._ops.norm import layers, sync
from gpu_nn2d._ops.norm.peers import Peers
from gpu_nn2d._ops.squeeze_excite import excite, squeeze
from tests.support import targets
from tests.support.checks import SLOPE
from tests.support.squeeze_excite import EPS, MOMENTUM, SqueezeExciteCase, both_halves, checked_norm
from tests.support.tensors import arrange, array, assert_matches, random, saved_by

SHAPE = 2, 4, 3, 3
# As in EfficientNet, and as in SE-ResNet with drop path.
FIRST = SqueezeExciteCase(SHAPE, torch.float64, first="silu")
LAST = SqueezeExciteCase(SHAPE, torch.float64, last="relu", residual="nchw", scale="image")
both_orders = pytest.mark.parametrize("case", [FIRST, LAST], ids=["first", "last"])

KERNEL_LOG = "squeeze", "excite", "excite_backward", "squeeze_backward"


@pytest.fixture
def triton():
    with targets.activate("triton") as active:
        yield active


class Block(nn.Module):
    """A case with a network for its gate. It runs either fused or as stock ops."""

    def __init__(self, case, device):
        super().__init__()
        self.case, tensors = case, case.tensors(device)
        self.scale = tensors.get("scale")
        self.running = tensors["running_mean"], tensors["running_var"]
        tensors["mixing"] = random((SHAPE[1], SHAPE[1]), case.dtype, device)
        names = "input", "weight", "bias", "mixing", "residual"
        self.leaves = [tensors[name].requires_grad_() for name in names if name in tensors]

    @staticmethod
    def _gate(mixing):
        return lambda means: torch.sigmoid(means.flatten(1) @ mixing)[:, :, None, None]

    def forward(self, x, weight, bias, mixing, residual=None):
        options = dict(first=self.case.first, last=self.case.last, residual=residual, scale=self.scale)
        return both_halves(checked_norm(x, *self.running, weight, bias), self._gate(mixing), **options)[0]

    def stock(self, x, weight, bias, mixing, residual=None):
        z = F.batch_norm(x, None, None, weight, bias, training=True, eps=EPS)
        a = F.silu(z) if self.case.first else z
        v = a * self._gate(mixing)(a.mean((2, 3), keepdim=True))
        return v if self.case.first else F.relu(v * self.scale + residual)


def assert_same_gradients(y, expected, leaves, **options):
    grad = torch.randn(options.pop("grad_shape", y.shape), dtype=y.dtype, device=y.device)
    ours = torch.autograd.grad(y, leaves, grad, **options)
    torch.testing.assert_close(
        ours, torch.autograd.grad(expected, leaves, grad, **options), rtol=1e-10, atol=1e-10
    )


@pytest.mark.parametrize("activation_first", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_the_reference_agrees_with_torch(training, activation_first):
    tensors = LAST.tensors("cpu")
    before = {name: array(tensor) for name, tensor in tensors.items()}
    leaves = [tensors[name].requires_grad_() for name in reference.SqueezeExciteGradients._fields]
    x, gate, weight, bias, residual = leaves
    z = F.batch_norm(
        x, tensors["running_mean"], tensors["running_var"], weight, bias, training, MOMENTUM, EPS
    )
    a = F.leaky_relu(z, SLOPE) if activation_first else z
    means, v = a.mean((2, 3), keepdim=True), a * gate * tensors["scale"] + residual
    y = v if activation_first else F.leaky_relu(v, SLOPE)
    grads = torch.randn_like(y), torch.randn_like(means)

    options = dict(training=training, eps=EPS, activation="leaky_relu", negative_slope=SLOPE)
    options["activation_first"] = activation_first
    results = reference.squeeze_excite(**before, momentum=MOMENTUM, **options)
    gradients = reference.squeeze_excite_backward(*map(array, grads), **before, **options)
    stock = y, means, tensors["running_mean"], tensors["running_var"]
    stock += torch.autograd.grad((y, means), leaves, grads)
    for tensor, expected in zip(stock, (*results, *gradients), strict=True):
        assert_matches(tensor, expected)


@both_orders
def test_a_network_computes_the_gate(triton, case):
    block = Block(case, triton.device)
    y, expected = block(*block.leaves), block.stock(*block.leaves)
    torch.testing.assert_close(y, expected)
    for _ in range(2):
        assert_same_gradients(y, expected, block.leaves, retain_graph=True)
    triton.assert_ran(*KERNEL_LOG, *KERNEL_LOG[2:])


@pytest.mark.parametrize(
    ("case", "backward_launches"),
    [
        (FIRST._replace(results="means"), 3),
        (FIRST._replace(results="output", gate_layout="nchw_slice", frozen="gate"), 3),
        (FIRST._replace(frozen="input gate"), 2),
        (FIRST._replace(frozen="input weight bias gate", residual="nchw"), 0),
        (LAST._replace(frozen="input weight bias residual"), 1),
        (LAST._replace(frozen="input weight bias gate"), 1),
        (FIRST._replace(frozen="input weight bias gate"), 0),
        (FIRST._replace(layout="transposed", grad_layout="cropped"), 3),
    ],
    ids=str,
)
def test_only_the_wanted_gradients_are_computed(triton, case, backward_launches):
    case.check(triton)
    kernels = [launch.plan.kernel.__name__ for launch in triton.launches]
    assert len(kernels) - 1 - kernels.index("excite_kernel") == backward_launches


@both_orders
def test_backward_keeps_no_image_but_the_input(triton, case):
    block = Block(case, triton.device)
    x = block.leaves[0]
    y, saved = saved_by(lambda: block(*block.leaves))
    assert {tensor.data_ptr() for tensor in saved if tensor.nbytes >= x.nbytes} == {x.data_ptr()}
    assert_same_gradients(y.mul_(2), 2 * block.stock(*block.leaves), block.leaves)


@both_orders
def test_hooks_may_change_the_saved_tensors_layout(triton, case):
    def unpack(tensor):
        if tensor.dim() == 4:
            return arrange(tensor, "nhwc_slice")
        return torch.stack([tensor, tensor], -1)[..., 0]

    block = Block(case, triton.device)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
        y = block(*block.leaves)
    assert_same_gradients(y, block.stock(*block.leaves), block.leaves)
    triton.assert_ran(*KERNEL_LOG)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(triton, use_reentrant):
    block = Block(LAST, triton.device)
    checkpoint(block, *block.leaves, use_reentrant=use_reentrant).square().sum().backward()
    expected = torch.autograd.grad(block.stock(*block.leaves).square().sum(), block.leaves)
    torch.testing.assert_close([leaf.grad for leaf in block.leaves], list(expected))
    assert {call.backend for call in triton.calls} == {"triton"}


@pytest.mark.parametrize(
    "case", [FIRST, LAST, LAST._replace(last="silu")], ids=["first", "mask", "recomputed"]
)
def test_second_derivatives(triton, case):
    block = Block(case, triton.device)
    assert torch.autograd.gradgradcheck(block, block.leaves, fast_mode=True)


@both_orders
def test_a_gradient_penalty_sends_gradients_through_every_token(triton, case):
    block = Block(case, triton.device)

    def loss(function):
        y = function(*block.leaves)
        grads = torch.autograd.grad(y.sin().sum(), block.leaves, create_graph=True)
        return y.square().sum() + sum(grad.square().sum() for grad in grads)

    assert_same_gradients(loss(block), loss(block.stock), block.leaves)


@both_orders
def test_batched_gradients(triton, case):
    block = Block(case, triton.device)
    y, expected = block(*block.leaves), block.stock(*block.leaves)
    assert_same_gradients(y, expected, block.leaves, grad_shape=(3, *SHAPE), is_grads_batched=True)


# Only in float32 arithmetic do the sums drop padding with predicated instructions.
HALF = SqueezeExciteCase((7, 40, 7, 7), torch.bfloat16, first="silu", residual="nchw")


@pytest.mark.parametrize("case", [FIRST, LAST, HALF], ids=["first", "last", "half"])
def test_nan_stays_in_its_channel_although_vectors_span_planes(triton, case):
    block = Block(case, triton.device)
    with torch.no_grad():
        block.leaves[0][1, 1, 0, 0] = torch.nan
    x, weight, bias, _, *residual = block.leaves
    options = dict(first=case.first, last=case.last, residual=next(iter(residual), None), scale=block.scale)
    y, means = both_halves(checked_norm(x, *block.running, weight, bias), torch.sigmoid, **options)
    grad_input, _, _ = torch.autograd.grad(y, (x, weight, bias), torch.ones_like(y))
    for tensor in (y, means, grad_input):
        assert tensor[:, 1].isnan().all() and tensor[:, [0, 2, 3]].isfinite().all()


def test_the_planes_moments_are_accurate(triton):
    """Channel 0 is far from zero, channel 1 is constant, and channel 2 starts with an outlier."""
    x = random((2, 4, 45, 45), device=triton.device, mean=0, std=0.1)
    x[:, 0] += 1000
    x[:, 1] = 100.1
    x[0, 2, 0, 0] = 1e4
    mean, var, weight, bias = random((4, 4), device=triton.device).abs()
    arguments = [array(tensor) for tensor in (mean, var, weight, bias)]
    expected = reference.squeeze_excite(array(x), 1.0, *arguments, training=True, momentum=MOMENTUM, eps=EPS)
    means = squeeze(checked_norm(x, mean, var, weight, bias), None, 0.0).means
    np.testing.assert_allclose(array(var), expected.running_var, rtol=1e-5)
    np.testing.assert_allclose(array(mean), expected.running_mean, rtol=1e-6)
    assert means[:, 1].flatten().tolist() == [bias[1].item()] * 2
    assert_matches(means[:, 1:], expected.means[:, 1:])
    # Near 1000, float32 values are 6e-5 apart, and the channel's mean has to be one of them.
    np.testing.assert_allclose(array(means[:, 0]), expected.means[:, 0], atol=1.2e-4 / 0.1 * weight[0].item())


@both_orders
def test_statistics_and_gradients_span_processes(triton, case, monkeypatch):
    """This process has two of five images. The other's part of each collective comes from the reference."""
    whole = case._replace(shape=(5, *SHAPE[1:])).tensors(triton.device)
    whole["input"][2:] += 4
    grad, grad_means = (random(whole[name].shape, case.dtype, triton.device) for name in ("input", "gate"))
    before = {name: array(tensor) for name, tensor in whole.items()}
    expected = reference.squeeze_excite(**before, momentum=0.25, **case.options)

    def gradients_from(images):
        is_in = np.isin(np.arange(5), images)[:, None, None, None]
        grads = array(grad) * is_in, array(grad_means) * is_in
        return reference.squeeze_excite_backward(*grads, **before, **case.options)

    collectives = []

    def all_gather(peers, gathered, local):
        collectives.append(("all_gather", local.shape))
        var, mean = torch.var_mean(whole["input"][2:], (0, 2, 3), correction=0)
        gathered.copy_(torch.stack([torch.stack([torch.full_like(mean, 27), mean, var * 27]), local]))

    def all_reduce(peers, means):
        collectives.append(("all_reduce", means.shape))
        remote = gradients_from([2, 3, 4])
        means += torch.from_numpy(np.stack([remote.bias, remote.weight]) / 45).to(means)

    monkeypatch.setattr(Peers, "all_gather", all_gather)
    monkeypatch.setattr(Peers, "all_reduce", all_reduce)
    own = {name: (tensor[:2] if tensor.dim() == 4 else tensor).clone() for name, tensor in whole.items()}
    x, gate, weight, bias = leaves = [
        own[name].requires_grad_() for name in ("input", "gate", "weight", "bias")
    ]
    counter = torch.tensor(3, device=x.device)
    running = Running(own["running_mean"], own["running_var"], counter, momentum=None)
    norm = sync.check(x, eager_signature(x), Affine(weight, bias), running, EPS, Peers(group=None, size=2))
    options = dict(first=case.first, last=case.last, residual=own.get("residual"), scale=own.get("scale"))
    y, means = both_halves(norm, gate, **options)
    grads = torch.autograd.grad((y, means), leaves, (grad[:2], grad_means[:2]))

    triton.assert_ran(*KERNEL_LOG)
    assert (collectives, counter.item()) == ([("all_gather", (3, 4)), ("all_reduce", (2, 4))], 4)
    joined, local = gradients_from(range(5)), gradients_from([0, 1])
    results = y, means, running.mean, running.var, *grads
    wanted = expected.output[:2], expected.means[:2], *expected[2:], joined.input[:2], joined.gate[:2]
    for tensor, values in zip(results, (*wanted, local.weight, local.bias), strict=True):
        assert_matches(tensor, values)


@pytest.mark.parametrize("activation_first", [True, False])
def test_a_second_backward_pass_makes_the_collectives_of_separate_ops(activation_first, monkeypatch):
    """Other processes may have no kernels. Here the one other process has the same data as this one."""
    shapes = []

    def all_reduce(sums, group):
        shapes[-1].append(sums.shape)
        sums *= 2

    monkeypatch.setattr(torch.distributed, "all_reduce", all_reduce)
    monkeypatch.setattr(Peers, "all_gather", lambda peers, gathered, local: gathered.copy_(local))
    monkeypatch.setattr(layers, "peers_of", lambda group: Peers(group, size=2))
    x = random(SHAPE, torch.float64, targets.DEVICE).requires_grad_()
    results, first_ops = [], []
    for backend in ("triton", "torch"):
        shapes.append([])
        layer = gpu_nn2d.SyncBatchNorm(SHAPE[1], momentum=None).to(x)
        with targets.activate(backend) as target:
            y = layer(x, activation="silu", activation_first=activation_first, excite=torch.sigmoid)
            (grad,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
            results.append(torch.autograd.grad((y + grad).square().sum(), (x, *layer.parameters())))
        first_ops.append(target.calls[0].op)
    assert first_ops == ["squeeze", "batch_norm"]
    assert shapes[0] == shapes[1] != []
    torch.testing.assert_close(*results)


def test_misuse_raises(triton):
    tensors = FIRST.tensors(triton.device)
    gate = tensors.pop("gate")
    with pytest.raises(ValueError, match="before the gate or after it, but not both"):
        both_halves(checked_norm(**tensors), gate, first="silu", last="relu")
    squeezed = squeeze(checked_norm(**tensors), "silu", 0.0)
    excite(squeezed, gate, Epilogue())
    with pytest.raises(RuntimeError, match="only once"):
        excite(squeezed, gate, Epilogue())
