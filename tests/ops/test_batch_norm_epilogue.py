"""Batch norm's other arguments: a scale, an activation before the add, PReLU, and the two stages.

Also input of other ranks, and the frozen layers' float32 output. `test_squeeze_excite.py` and
`test_max_pool.py` hold the stages' kernels against their references.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gpu_nn2d
from gpu_nn2d import functional
from perf.audit.traffic import TorchOps
from tests.ops.test_batch_norm import assert_same_state, pair
from tests.support import torchscript
from tests.support.checks import BatchNormCase as Case
from tests.support.targets import activate
from tests.support.tensors import random

SHAPE, ODD = (3, 8, 2, 4), (3, 5, 3, 3)
WIDE = {"training": False, "widen": True}

CASES = [
    Case(SHAPE, torch.bfloat16, "nhwc", activation="relu", residual="nhwc", scale="image"),
    Case(ODD, residual="nchw", scale="batch"),
    Case(ODD, training=False, activation="relu", scale="image", frozen="weight bias"),
    Case(ODD, activation="silu", residual="nchw_slice", scale="image", activation_first=True),
    Case(
        SHAPE, training=False, activation="relu", residual="nchw", activation_first=True, frozen="weight bias"
    ),
    Case(ODD, activation="gelu", residual="nchw", activation_first=True, frozen="input weight bias"),
    Case(SHAPE, torch.float16, "nhwc", activation="prelu", residual="nhwc"),
    Case(ODD, activation="prelu_shared", scale="image", activation_first=True),
    Case(ODD, training=False, activation="prelu", frozen="input weight bias"),
    Case(SHAPE, torch.bfloat16, "nhwc", activation="relu", residual="nhwc", **WIDE),
    Case(ODD, torch.float16, activation="prelu", scale="image", **WIDE),
    Case((9, 5), activation="relu", residual="nchw", scale="image"),
    Case((3, 5, 9), activation="relu", residual="nchw_slice"),
    Case((3, 5, 9), layout="transposed", grad_layout="transposed"),
    Case((3, 8, 2, 2, 2), layout="nhwc", activation="relu", residual="nchw"),
    Case((3, 5, 1, 3, 3), layout="cropped", grad_layout="nhwc"),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_the_reference(target, case):
    case.check(target)


def by_definition(
    z, residual=None, activation=None, scale=None, activation_first=False, excite=None, pool=None
):
    activate = activation or nn.Identity()
    z = activate(z) if activation_first else z
    z = z if excite is None else z * excite(z.mean(tuple(range(2, z.dim())), keepdim=True))
    z = z if scale is None else z * scale
    z = z if residual is None else z + residual
    z = z if activation_first else activate(z)
    return z if pool is None else pool(z)


def noise(x, shape=(-1, 1, 1, 1)):
    return torch.tensor([2.0, 0.0, -1.5]).to(x).view(shape)


# The keyword arguments for an input x. The kernels take the first five whole.
OPTIONS = {
    "drop path": lambda x: dict(scale=noise(x), residual=x, activation=nn.ReLU()),
    "prelu first": lambda x: dict(
        scale=noise(x), residual=x, activation=nn.PReLU(4).to(x), activation_first=True
    ),
    "one slope": lambda x: dict(scale=noise(x), residual=x, activation=nn.PReLU().to(x)),
    "gate": lambda x: dict(excite=torch.sigmoid, activation=nn.SiLU(), activation_first=True),
    "stem": lambda x: dict(activation=nn.ReLU(), pool=nn.MaxPool2d(3, 2, 1)),
    "scale that trains": lambda x: dict(scale=x.mean((1, 2, 3), keepdim=True), activation=nn.SiLU()),
    "scale along a row": lambda x: dict(scale=noise(x, (-1,)).repeat(2)),
    "gate with such a scale": lambda x: dict(excite=torch.sigmoid, scale=x, activation=nn.ReLU()),
    "gate of another shape": lambda x: dict(excite=lambda means: means.sum(1, keepdim=True), residual=x),
    "gate and pool": lambda x: dict(excite=torch.sigmoid, pool=nn.MaxPool2d(2)),
    "pool after an add": lambda x: dict(residual=x, activation=nn.ReLU(), pool=nn.MaxPool2d(2)),
    "another window": lambda x: dict(activation=nn.ReLU(), pool=nn.MaxPool2d((3, 2), 1)),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_values_and_two_derivatives_are_those_of_the_separate_ops(target, name):
    values = random((3, 4, 5, 6), torch.float64, target.device)
    ours, stock = (layer.to(values) for layer in pair(target, channels=4))

    def results(layer, call):
        x = values.clone().requires_grad_()
        options = OPTIONS[name](x)
        leaves = [x, *layer.parameters(), *options.get("activation", nn.Identity()).parameters()]
        y = call(x, options)
        first = torch.autograd.grad(y.sin().sum(), leaves, retain_graph=True)
        again = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True)
        second = torch.autograd.grad(sum(grad.square().sum() for grad in again), leaves)
        return y, first, again, second, layer.state_dict()

    actual = results(ours, lambda x, options: ours(x, **options))
    assert target.calls[0].backend == target.name
    torch.testing.assert_close(actual, results(stock, lambda x, options: by_definition(stock(x), **options)))


@pytest.mark.parametrize("name", list(OPTIONS)[:5])
def test_the_functions_and_torch_compile_take_them_too(name):
    with activate("triton") as target:
        x = random((3, 4, 5, 6), torch.float64, target.device)
        layer, options = pair(target, channels=4)[0].to(x).eval(), OPTIONS[name](x)
        tensors = x, layer.running_mean, layer.running_var, layer.weight, layer.bias
        expected = by_definition(F.batch_norm(*tensors), **options)
        for function in (functional.batch_norm, functional.frozen_batch_norm):
            torch.testing.assert_close(function(*tensors, **options), expected)
            compiled = torch.compile(function, fullgraph=True, backend="eager")
            torch.testing.assert_close(compiled(*tensors, **options), expected)
        torch.testing.assert_close(
            torch.compile(layer, fullgraph=True, backend="eager")(x, **options), expected
        )
        assert {call.backend for call in target.calls} == {"triton"}
    torch.compiler.reset()


def test_torchscript_takes_the_elementwise_ones():
    x = random(ODD)
    options = dict(residual=x, scale=noise(x), activation_first=True)
    actual = torchscript.script(gpu_nn2d.BatchNorm2d(5))(x, activation="mish", **options)
    torch.testing.assert_close(actual, by_definition(nn.BatchNorm2d(5)(x), activation=nn.Mish(), **options))


@pytest.mark.parametrize("keep_dtype", [False, True])
@pytest.mark.parametrize(
    ("dtype", "vector_dtype", "trains"),
    [
        (torch.float16, torch.float32, True),
        (torch.float32, torch.float64, False),
        (torch.float32, torch.float16, False),
    ],
)
def test_a_frozen_norm_has_the_dtype_of_its_formula(target, dtype, vector_dtype, trains, keep_dtype):
    x = random(ODD, dtype, target.device)
    mean, var, weight, bias = random((4, 5), vector_dtype, target.device).abs()
    weight.requires_grad_(trains)
    y = functional.frozen_batch_norm(x, mean, var, weight, bias, keep_dtype=keep_dtype)
    assert y.dtype == (dtype if keep_dtype else torch.promote_types(dtype, vector_dtype))
    exact = F.batch_norm(*(tensor.double() for tensor in (x, mean, var, weight, bias)))
    torch.testing.assert_close(y.half(), exact.half(), rtol=5e-3, atol=5e-3 * exact.abs().max().item())
    assert y.requires_grad == trains


def test_a_frozen_norm_takes_vectors_of_any_shape(target):
    x, vectors = random(ODD, device=target.device), random((4, 5), device=target.device).abs()
    shaped = (vector.view(1, -1, 1, 1) for vector in vectors)
    torch.testing.assert_close(functional.frozen_batch_norm(x, *shaped), F.batch_norm(x, *vectors))


@pytest.mark.parametrize("name", ["batch_norm", "frozen_batch_norm"])
def test_fx_traces_the_functions(name):
    pool = nn.MaxPool2d(2)

    def call(x, mean, var):
        return getattr(functional, name)(x, mean, var, excite=torch.sigmoid, activation="mish", pool=pool)

    inputs = random(ODD), *random((2, 5)).abs()
    with gpu_nn2d.use_backend("torch"):
        torch.testing.assert_close(torch.fx.symbolic_trace(call)(*inputs), call(*inputs))


def test_autocast_does_not_narrow_prelu(target):
    (ours, _), prelu = pair(target), nn.PReLU(5).to(target.device)
    x = random(ODD, device=target.device)
    with target.autocast():
        y = ours(x, activation=prelu)
    torch.testing.assert_close(y, prelu(ours(x)))


def test_a_transposed_sequence_in_bfloat16_keeps_its_strides_and_is_not_copied(target):
    x = random((3, 8, 9), torch.bfloat16, target.device, "nhwc").requires_grad_()
    layer = gpu_nn2d.BatchNorm1d(8).to(target.device)
    with TorchOps() as seen:
        y = layer(x, x, "relu")
    assert y.stride() == x.stride()
    assert target.name == "torch" or not seen.ops
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
        offloaded = layer(x, x, "relu")
    plain = layer(x.contiguous(), x, "relu")
    grad = random(x.shape, x.dtype, target.device)
    expected = plain, *torch.autograd.grad(plain, x, grad)
    for output, create_graph in [(y, False), (offloaded, False), (y, True)]:
        gradients = torch.autograd.grad(output, x, grad, retain_graph=True, create_graph=create_graph)
        torch.testing.assert_close((output, *gradients), expected, rtol=0.02, atol=0.02)


def test_a_gate_of_another_rank_is_refused(target):
    with pytest.raises(ValueError, match=r"excite must return a gate like its \(3, 5, 1, 1\) input"):
        pair(target)[0](random(ODD, device=target.device), excite=lambda means: means.flatten(1))


BAD_CALLS = {
    "scale type": (TypeError, "scale must be a Tensor", lambda x: dict(scale=0.5)),
    "scale shape": (RuntimeError, "scale of shape", lambda x: dict(scale=x[:2, :1, :1, :1])),
    "scale device": (RuntimeError, "scale is on meta", lambda x: dict(scale=noise(x).to("meta"))),
    "prelu by name": (ValueError, "activation must be", lambda x: dict(activation="prelu")),
    "slope count": (RuntimeError, "one for each channel", lambda x: dict(activation=nn.PReLU(3).to(x))),
    "slope device": (RuntimeError, "weight is on meta", lambda x: dict(activation=nn.PReLU(device="meta"))),
    "excite type": (TypeError, "excite must be a function", lambda x: dict(excite=x)),
    "residual after a gate": (RuntimeError, "residual of", lambda x: dict(excite=abs, residual=x[:2])),
    "pool type": (TypeError, "pool must be an instance", lambda x: dict(pool=nn.AvgPool2d(2))),
    "pool indices": (ValueError, "return_indices", lambda x: dict(pool=nn.MaxPool2d(2, return_indices=True))),
    "pool size": (RuntimeError, "too small", lambda x: dict(activation="relu", pool=nn.MaxPool2d(4))),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_a_bad_call_names_its_cause_and_changes_nothing(target, name):
    error, message, options = BAD_CALLS[name]
    ours, stock = pair(target)
    x = random(ODD, device=target.device)
    with pytest.raises(error, match=message):
        ours(x, **options(x))
    assert not target.launches
    assert_same_state(ours, stock)
