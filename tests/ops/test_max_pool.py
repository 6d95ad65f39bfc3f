"""Batch norm, ReLU and max-pool as one op. `tests/triton_kernels/cases.py` has its layouts and dtypes.

Each kernel variant takes seconds to compile, so the tests of autograd all use one of those cases.
"""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from gpu_nn2d import functional, reference
from gpu_nn2d._norm_arguments import Affine, PoolWindow, Running
from gpu_nn2d._ops.max_pool import relu_max_pool
from gpu_nn2d._ops.max_pool.window import pooled_shape, unpool
from gpu_nn2d._ops.norm import sync
from gpu_nn2d._ops.norm.peers import Peers
from gpu_nn2d._schedule import signature_of
from tests.support import targets
from tests.support.max_pool import (
    EPS,
    GOOGLENET,
    MOMENTUM,
    RESNET,
    SMALL_CASE,
    VGG,
    fused,
    pool_options,
    reference_results,
)
from tests.support.tensors import arrange, array, assert_matches, name_of, random, saved_by

WINDOWS = [PoolWindow(*fields) for fields in itertools.product((2, 3), (0, 1), (False, True))]
_AXES = (0, 2, 3)


@pytest.fixture
def triton():
    with targets.activate("triton", small_device=True) as target:
        yield target


def ties_and_specials(shape, specials=(torch.nan, torch.nan, torch.inf, -torch.inf)):
    """Small integers, so that most windows have a tie, with a tenth of them replaced by `specials`."""
    x = torch.randint(-3, 4, shape).double()
    chosen = torch.tensor(specials, dtype=x.dtype)[torch.randint(len(specials), shape)]
    return torch.where(torch.rand(shape) < 0.1, chosen, x)


def small_tensors(images=None):
    """The input, the running statistics, the weight and the bias of a call like `SMALL_CASE`."""
    default_images, *image = SMALL_CASE.shape
    x = random((images or default_images, *image), torch.float64, targets.DEVICE, SMALL_CASE.layout)
    mean, var, weight, bias = (random(image[:1], torch.float64, targets.DEVICE) for _ in range(4))
    return x.requires_grad_(), mean, var.abs() + 1, weight.requires_grad_(), bias.requires_grad_()


def stock(window, x, mean, var, weight, bias, *, training):
    z = F.batch_norm(x, mean, var, weight, bias, training, MOMENTUM, EPS)
    return F.max_pool2d(F.relu(z), **pool_options(window))


@pytest.mark.parametrize(
    ("kernel_size", "stride", "padding", "ceil_mode"),
    [
        (2, None, 0, False),
        (3, 2, 1, False),
        (3, 2, 0, True),
        (2, 2, 1, True),
        (3, 1, 1, False),
        (2, 3, 0, True),
    ],
)
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_the_reference_against_torch(layout, kernel_size, stride, padding, ceil_mode):
    options = dict(kernel_size=kernel_size, stride=stride, padding=padding, ceil_mode=ceil_mode)
    x = arrange(ties_and_specials((2, 16, 9, 6), (torch.nan, torch.inf)), layout).requires_grad_()
    y = F.max_pool2d(x, **options)
    grad_output = torch.randn_like(y)
    np.testing.assert_array_equal(reference.max_pool2d(array(x), **options), array(y))
    (expected,) = torch.autograd.grad(y, x, grad_output)
    assert_matches(expected, reference.max_pool2d_backward(array(grad_output), array(x), **options))


@pytest.mark.parametrize("window", WINDOWS, ids=name_of)
def test_sizes_and_unpooling_against_torch(window):
    for height, width in itertools.product(range(1, 8), (4, 5)):
        x = torch.randn(2, 2, height, width, requires_grad=True)
        shape = pooled_shape(x.shape, window)
        if shape[2] < 1:
            with pytest.raises(RuntimeError, match="too small"):
                F.max_pool2d(x, **pool_options(window))
            continue
        y, indices = F.max_pool2d(x, **pool_options(window), return_indices=True)
        assert shape == y.shape
        row = indices // width + window.padding - 2 * torch.arange(shape[2])[:, None]
        column = indices % width + window.padding - 2 * torch.arange(shape[3])
        grad_output = torch.randn_like(y)
        ours = unpool(grad_output, (row * window.size + column).byte(), x.shape, window)
        torch.testing.assert_close(ours, torch.autograd.grad(y, x, grad_output)[0])


@pytest.mark.parametrize(
    ("dtype", "layout", "window"),
    [
        (torch.bfloat16, "nhwc", RESNET),
        (torch.float16, "nchw", GOOGLENET),
        (torch.float32, "nhwc", PoolWindow(3, 1, True)),
    ],
    ids=name_of,
)
def test_ties_nan_and_inf_go_as_in_stock(dtype, layout, window, triton):
    x = arrange(ties_and_specials((2, 8, 10, 8)).to(triton.device, dtype), layout).requires_grad_()
    # In channels 2 and 3, different inputs round to the same half. Channels 4 and 5 are constant, except that
    # they turn inf into NaN. ReLU stops most of channel 6, and channel 7 rounds to zero in float16.
    weight = torch.tensor([1, -1, 0.0013, -0.0013, 0, 0, 1, 1e-9], device=x.device)
    bias = torch.tensor([0.1, 0.1, 4, 4, 1, -0.0, -2.5, 0], device=x.device)
    arguments = window, x, torch.zeros_like(bias), torch.ones_like(bias), weight, bias
    ours, theirs = fused(*arguments, training=False), stock(*arguments, training=False)
    assert_matches(ours, array(theirs))

    grad_output = torch.randint_like(ours, 1, 9)  # Stock adds these up exactly, even in half.
    (expected,) = torch.autograd.grad(theirs, x, grad_output)
    for create_graph in (False, True):
        (actual,) = torch.autograd.grad(ours, x, grad_output, retain_graph=True, create_graph=create_graph)
        assert torch.equal(actual != 0, expected != 0)
        assert_matches(actual, array(expected))
    assert [call.backend for call in triton.calls] == ["triton", "triton", "torch"]


@pytest.mark.parametrize("special", [torch.nan, torch.inf])
def test_in_training_nan_and_inf_spoil_only_their_channel(special, triton):
    x, mean, var, weight, bias = small_tensors()
    x.detach()[1, 2, 3, 1] = special
    results = []
    for function in (fused, stock):
        y = function(RESNET, x, mean.clone(), var.clone(), weight, bias, training=True)
        results.append([y, *torch.autograd.grad(y, (x, weight, bias), torch.ones_like(y))])
    triton.assert_ran("relu_max_pool", "relu_max_pool_backward")
    assert results[0][0].isnan().all(0).all(1).all(1).tolist() == [False, False, True, False]
    for ours, theirs in zip(*results, strict=True):
        assert_matches(ours, array(theirs))


def test_backward_keeps_one_byte_for_each_window_and_no_activation(triton):
    x, mean, var, weight, bias = small_tensors()
    y, saved = saved_by(lambda: fused(RESNET, x, mean, var, weight, bias, training=True))
    kept_x, winners, stats, kept_weight = saved
    assert kept_x is x and kept_weight is weight
    assert (winners.nbytes, stats.shape) == (y.numel(), (3, 4))

    frozen = mean, var, weight.detach(), bias.detach()
    y, saved = saved_by(lambda: fused(RESNET, x, *frozen, training=False))
    assert [tensor.nbytes for tensor in saved] == [y.numel(), stats.nbytes, weight.nbytes]
    triton.assert_ran("relu_max_pool", "relu_max_pool")


@pytest.mark.parametrize("wanted", ["input", "weight bias"])
def test_only_wanted_gradients_are_computed(wanted, triton):
    frozen = " ".join({"input", "weight", "bias"} - set(wanted.split()))
    SMALL_CASE._replace(frozen=frozen).check(triton)
    assert len(triton.launches) == 3 + (3 if wanted == "input" else 2)


def test_inference_is_one_launch_that_passes_nan_on(triton):
    x = ties_and_specials((2, 4, 5, 4)).to(triton.device, torch.float16)
    mean, var, weight, bias = (tensor.float() for tensor in small_tensors()[1:])
    with torch.inference_mode():
        ours, theirs = (
            function(VGG, x, mean, var, weight, bias, training=False) for function in (fused, stock)
        )
    assert_matches(ours, array(theirs))
    triton.assert_ran("relu_max_pool")
    assert len(triton.launches) == 1


def test_saved_tensors_may_come_back_in_other_layouts(triton):
    x, *others = small_tensors()

    def gradients():
        y = fused(RESNET, x, *others, training=True).mul_(2)  # Backward does not need the output.
        return torch.autograd.grad(y.square().sum(), (x, *others[2:]))

    def spaced_out(tensor):
        return torch.stack([tensor.contiguous()] * 2, -1)[..., 0]

    expected = gradients()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, spaced_out):
        actual = gradients()
    assert all(map(torch.equal, actual, expected))
    triton.assert_ran(*["relu_max_pool", "relu_max_pool_backward"] * 2)


@pytest.mark.parametrize("training", [True, False])
def test_second_derivatives_and_batched_gradients(training, triton):
    x, mean, var, weight, bias = small_tensors()

    def function(x, weight, bias):
        return fused(RESNET, x, mean, var, weight, bias, training=training)

    leaves = x, weight, bias
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)
    y = function(*leaves)
    grad_outputs = random((2, *y.shape), y.dtype, y.device)
    actual = torch.autograd.grad(y, leaves, grad_outputs, is_grads_batched=True)
    y = stock(RESNET, x, mean, var, weight, bias, training=training)
    torch.testing.assert_close(actual, torch.autograd.grad(y, leaves, grad_outputs, is_grads_batched=True))
    assert {call.backend for call in triton.calls if call.op == "relu_max_pool"} == {"triton"}


def test_statistics_and_gradients_span_processes(triton, monkeypatch):
    """This process has two of five images. It makes the plain layer's collectives, once each."""
    whole, mean, var, weight, bias = small_tensors(images=5)
    x, other = whole[:2].detach().requires_grad_(), whole[2:].detach().add_(1)
    grad = random(pooled_shape(whole.shape, RESNET), x.dtype, x.device, "nhwc")
    names = "input", "running_mean", "running_var", "weight", "bias"
    before = dict(zip(names, map(array, (whole, mean, var, weight, bias)), strict=True))
    expected = reference_results(RESNET, array(grad), before, training=True, dtype=x.dtype)
    only_remote = array(grad) * (np.arange(5) >= 2)[:, None, None, None]
    remote = reference_results(RESNET, only_remote, before, training=True, dtype=x.dtype)
    collectives = []

    def all_gather(peers, gathered, local):
        collectives.append(tuple(local.shape))
        count = torch.full_like(mean, other[:, 0].numel())
        gathered[0] = torch.stack([count, other.mean(_AXES), other.var(_AXES, correction=0) * count])
        gathered[1] = local

    def all_reduce(peers, means):
        collectives.append(tuple(means.shape))
        means += (
            torch.from_numpy(np.stack([remote["bias"], remote["weight"]])).to(means) / whole[:, 0].numel()
        )

    monkeypatch.setattr(Peers, "all_gather", all_gather)
    monkeypatch.setattr(Peers, "all_reduce", all_reduce)
    groups = Affine(weight, bias), Running(mean, var, momentum=MOMENTUM)
    y = relu_max_pool(sync.check(x, signature_of(x), *groups, EPS, Peers(group=None, size=2)), RESNET)
    grad_input, grad_weight, grad_bias = torch.autograd.grad(y, (x, weight, bias), grad[:2])

    triton.assert_ran("relu_max_pool", "relu_max_pool_backward")
    assert collectives == [(3, 4), (2, 4)]
    assert_matches(y, expected["output"][:2])
    assert_matches(var, expected["running_var"])
    assert_matches(grad_input, expected["input"][:2])
    assert_matches(grad_weight, expected["weight"] - remote["weight"])
    assert_matches(grad_bias, expected["bias"] - remote["bias"])


def test_too_small_an_input_raises_before_anything_has_run(target):
    x = random((2, 3, 2, 5), device=target.device)
    mean, var = x.new_zeros(3), x.new_ones(3)
    with pytest.raises(RuntimeError, match="too small"):
        functional.batch_norm(x, mean, var, training=True, activation="relu", pool=torch.nn.MaxPool2d(3, 2))
    assert not (target.calls or target.launches or mean.any())
