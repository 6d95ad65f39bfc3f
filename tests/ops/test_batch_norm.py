import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn

import gpu_nn2d
from gpu_nn2d import functional, reference
from tests.support import targets, torchscript
from tests.support.checks import ACTIVATIONS, BatchNormCase
from tests.support.tensors import DTYPES, LAYOUTS, array, assert_matches, name_of, random, saved_by

DENSE = ("nchw", "nhwc")


def pair(target, channels=5, **options):
    """Our layer on the target, and stock's in float64 on the CPU, in the same state."""
    stock = nn.BatchNorm2d(channels, **options)
    with torch.no_grad():
        for tensor in (stock.weight, stock.bias, stock.running_mean, stock.running_var):
            if tensor is not None:
                tensor.uniform_(0.5, 2)
    return gpu_nn2d.convert(copy.deepcopy(stock)).to(target.device), stock.double()


def assert_same_state(ours, stock):
    assert ours.state_dict().keys() == stock.state_dict().keys()
    for name, tensor in ours.state_dict().items():
        if tensor.is_floating_point():
            assert_matches(tensor, array(stock.state_dict()[name]))
        else:
            assert tensor.item() == stock.state_dict()[name].item()


# Every activation meets every dtype. Layout, mode and residual rotate, so that all pairs occur.
VALUE_CASES = [
    BatchNormCase(
        [(3, 5, 7, 7), (2, 16, 4, 6)][(a // 2 + d // 2) % 2],
        dtype,
        layout=DENSE[(a + d) % 2],
        training=(a + d // 2) % 2 == 0,
        activation=activation,
        residual=DENSE[(a + d) % 2] if (a // 2 + d) % 2 else None,
    )
    for (a, activation), (d, dtype) in itertools.product(enumerate(ACTIVATIONS), enumerate(DTYPES))
]
STRIDE_CASES = [
    BatchNormCase((2, 8, 4, 6), layout=x, residual=residual, grad_layout=grad, activation="relu")
    for x, residual, grad in itertools.product(DENSE, repeat=3)
] + [
    BatchNormCase((2, 6, 5, 3), layout=x, residual=other, grad_layout=other, activation="silu")
    for layout in (*LAYOUTS[2:], "expanded")
    for x, other in [("nchw", layout), ("nhwc", layout), (layout, "nchw")]
    if x != "expanded"
]
OPTION_CASES = [
    *(
        BatchNormCase((3, 4, 2, 5), parameters=parameters, training=training, activation="silu")
        for parameters in ("weight", "bias", "")
        for training in (True, False)
    ),
    *(
        BatchNormCase((3, 8, 2, 4), frozen=frozen, training=training, activation=activation, residual="nchw")
        for frozen in ("input", "weight bias", "input weight bias", "residual", "input weight residual")
        for training, activation in [(True, "relu"), (False, "relu"), (False, None), (True, "gelu")]
    ),
    BatchNormCase((3, 8, 2, 4), frozen="input weight bias"),
    BatchNormCase((3, 8, 2, 4), frozen="weight bias", training=False, activation="relu"),
    BatchNormCase((3, 5, 3, 3), frozen="weight bias", training=False, activation="relu"),
    BatchNormCase((3, 5, 3, 3), frozen="weight bias", training=False, activation="hardswish"),
    BatchNormCase((4, 6, 3, 3), torch.float16, half_parameters=True),
    BatchNormCase((4, 6, 3, 3), torch.bfloat16, half_parameters=True, training=False),
    BatchNormCase((8, 20, 1, 1), activation="relu", residual="nchw"),
    BatchNormCase((1, 1, 9, 11)),
    BatchNormCase((1, 3, 1, 1), training=False),
]


@pytest.mark.parametrize("case", VALUE_CASES + STRIDE_CASES + OPTION_CASES, ids=str)
def test_matches_the_reference(target, case):
    case.check(target)


@pytest.mark.parametrize("momentum", [0.3, None, 0.0, 1.0])
def test_buffers_follow_stock_over_several_steps(target, momentum):
    ours, stock = pair(target, momentum=momentum)
    for step in range(3):
        x = random((3, 5, 4, 3), device=target.device, mean=step)
        assert_matches(ours(x), array(stock(x.cpu().double())))
        assert_same_state(ours, stock)
    assert_matches(ours.eval()(x), array(stock.eval()(x.cpu().double())))
    assert_same_state(ours, stock)
    target.assert_ran(*["batch_norm"] * 4)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "change", ["never tracked", "buffers removed", "tracking switched off", "no counter"]
)
def test_buffers_that_are_absent_or_untracked(target, change, training):
    ours, stock = pair(target, track_running_stats=change != "never tracked", momentum=None)
    for layer in (ours, stock):
        layer.train(training)
        if change == "buffers removed":
            layer.running_mean = layer.running_var = None
        if change == "tracking switched off":
            layer.track_running_stats = False
        if change == "no counter":
            layer.num_batches_tracked = None
    x = random((3, 5, 4, 3), device=target.device)
    assert_matches(ours(x), array(stock(x.cpu().double())))
    assert_same_state(ours, stock)
    target.assert_ran("batch_norm")


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("shape", [(0, 5, 3, 3), (2, 5, 0, 3)], ids=name_of)
def test_empty_batch(target, shape, momentum):
    ours, stock = pair(target, momentum=momentum)
    y = ours(torch.empty(shape, device=target.device, requires_grad=True), activation="relu")
    y.sum().backward()
    assert y.shape == shape
    stock.num_batches_tracked += 1
    assert_same_state(ours, stock)
    assert ours.weight.grad.tolist() == ours.bias.grad.tolist() == [0] * 5


# These cases have each activation in both layouts, and their kernels are compiled already.
@pytest.mark.parametrize("case", [case for case in VALUE_CASES if case.training], ids=str)
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_nan_or_inf_spoils_only_its_channel(target, case, poison):
    tensors = case._tensors(target.device)
    x, weight = tensors["input"], tensors["weight"]
    x[1, 2, 2, 2] = poison
    for name in tensors.keys() - {"running_mean", "running_var"}:
        tensors[name].requires_grad_()
    y = functional.batch_norm(**tensors, training=True, activation=ACTIVATIONS[case.activation])
    y.backward(torch.ones_like(y))
    assert y[:, 2].isnan().all()
    assert not tensors["running_var"][2].isfinite()
    clean = [channel for channel in range(case.shape[1]) if channel != 2]
    for tensor in (y[:, clean], x.grad[:, clean], tensors["running_mean"][clean], weight.grad[clean]):
        assert tensor.isfinite().all()


@pytest.mark.parametrize("layout", DENSE)
def test_accurate_far_from_zero(kernel_target, layout):
    ours, _ = pair(kernel_target, channels=3, momentum=1.0)
    x = random((6, 3, 9, 9), device=kernel_target.device, layout=layout, mean=1000, std=0.1)
    x[:, 1] = 100.1
    y = ours(x)
    expected = reference.batch_norm(
        array(x), [0] * 3, [0] * 3, array(ours.weight), array(ours.bias), True, 1.0
    )
    # The mean's own rounding, 3e-5, is 3e-4 standard deviations, and the weights reach 2.
    np.testing.assert_allclose(array(y), expected.output, atol=1e-3)
    np.testing.assert_allclose(array(ours.running_var), expected.running_var, rtol=1e-4)
    assert (y[:, 1] == ours.bias[1]).all()


@pytest.mark.parametrize("training", [True, False])
def test_the_torch_backend_gives_stocks_bits_far_from_zero(training):
    stock = nn.BatchNorm2d(3).train(training)
    stock.running_mean.fill_(1000)
    ours, x = gpu_nn2d.convert(copy.deepcopy(stock)), random((6, 3, 9, 9), mean=1000, std=0.1)
    with gpu_nn2d.use_backend("torch"):
        torch.testing.assert_close(
            (ours(x), ours.state_dict()), (stock(x), stock.state_dict()), rtol=0, atol=0
        )


@pytest.mark.parametrize("layout", DENSE)
def test_an_outlier_in_first_place_does_not_cost_accuracy(kernel_target, layout):
    ours, stock = pair(kernel_target, channels=2, momentum=1.0)
    x = random((4, 2, 48, 48), device=kernel_target.device, layout=layout, std=0.01)
    x[0, :, 0, 0] = 3000
    ours(x), stock(x.cpu().double())
    assert_same_state(ours, stock)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=DENSE)
@pytest.mark.parametrize("backend", targets.KERNEL_NAMES)
def test_large_flat_planes_with_a_different_border(backend, layout):
    """A blank image after a zero-padded convolution. There are planes enough to fill the small device."""
    x = (1 + torch.rand(1, 24, 1, 1, device=targets.DEVICE)).repeat(1, 1, 128, 512)
    x[:, :, 0] = 0
    with targets.activate(backend, small_device=True, both_orders=False):
        y = functional.batch_norm(x.contiguous(memory_format=layout), None, None, training=True)
    assert_matches(y, reference.batch_norm(array(x), None, None, training=True).output)


def test_two_forwards_then_one_backward(target):
    ours, stock = pair(target)
    inputs = [random((3, 5, 4, 3), mean=mean) for mean in (0, 2)]
    sum(ours(x.to(target.device)).pow(3).sum() for x in inputs).backward()
    sum(stock(x.double()).pow(3).sum() for x in inputs).backward()
    assert_same_state(ours, stock)
    assert_matches(ours.weight.grad, array(stock.weight.grad))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_buffers_update_without_autograd(target, mode):
    ours, stock = pair(target)
    x = random((3, 5, 4, 3))
    with mode():
        y = ours(x.to(target.device))
        assert_matches(y, array(stock(x.double())))
    assert not y.requires_grad
    assert_same_state(ours, stock)
    target.assert_ran("batch_norm")


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_leaves_the_buffers_as_stock_does(target, reentrant):
    from torch.utils.checkpoint import checkpoint

    ours, stock = pair(target)
    x = random((3, 5, 4, 4))
    x_ours, x_stock = x.to(target.device, copy=True).requires_grad_(), x.double().requires_grad_()
    checkpoint(lambda x: ours(x, x, "relu"), x_ours, use_reentrant=reentrant).square().sum().backward()
    checkpoint(lambda x: (stock(x) + x).relu(), x_stock, use_reentrant=reentrant).square().sum().backward()
    assert_same_state(ours, stock)
    assert_matches(x_ours.grad, array(x_stock.grad))
    assert {call.backend for call in target.calls} == {target.name}


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((5, 1, 1), torch.float32),
        ((2, 3, 5, 4, 3), torch.float32),
        ((3, 5, 4, 3), torch.float64),
        ((), torch.int64),
    ],
    ids=name_of,
)
def test_a_residual_of_another_shape_or_dtype_gives_the_unfused_result(target, shape, dtype):
    ours, _ = pair(target)
    x, residual = random((3, 5, 4, 3), device=target.device), random(shape, dtype, target.device)
    torch.testing.assert_close(
        ours(x, residual, "silu"), nn.functional.silu(ours(x) + residual), rtol=0, atol=0
    )
    target.assert_ran("batch_norm", "batch_norm")


def test_leaky_relu_by_name_has_the_default_slope(target):
    ours, stock = pair(target)
    x = random((3, 5, 4, 3))
    expected = nn.functional.leaky_relu(stock(x.double()))
    assert_matches(ours(x.to(target.device), activation="leaky_relu"), array(expected))


# The derivatives are the same torch ops on both backends, and the kernels only supply what forward keeps:
# with no activation, with a mask, or with an activation to recompute. Triton compiles each activation anew.
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("kernel_target", "activation"),
    [("cupy", activation) for activation in ACTIVATIONS]
    + [
        ("triton", activation) for activation in (ACTIVATIONS if targets.THOROUGH else (None, "relu", "gelu"))
    ],
    indirect=["kernel_target"],
)
def test_second_derivatives_match_stock(kernel_target, activation, training):
    ours, stock = pair(kernel_target, channels=8)
    ours.double().train(training), stock.train(training)
    layout = "nhwc" if training else "nchw"
    stock_activation = ACTIVATIONS[activation] or nn.Identity()
    if isinstance(stock_activation, str):
        stock_activation = getattr(nn.functional, activation)
    values = [random((2, 8, 2, 4), torch.float64, layout=layout) for _ in range(2)]

    def penalty_gradients(layer, function, device):
        x, residual = (value.to(device, copy=True).requires_grad_() for value in values)
        leaves = x, residual, layer.weight, layer.bias
        first = torch.autograd.grad(function(x, residual).sin().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in first), leaves)

    actual = penalty_gradients(ours, lambda x, r: ours(x, r, ACTIVATIONS[activation]), kernel_target.device)
    expected = penalty_gradients(stock, lambda x, r: stock_activation(stock(x) + r), "cpu")
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9, check_device=False)


def test_a_frozen_layer_differentiates_twice_without_its_input(kernel_target):
    ours, _ = pair(kernel_target, channels=8)
    ours.double().eval().requires_grad_(False)
    x = random((1, 8, 2, 4), torch.float64, kernel_target.device).requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: ours(x, activation="relu"), x, fast_mode=True)
    _, saved = saved_by(lambda: ours(x, activation="relu"))
    assert all(tensor.shape != x.shape for tensor in saved)


@pytest.mark.parametrize("layout", DENSE)
def test_keeps_only_the_input_and_one_bit_per_element(kernel_target, layout):
    ours, _ = pair(kernel_target, channels=16)
    x, residual = (random((4, 16, 8, 8), device=kernel_target.device, layout=layout) for _ in range(2))
    for arguments, mask_bytes in [((None, "silu"), []), ((residual, "relu"), [x.numel() // 8])]:
        _, saved = saved_by(lambda: ours(x, *arguments))  # noqa: B023
        assert [tensor.data_ptr() for tensor in saved if tensor.dim() == 4] == [x.data_ptr()]
        assert [tensor.numel() for tensor in saved if tensor.dtype == torch.uint8] == mask_bytes


@pytest.mark.parametrize("shape", [(4, 16, 4, 4), (3, 5, 3, 3)], ids=name_of)
def test_saved_tensors_may_come_back_in_another_layout(kernel_target, shape):
    ours, _ = pair(kernel_target, channels=shape[1])
    x = random(shape, device=kernel_target.device, layout="nhwc").requires_grad_()
    (expected,) = torch.autograd.grad(ours(x, x, "relu").square().sum(), x)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
        y = ours(x, x, "relu")
    torch.testing.assert_close(torch.autograd.grad(y.square().sum(), x)[0], expected)


@pytest.mark.parametrize("layout", DENSE)
def test_a_small_layer_takes_one_launch_each_way(kernel_target, layout):
    ours, _ = pair(kernel_target, channels=24)
    x = random((8, 24, 7, 7), device=kernel_target.device, layout=layout).requires_grad_()
    y = ours(x, x, "relu")
    assert len(kernel_target.launches) == 1
    y.backward(torch.ones_like(y))
    assert len(kernel_target.launches) == 2


def test_strided_buffers_run_on_torch_ops(target):
    mean, var = torch.zeros(10, device=target.device), torch.ones(10, device=target.device)
    x = random((3, 5, 2, 2), device=target.device)
    expected = nn.functional.batch_norm(x, None, None, training=True)
    torch.testing.assert_close(functional.batch_norm(x, mean[::2], var[::2], training=True), expected)
    assert [call.backend for call in target.calls] == ["torch"]


def test_zero_eps_in_eval_follows_the_installed_torch(target):
    ours, stock = pair(target, eps=0.0)
    x = random((2, 5, 2, 2))
    try:
        expected = stock.eval()(x.double())
    except ValueError:
        with pytest.raises(ValueError, match="eps"):
            ours.eval()(x.to(target.device))
    else:
        assert_matches(ours.eval()(x.to(target.device)), array(expected))


def _set(layer, **attributes):
    for name, value in attributes.items():
        setattr(layer, name, value)
    return layer


BAD_CALLS = {
    "3D": (ValueError, "expected 4D", lambda bn, x: bn(x[0])),
    "5D": (ValueError, "expected 4D", lambda bn, x: bn(x[None])),
    "not a tensor": (TypeError, "input must be a Tensor", lambda bn, x: bn(x.tolist())),
    "one value per channel": (ValueError, "more than 1 value", lambda bn, x: bn(x[:1, :, :1, :1])),
    "zero eps": (ValueError, "eps", lambda bn, x: _set(bn, eps=0.0)(x)),
    "text eps": (TypeError, "eps", lambda bn, x: _set(bn, eps="1e-5")(x)),
    "text momentum": (TypeError, "momentum", lambda bn, x: _set(bn, momentum="0.1")(x)),
    "channel count": (RuntimeError, "running_mean should contain 4", lambda bn, x: bn(x[:, :4])),
    "integer input": (RuntimeError, "Long|dtype|type", lambda bn, x: bn(x.long())),
    "float64 input": (RuntimeError, "dtype|type", lambda bn, x: bn(x.double())),
    "input device": (RuntimeError, "running_mean is on", lambda bn, x: bn(x.to("meta"))),
    "residual shape": (RuntimeError, "residual of shape", lambda bn, x: bn(x, x[:2])),
    "residual device": (RuntimeError, "residual is on meta", lambda bn, x: bn(x, x.to("meta"))),
    "residual type": (TypeError, "residual must be a Tensor", lambda bn, x: bn(x, "relu")),
    "activation name": (ValueError, "activation must be", lambda bn, x: bn(x, activation="tanh")),
    "activation module": (TypeError, "activation must be", lambda bn, x: bn(x, activation=nn.Tanh())),
    "short weight": (
        RuntimeError,
        "weight should contain 5",
        lambda bn, x: functional.batch_norm(x, bn.running_mean, bn.running_var, bn.weight[:4], training=True),
    ),
    "one buffer": (
        ValueError,
        "both be None",
        lambda bn, x: functional.batch_norm(x, bn.running_mean, None, training=True),
    ),
    "eval without buffers": (
        RuntimeError,
        "running_mean must be",
        lambda bn, x: functional.batch_norm(x, None, None),
    ),
    "functional momentum=None": (
        TypeError,
        "momentum",
        lambda bn, x: functional.batch_norm(x, None, None, training=True, momentum=None),
    ),
}


@pytest.mark.parametrize("after_good_calls", [False, True])
@pytest.mark.parametrize("name", BAD_CALLS)
def test_a_bad_call_names_its_cause_and_changes_nothing(target, name, after_good_calls):
    error, message, call = BAD_CALLS[name]
    ours, stock = pair(target)
    x = random((3, 5, 4, 3), device=target.device)
    if after_good_calls:  # of every kind that a bad one resembles
        other, _ = pair(target)
        other(x), other(x, x)
        functional.batch_norm(x, other.running_mean, other.running_var, other.weight, training=True)
        functional.batch_norm(x, None, None, training=True)
        target.launches.clear()
    with pytest.raises(error, match=message):
        call(ours, x)
    assert not target.launches
    assert_same_state(ours, stock)


def test_one_layer_may_run_twice_on_few_values_before_backward(target):
    """With two values per channel, some channel always lies far from zero for its spread."""
    a, b = (random((2, 64, 1, 1), torch.float32, target.device) * 1e-3 + 1 for _ in range(2))
    layer = gpu_nn2d.BatchNorm2d(64).to(target.device)
    (layer(a) * layer(b)).sum().backward()
    assert layer.weight.grad.isfinite().all()
    assert layer.num_batches_tracked == 2


@pytest.mark.parametrize("scripted", [False, True])
def test_a_cumulative_average_may_change_before_an_earlier_calls_backward(target, scripted):
    x = random((2, 3, 4, 4), torch.float64, target.device).requires_grad_()
    layer = gpu_nn2d.BatchNorm2d(3, momentum=None).to(x)
    layer = torchscript.script(layer) if scripted else layer
    versions = layer.running_mean._version, layer.running_var._version
    loss = layer.eval()(x).sum()
    (loss + layer.train()(x).sum()).backward()
    assert (layer.running_mean._version, layer.running_var._version) == versions
    torch.testing.assert_close(layer.running_mean, x.detach().mean((0, 2, 3)))
