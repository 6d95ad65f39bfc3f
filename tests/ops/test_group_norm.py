"""GroupNorm and the instance norms. The backends' lists of variants cover other shapes and dtypes."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

import gpu_nn2d
from gpu_nn2d import functional, reference
from gpu_nn2d._ops.norm import group
from tests.support import targets
from tests.support.group_norm import GroupNormCase as Case
from tests.support.group_norm import is_dense
from tests.support.layers import SHAPE
from tests.support.tensors import array, assert_matches, random, saved_by

CHANNELS = SHAPE[1]
BF16 = torch.bfloat16


def pair(name, *args, device, **kwargs):
    """Our layer and stock's, with the same parameters and buffers, which are not the defaults."""
    stock = getattr(nn, name)(*args, **kwargs).to(device)
    for tensor in stock.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    return gpu_nn2d.convert(copy.deepcopy(stock)), stock


def results(layer, x):
    x = x.detach().requires_grad_()
    y = layer(x)
    grad = torch.linspace(-1, 2, y.numel(), device=y.device).view(y.shape).sin()
    return y, torch.autograd.grad(y, [x, *layer.parameters()], grad), layer.state_dict()


def assert_like_stock(ours, stock, x):
    torch.testing.assert_close(results(ours, x), results(stock, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "case",
    [
        Case(SHAPE, 2, BF16, "nhwc", "silu", keep_layout=True),
        Case(SHAPE, 4, activation="relu", residual="nchw"),
        # The result is NCHW, so backward recomputes ReLU.
        Case(SHAPE, 1, layout="nhwc", activation="relu", residual="nchw"),
        # As in MONAI's UNet, where the float32 slope is the only parameter.
        Case(SHAPE, None, BF16, "nchw", "prelu_shared", "nhwc_slice", parameters="", activation_first=True),
        Case(SHAPE, 2, layout="cropped", grad_layout="transposed"),
        Case(SHAPE, 2, layout="nchw_unaligned", grad_layout="expanded", parameters="bias", frozen="input"),
    ],
    ids=str,
)
def test_matches_the_reference(target, case):
    case.check(target)


@pytest.mark.parametrize("shape", [(3, CHANNELS), (2, CHANNELS, 30), (2, CHANNELS, 1, 3, 2, 5)], ids=str)
def test_group_norm_takes_every_rank(target, shape):
    assert_like_stock(
        *pair("GroupNorm", 2, CHANNELS, device=target.device), random(shape, device=target.device)
    )
    assert target.calls[0] == ("group_norm", target.name, target.calls[0].reason)


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize("plane", [(30,), (5, 6), (2, 3, 5)], ids=str)
def test_instance_norm_in_both_modes(target, plane, batched):
    options = {"affine": True, "track_running_stats": True, "momentum": 0.3}
    ours, stock = pair(f"InstanceNorm{len(plane)}d", CHANNELS, device=target.device, **options)
    for training in (True, True, False):
        x = random((2, CHANNELS, *plane)[not batched :], device=target.device)
        assert_like_stock(ours.train(training), stock.train(training), x)
    assert ours.num_batches_tracked == 0
    assert {call.backend for call in target.calls} == {target.name}


@pytest.mark.parametrize(
    "change",
    [
        {"momentum": None},  # Stock takes it for 0.
        {"track_running_stats": False},  # Stock goes on updating the buffers.
        {"running_mean": None, "running_var": None},
    ],
    ids=str,
)
def test_an_instance_norm_that_is_changed_later(target, change):
    layers = pair("InstanceNorm2d", CHANNELS, affine=True, track_running_stats=True, device=target.device)
    x = random(SHAPE, device=target.device)
    assert_like_stock(*layers, x)
    for layer in layers:
        for name, value in change.items():
            setattr(layer, name, value)
    assert_like_stock(*layers, x)


def test_one_image_takes_a_residual_and_an_activation(target):
    ours, stock = pair("InstanceNorm2d", CHANNELS, affine=True, device=target.device)
    x, residuals = random(SHAPE[1:], device=target.device), random(SHAPE, device=target.device)
    for residual in (residuals[0], residuals):
        torch.testing.assert_close(ours(x, residual, "relu"), F.relu(stock(x) + residual))


def test_data_far_from_zero_and_constant_groups(kernel_target):
    x = random(SHAPE, device=kernel_target.device, mean=1000, std=0.1)
    x[1, :4] = 100.1
    layer, _ = pair("GroupNorm", 2, CHANNELS, device=kernel_target.device)
    y = layer(x)
    assert torch.equal(y[1, :4], layer.bias[:4, None, None].expand(-1, *SHAPE[2:]))
    # The mean is rounded to float32, which moves it by up to 3e-5, or 3e-4 standard deviations.
    expected = reference.group_norm(array(x), 2, array(layer.weight), array(layer.bias))
    assert abs(array(y) - expected).max() < 3e-4 * layer.weight.max() + 1e-5


@pytest.mark.parametrize("backend", targets.KERNEL_NAMES)
def test_large_flat_planes_with_a_different_border(backend):
    """A blank image after a zero-padded convolution. There are planes enough to fill the small device."""
    x = (1 + torch.rand(1, 24, 1, 1, device=targets.DEVICE)).repeat(1, 1, 128, 512)
    x[:, :, 0] = 0
    with targets.activate(backend, small_device=True, both_orders=False):
        y = functional.instance_norm(x)
    assert_matches(y, reference.instance_norm(array(x)).output)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_nan_and_inf_spoil_only_their_group_of_their_image(target, value):
    x = random(SHAPE, device=target.device)
    x[0, 3, -1, -1] = value
    spoilt = torch.zeros_like(x, dtype=torch.bool)
    spoilt[0, :4] = True
    y, (grad_input, *_), _ = results(pair("GroupNorm", 2, CHANNELS, device=target.device)[0], x)
    assert torch.equal(y.isnan(), spoilt)
    assert torch.equal(grad_input.isnan(), spoilt)


def test_autocast_gives_float32_with_no_float32_copy_of_the_input(kernel_target):
    Case(SHAPE, 2, BF16, "nhwc", "silu", widen=True).check(kernel_target)
    layer = gpu_nn2d.GroupNorm(2, CHANNELS).to(kernel_target.device)
    x = random(SHAPE, BF16, kernel_target.device, "nhwc").requires_grad_()
    with kernel_target.autocast():
        y, saved = saved_by(lambda: layer(x, activation="silu"))
        layer.keep_dtype = layer.keep_layout = True
        kept = layer(x, activation="silu")
    assert [tensor.data_ptr() for tensor in saved if tensor.shape == x.shape] == [x.data_ptr()]
    assert kept.dtype == BF16 and is_dense(kept, "nhwc")
    assert_matches(kept, array(y))


def test_autocast_widens_half_parameters_for_float32_input(kernel_target):
    layer, stock = pair("GroupNorm", 2, CHANNELS, dtype=BF16, device=kernel_target.device)
    x = random(SHAPE, device=kernel_target.device)
    with kernel_target.autocast():
        y = layer(x)
    y.sin().sum().backward()
    kernel_target.assert_ran("group_norm", "group_norm_backward")
    expected = stock.float()(x)
    expected.sin().sum().backward()
    assert_matches(y, array(expected))
    assert layer.weight.grad.dtype == BF16
    assert_matches(layer.weight.grad, array(stock.weight.grad))


@pytest.mark.parametrize("name", ["GroupNorm", "InstanceNorm2d"])
def test_the_installed_torch_is_asked_which_layout_it_gives(name):
    arguments = (2, CHANNELS) if name == "GroupNorm" else (CHANNELS,)
    keeps = not getattr(nn, name)(*arguments)(random(SHAPE, layout="nhwc")).is_contiguous()
    assert group.stock_keeps_layout(torch.device("cpu"), name != "GroupNorm") == keeps


def test_a_transposed_sequence_is_read_in_place_and_may_keep_its_strides(kernel_target):
    """As in the attention blocks of diffusion models."""
    for keep_layout in (False, True):
        Case((2, CHANNELS, 30), 2, layout="nhwc", keep_layout=keep_layout).check(kernel_target)


@pytest.mark.parametrize("training", [True, False])
def test_two_derivatives_through_the_epilogue(kernel_target, training):
    x, residual = (random(SHAPE, torch.float64, kernel_target.device).requires_grad_() for _ in range(2))
    weight, bias, mean = (random([CHANNELS], torch.float64, x.device).requires_grad_() for _ in range(3))
    mean, var = mean.detach(), mean.detach().abs() + 1

    def call(x, residual, weight, bias):
        epilogue = {"residual": residual, "activation": "silu"}
        if training:
            return functional.group_norm(x, 2, weight, bias, **epilogue)
        return functional.instance_norm(x, mean, var, weight, bias, use_input_stats=False, **epilogue)

    assert torch.autograd.gradcheck(
        call, (x, residual, weight, bias), fast_mode=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(call, (x, residual, weight, bias), fast_mode=True)
    assert kernel_target.calls[0].backend == kernel_target.name


BAD_CALLS = {
    "one dimension": lambda home, x, ones: home.group_norm(x.flatten(), 2),
    "groups do not divide": lambda home, x, ones: home.group_norm(x, 3),
    "negative groups": lambda home, x, ones: home.group_norm(x, -2),
    "no groups": lambda home, x, ones: home.group_norm(x, 0),
    "groups as a float": lambda home, x, ones: home.group_norm(x, 2.0),
    "groups as None": lambda home, x, ones: home.group_norm(x, None),
    "short weight": lambda home, x, ones: home.group_norm(x, 2, ones[1:]),
    "bias as a matrix": lambda home, x, ones: home.group_norm(x, 2, ones, ones.view(2, -1)),
    "weight as a list": lambda home, x, ones: home.group_norm(x, 2, ones.tolist()),
    "weight of another dtype": lambda home, x, ones: home.group_norm(x, 2, ones.double()),
    "eps as text": lambda home, x, ones: home.group_norm(x, 2, eps="1e-5"),
    "one value": lambda home, x, ones: home.group_norm(x[:1, :, :1, :1], CHANNELS),
    "one pixel": lambda home, x, ones: home.instance_norm(x[:, :, :1, :1], ones, ones),
    "no statistics in eval": lambda home, x, ones: home.instance_norm(x, use_input_stats=False),
    "mean without variance": lambda home, x, ones: home.instance_norm(x, ones),
    "short statistics": lambda home, x, ones: home.instance_norm(x, ones[1:], ones[1:]),
    "short bias": lambda home, x, ones: home.instance_norm(x, ones, ones, ones, ones[1:]),
    "momentum as None": lambda home, x, ones: home.instance_norm(x, ones, ones, momentum=None),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_a_bad_call_raises_what_stock_does_and_changes_nothing(target, name):
    x, ones = random(SHAPE, device=target.device), torch.ones(CHANNELS, device=target.device)
    functional.group_norm(x, 2)  # What has been prepared for it must not serve a bad call.
    target.launches.clear()
    with pytest.raises(Exception) as expected:
        BAD_CALLS[name](F, x, ones.clone())
    with pytest.raises(expected.type):
        BAD_CALLS[name](functional, x, ones)
    assert not target.launches
    assert (ones == 1).all()


def test_a_bad_epilogue_leaves_the_running_statistics_alone(target):
    layer = gpu_nn2d.InstanceNorm2d(CHANNELS, track_running_stats=True).to(target.device)
    x = random(SHAPE, device=target.device)
    with pytest.raises(RuntimeError, match="residual of shape"):
        layer(x, residual=x[:, 1:])
    with pytest.raises(ValueError, match="activation must be"):
        layer(x, activation="swish")
    assert not layer.running_mean.any()


def test_the_wrong_channel_count_matters_only_with_parameters(target):
    x = random(SHAPE, device=target.device)
    with pytest.raises(ValueError, match="num_features"):
        gpu_nn2d.InstanceNorm2d(3, affine=True).to(target.device)(x)
    with pytest.warns(UserWarning, match="^input's size at dim=1 does not match"):
        y = gpu_nn2d.InstanceNorm2d(3)(x)
    assert_matches(y, reference.instance_norm(array(x)).output)


@pytest.mark.parametrize("name", ["GroupNorm", "InstanceNorm2d"])
def test_torchs_per_sample_gradients(target, name):
    arguments = (2, CHANNELS) if name == "GroupNorm" else (CHANNELS,)
    layers, x = pair(name, *arguments, affine=True, device=target.device), random(SHAPE, device=target.device)
    for layer in layers:
        call_for_per_sample_grads(layer, batch_size=len(x))(x).sin().sum().backward()
    torch.testing.assert_close(*([each.grad_sample for each in layer.parameters()] for layer in layers))


def test_an_empty_batch(target):
    layers = pair("GroupNorm", 2, CHANNELS, device=target.device)
    assert_like_stock(*layers, torch.empty(0, *SHAPE[1:], device=target.device))
