"""A call is prepared once for its kind. Whatever differs in the next one takes effect at once."""

import copy
import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import gpu_nn2d
from gpu_nn2d import functional
from gpu_nn2d._ops import prepared
from tests.support import layers
from tests.support.layers import NAMES, SHAPE
from tests.support.tensors import arrange, random


def entries():
    return sum(map(len, prepared.caches))


def results(layer, x):
    x = x.detach().requires_grad_()
    y = layer(x)
    grad = torch.linspace(-1, 2, y.numel(), dtype=y.dtype, device=y.device).view(y.shape)
    leaves = [x, *(each for each in layer.parameters() if each.requires_grad)]
    return y, torch.autograd.grad(y, leaves, grad), layer.state_dict()


@pytest.mark.parametrize("name", NAMES)
def test_other_tensors_of_one_kind_share_what_was_prepared(kernel_target, name):
    device = kernel_target.device
    results(layers.ours(name, device), random(SHAPE, device=device))
    assert entries() == 2
    layer, x = layers.ours(name, device), random(SHAPE, device=device)
    with gpu_nn2d.use_backend("torch"):
        expected = results(copy.deepcopy(layer), x)
    before = entries()
    torch.testing.assert_close(results(layer, x), expected)
    assert entries() == before


def swap_weight(layer):
    layer.weight = nn.Parameter(layer.weight.detach() * 3)


def swap_storage(layer):
    layer.bias.data = torch.arange(SHAPE[1] + 1.0, device=layer.bias.device)[1:]


def stride_weight(layer):
    layer.weight.data = torch.arange(2.0 * SHAPE[1], device=layer.weight.device)[::2]


def negate_weight(layer):
    layer.weight.data = layer.weight.data._neg_view()


CHANGES = {
    "weight swapped": swap_weight,
    "storage swapped": swap_storage,
    "weight strided": stride_weight,
    "weight negated lazily": negate_weight,
    "weight frozen": lambda layer: layer.weight.requires_grad_(False),
    "bias removed": lambda layer: setattr(layer, "bias", None),
    "eps": lambda layer: setattr(layer, "eps", 0.5),
    "momentum": lambda layer: setattr(layer, "momentum", 0.7),
    "cumulative": lambda layer: setattr(layer, "momentum", None),
    "eval": lambda layer: layer.eval(),
    "not tracking": lambda layer: setattr(layer, "track_running_stats", False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_batch_norm_counts_at_once(kernel_target, change):
    pair = [make("BatchNorm2d", kernel_target.device) for make in (layers.ours, layers.stock)]
    x = random(SHAPE, device=kernel_target.device)
    for layer in pair:
        results(layer, x)
        CHANGES[change](layer)
    torch.testing.assert_close(results(pair[0], x), results(pair[1], x), rtol=1e-5, atol=1e-4)


def test_a_scheduled_momentum_is_not_prepared_again(kernel_target):
    ours, stock = (make("BatchNorm2d", kernel_target.device) for make in (layers.ours, layers.stock))
    x = random(SHAPE, device=kernel_target.device)
    for ours.momentum in (0.1, 0.25, 1, np.float32(0.5), 0.0):
        stock.momentum = float(ours.momentum)
        ours(x := x + 1), stock(x)
        torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    assert entries() == 1


def test_an_eps_in_a_tensor_is_read_at_each_call(kernel_target):
    x, eps = random(SHAPE, device=kernel_target.device), torch.tensor(0.5)
    for value in (0.5, 2.0):
        y = functional.batch_norm(x, None, None, training=True, eps=eps.fill_(value))
        torch.testing.assert_close(y, nn.functional.batch_norm(x, None, None, training=True, eps=value))


def test_a_changed_slope_counts_at_once(kernel_target):
    layer, x = layers.ours("BatchNorm2d", kernel_target.device), random(SHAPE, device=kernel_target.device)
    activation = nn.LeakyReLU()
    for activation.negative_slope in (0.1, 0.6):
        torch.testing.assert_close(layer(x, activation=activation), activation(layer(x)))


@pytest.mark.parametrize("name", NAMES)
def test_use_backend_counts_at_once(kernel_target, name):
    layer, x = layers.ours(name, kernel_target.device), random(SHAPE, device=kernel_target.device)
    layer(x)
    with gpu_nn2d.use_backend("torch"):
        layer(x)
    layer(x)
    assert [call.backend for call in kernel_target.calls] == [kernel_target.name, "torch", kernel_target.name]


@pytest.mark.parametrize("name", NAMES)
def test_grad_mode_counts_at_once(kernel_target, name):
    layer, x = layers.ours(name, kernel_target.device), random(SHAPE, device=kernel_target.device)
    layer.requires_grad_(False)
    for enabled, required in (True, True), (False, True), (True, False), (True, True):
        with torch.set_grad_enabled(enabled):
            assert layer(x.requires_grad_(required)).requires_grad == (enabled and required)


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (functional.replication_pad2d, (1, 1, 1, 1), (1.0, 1, 1, 1)),
        (functional.replication_pad2d, 1, 1.0),
        (functional.replication_pad2d, (1, 1, 1, 1), ([1], 1, 1, 1)),
        (functional.adaptive_avg_pool2d, (3, 4), (3.0, 4)),
        (functional.adaptive_avg_pool2d, (3, 4), [3, [4]]),
        (functional.local_response_norm, 4, 4.0),
    ],
)
def test_a_size_that_only_equals_a_good_one_is_refused(kernel_target, function, good, bad):
    x = random(SHAPE, device=kernel_target.device)
    function(x, good)
    with pytest.raises(TypeError):
        function(x, bad)


@pytest.mark.parametrize("name", NAMES)
def test_a_tensor_that_escaped_from_torch_func_is_taken(kernel_target, name):
    layer, x = layers.ours(name, kernel_target.device), random(SHAPE, device=kernel_target.device)
    escaped = []
    torch.func.grad(lambda inner: escaped.append(inner) or inner.sum())(x)
    torch.testing.assert_close(layer(x), layer(escaped[0]), check_stride=False)


@pytest.mark.parametrize("name", NAMES)
def test_selective_checkpointing_may_save_the_copy_of_a_cropped_input(kernel_target, name):
    layer, x = (
        layers.ours(name, kernel_target.device),
        random(SHAPE, device=kernel_target.device, layout="cropped"),
    )
    contexts = functools.partial(
        create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.PREFER_SAVE
    )
    leaf = x.requires_grad_()
    plain, saved = (
        layer(leaf).sin(),
        checkpoint(lambda x: layer(x).sin(), leaf, use_reentrant=False, context_fn=contexts),
    )
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), leaf) for y in (saved, plain)))


def test_the_registered_pad_gives_the_layout_that_it_is_asked_for(kernel_target):
    x = random(SHAPE, device=kernel_target.device)
    y = torch.ops.gpu_nn2d.pad(x, (1, 2, -1, 3), True, kernel_target.name)
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert functional.replication_pad2d(x, (1, 2, -1, 3), keep_layout=True).is_contiguous()


KEEPS_TENSORS = ("BatchNorm2d", "LocalResponseNorm", "Softmax2d")


def gradient(layer, x, unpack):
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach(), unpack):
        return results(layer, x)[1]


@pytest.mark.parametrize(
    "unpack",
    [
        lambda tensor: arrange(tensor, "cropped") if tensor.dim() == 4 else tensor,
        lambda tensor: torch.stack([tensor, tensor], -1)[..., 0],
        lambda tensor: tensor.double(),
    ],
    ids=["cropped", "strided", "float64"],
)
@pytest.mark.parametrize("name", KEEPS_TENSORS)
def test_saved_tensors_may_come_back_in_another_form(kernel_target, name, unpack):
    layer, x = layers.ours(name, kernel_target.device), random(SHAPE, device=kernel_target.device)
    torch.testing.assert_close(gradient(layer, x, lambda tensor: tensor), gradient(layer, x, unpack))


@pytest.mark.parametrize(
    ("unpack", "message"),
    [
        (lambda tensor: tensor[:1], "saved for backward, but now has shape"),
        (lambda t: t.to("meta"), "is on meta"),
    ],
)
@pytest.mark.parametrize("name", KEEPS_TENSORS)
def test_a_saved_tensor_that_a_kernel_could_not_read_is_an_error(kernel_target, name, unpack, message):
    layer, x = layers.ours(name, kernel_target.device), random(SHAPE, device=kernel_target.device)
    results(layer, x)
    with pytest.raises(RuntimeError, match=message):
        gradient(layer, x, unpack)
