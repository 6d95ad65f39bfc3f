"""What a fused call saves for backward never fails a model that stock's ops would let pass."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import gpu_nn2d
from gpu_nn2d._fusion.events import observers
from tests.fusion.blocks import block
from tests.fusion.models import (
    CHANNELS,
    Residual,
    assert_same_step,
    batch,
    conv,
    every_layer,
    frozen,
    fusions,
    network,
    step,
    twins,
)
from tests.support.targets import KERNEL_NAMES, activate


@pytest.mark.parametrize("activation", [nn.SiLU, nn.LeakyReLU, nn.ReLU])
def test_the_residual_may_be_overwritten(target, activation):
    def forward(self, x):
        shortcut = x * 2
        out = self.relu(self.bn(x) + shortcut)
        shortcut += out
        return shortcut

    stock = block(forward)
    stock.relu = activation()
    stock, fused = twins(stock)
    assert_same_step(stock, fused, batch())
    assert fusions(fused, batch())[0].startswith("add+")


def test_by_hand_that_raises_as_documented(kernel_target):
    x = batch().requires_grad_()
    shortcut = x * 2
    y = gpu_nn2d.BatchNorm2d(CHANNELS).to(x)(x, shortcut, "silu")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        shortcut.add_(y).sum().backward()


@pytest.mark.parametrize("activation", [nn.SiLU, nn.ReLU, nn.Tanh])
def test_a_frozen_layers_input_and_buffers_may_be_overwritten(target, activation):
    def forward(self, x):
        x += self.relu(self.bn(x))
        for buffer in self.bn.buffers():  # as DDP's broadcast does, at a second forward pass
            buffer.mul_(2)
        return x

    stock = block(forward)
    stock.bn, stock.relu = frozen()(CHANNELS), activation()
    assert_same_step(*twins(stock), batch())


def test_the_input_of_a_norm_that_needs_no_gradient_may_be_overwritten(target):
    def forward(self, x):
        constant = x.detach() * 2
        out = self.relu(self.bn(constant) + x)
        return out + constant.mul_(2)

    assert_same_step(*twins(block(forward).requires_grad_(False)), batch())


def test_a_bias_that_trains_alone_may_change_before_backward(target):
    def forward(self, x):
        out = F.silu(self.bn(x))
        with torch.no_grad():
            self.bn.bias += 1
        return out

    stock = block(forward)
    stock.bn.weight.requires_grad_(False)
    assert_same_step(*twins(stock), batch())


def varied():
    """Every kind of site: each of the activations' ways to save, with and without an add."""
    wrapped = Residual()
    wrapped.relu = nn.LeakyReLU(0.2, inplace=True)
    return network().insert(3, wrapped).insert(3, block(lambda self, x: F.silu(self.bn(x) + x, inplace=True)))


def with_frozen_layers():
    norm = frozen()
    return nn.Sequential(conv(), norm(CHANNELS), nn.SiLU(), conv(), norm(CHANNELS), nn.ReLU(), conv())


@contextlib.contextmanager
def hooks_on_activations(model):
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, (nn.ReLU, nn.SiLU, nn.LeakyReLU)):
                stack.enter_context(module.register_forward_hook(lambda *_: None))
        yield


WATCHERS = {"hooks": hooks_on_activations, "flop counter": lambda model: FlopCounterMode(display=False)}


def checkpointed_step(model, x, forward_context=None, backward_context=None, **options):
    with contextlib.ExitStack() as during_backward:

        def call(x):
            with forward_context(model) if forward_context else contextlib.nullcontext():
                y = checkpoint(model, x, use_reentrant=False, **options)
            if backward_context:
                during_backward.enter_context(backward_context(model))
            return y

        return step(model, x, call)


@pytest.mark.parametrize("when", ["forward_context", "backward_context"])
@pytest.mark.parametrize("watcher", WATCHERS)
@pytest.mark.parametrize(
    "build",
    [varied, lambda: varied().eval().requires_grad_(False), with_frozen_layers],
    ids=["", "eval", "frozen"],
)
def test_a_checkpoint_may_be_watched_in_one_pass_only(target, build, watcher, when):
    x = batch()
    expected, actual = (checkpointed_step(model, x, **{when: WATCHERS[watcher]}) for model in twins(build()))
    torch.testing.assert_close(actual, expected)
    assert {call.backend for call in target.calls} == {target.name}


def test_a_checkpoint_is_fused_in_both_passes_once_the_watcher_has_gone(target, request):
    stock, fused = twins(network())
    x, events = batch(), []
    for model in (stock, fused):
        checkpointed_step(model, x, forward_context=hooks_on_activations)
    observers.append(lambda event: events.append(event.activation))
    request.addfinalizer(observers.pop)
    torch.testing.assert_close(checkpointed_step(fused, x), checkpointed_step(stock, x))
    assert events == ["silu", "relu", "relu", "relu", None, "relu"] * 2


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("backend", KERNEL_NAMES)
def test_a_checkpoints_output_serves_as_the_mask_of_a_large_layer_too(backend, layout):
    x = batch((6, CHANNELS, 24, 24), layout=layout)
    pair = twins(block(lambda self, x: F.relu(self.bn(x) + x)))
    with activate(backend, small_device=True) as target:
        torch.testing.assert_close(*(checkpointed_step(model, x) for model in pair))
        assert len(target.launches) > len(target.calls) == 3


def test_checkpoints_nest_and_differentiate_twice(target):
    def penalty(model, x):
        inner = functools.partial(checkpoint, model[3:], use_reentrant=False)
        y = checkpoint(lambda x: inner(model[:3](x)), x, use_reentrant=False)
        (slope,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [*model.parameters()])

    x = batch().requires_grad_()
    torch.testing.assert_close(*(penalty(model, x) for model in twins(network())))


def saves_all_but(*names):
    def policy(context, op, *args, **kwargs):
        is_cheap = op._schema.is_mutable or any(name in op.__name__ for name in names)
        return CheckpointPolicy.PREFER_RECOMPUTE if is_cheap else CheckpointPolicy.PREFER_SAVE

    return policy


def selective(policy, allow_mutation=False):
    return {"context_fn": functools.partial(create_selective_checkpoint_contexts, policy, allow_mutation)}


SAVES_BY_DEFAULT = {
    "all but norms": selective(saves_all_but("batch_norm", "add")),
    "all but in-place ops": selective(saves_all_but(), allow_mutation=True),
    "large outputs": selective(
        lambda context, op, *args, **kwargs: any(torch.is_tensor(x) and x.numel() > 100 for x in args), True
    ),
    "all": selective(lambda *_, **__: CheckpointPolicy.MUST_SAVE, allow_mutation=True),
}


@pytest.mark.parametrize("change", [gpu_nn2d.convert, gpu_nn2d.fuse])
@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("policy", SAVES_BY_DEFAULT)
def test_a_policy_that_saves_by_default_gets_the_ops_that_it_knows(kernel_target, policy, momentum, change):
    x = batch()
    pair = twins(every_layer(momentum), change=change)
    expected, actual = (checkpointed_step(model, x, **SAVES_BY_DEFAULT[policy]) for model in pair)
    torch.testing.assert_close(actual, expected)
    assert not kernel_target.launches


@pytest.mark.parametrize("when", ["forward_context", "backward_context"])
def test_a_policy_that_saves_named_ops_keeps_the_kernels(kernel_target, when):
    ops = [torch.ops.aten.convolution.default, torch.ops.aten.silu.default]
    x, options = batch(), {**selective(ops), when: hooks_on_activations}
    expected, actual = (checkpointed_step(model, x, **options) for model in twins(network()))
    torch.testing.assert_close(actual, expected)
    assert [call.backend for call in kernel_target.calls if call.op == "batch_norm"] == [
        kernel_target.name
    ] * 12


def test_a_plain_checkpoint_inside_such_a_policy_repeats_its_torch_ops(kernel_target):
    def run(model):
        inner = functools.partial(checkpoint, model, use_reentrant=False)
        options = selective(
            [torch.ops.aten.native_batch_norm.default, torch.ops.aten.cudnn_batch_norm.default]
        )
        return step(
            model, x, lambda x: checkpoint(lambda x: inner(x).sin(), x, use_reentrant=False, **options)
        )

    x = batch()
    torch.testing.assert_close(*map(run, twins(network()[:3])))


def test_a_cumulative_average_does_not_depend_on_the_arithmetic_that_a_policy_saves(target):
    x, options = batch(), selective([torch.ops.aten.sub.Tensor, torch.ops.aten.div.Tensor])
    torch.testing.assert_close(*(checkpointed_step(model, x, **options) for model in twins(network(None))))
