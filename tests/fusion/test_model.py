"""A fused model stays the model that it was, and follows what is done to it later."""

import copy
import inspect
import io
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import gpu_nn2d
from tests.fusion.models import (
    CHANNELS,
    NETWORK_FUSES,
    Residual,
    assert_same_step,
    batch,
    description,
    fusions,
    network,
    twins,
)
from tests.support.targets import activate


def test_a_network_trains_and_evaluates_as_stock_does(target):
    stock, fused = twins(network())
    for training, layout in ((True, "nchw"), (False, "nhwc")):
        assert_same_step(stock.train(training), fused.train(training), batch(layout=layout))
    assert {call.backend for call in target.calls} == {target.name}
    assert fusions(fused, batch()) == NETWORK_FUSES


def test_only_the_layers_classes_change():
    model = network()
    block = model[3]
    before = repr(model), list(model.state_dict()), inspect.signature(block.forward), dict(vars(block))
    parameters, children = list(model.parameters()), list(model.modules())
    assert gpu_nn2d.fuse(model) is model
    assert (repr(model), list(model.state_dict()), inspect.signature(block.forward), vars(block)) == before
    assert (type(model), type(block)) == (nn.Sequential, Residual)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.modules()) == children


def test_fuse_twice_is_fuse_once_and_revert_is_exact():
    model = network()
    stock = description(model)
    once = description(gpu_nn2d.fuse(model))
    assert description(gpu_nn2d.fuse(model)) == once != stock
    assert description(gpu_nn2d.revert(model)) == stock


def test_a_layer_built_as_ours_fuses_and_stays_ours():
    model = nn.Sequential(gpu_nn2d.BatchNorm2d(CHANNELS), nn.ReLU())
    x, before = torch.randn(2, CHANNELS, 3, 3), description(model)
    assert fusions(model, x) == [""]
    assert fusions(gpu_nn2d.fuse(model), x) == ["relu"]
    assert description(gpu_nn2d.revert(model)) == before


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded])
def test_a_deep_copy_is_fused_and_independent(clone):
    stock, original = twins(network())
    fused = clone(original)
    assert fusions(fused, batch()) == NETWORK_FUSES
    assert_same_step(stock, fused, batch())
    assert original[1].num_batches_tracked == 0


def test_a_shallow_copy_runs_its_own_attributes():
    stock, original = twins(Residual())
    stock, fused = copy.copy(stock), copy.copy(original)
    for model in (stock, fused):
        model._modules = {**model._modules, "relu": nn.GELU()}
    assert fusions(fused, batch()) == ["gelu", "add+relu"]
    assert fusions(original, batch()) == ["relu", "add+relu"]
    assert_same_step(stock, fused, batch())


def replica_of(module):
    """What DataParallel builds for each device; its own `replicate` needs GPUs."""
    replica = module._replicate_for_data_parallel()
    replica._modules = {name: child and replica_of(child) for name, child in module._modules.items()}
    replica._buffers = {name: buffer.clone() for name, buffer in module._buffers.items()}
    for name, parameter in module._parameters.items():
        setattr(replica, name, None if parameter is None else parameter * 1)
    return replica


def test_replicas_use_their_own_tensors_on_their_own_threads():
    stock, fused = twins(network())
    replicas, inputs = [replica_of(fused) for _ in range(4)], [batch() for _ in range(4)]
    assert fusions(replicas[0], inputs[0]) == NETWORK_FUSES
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda replica, x: replica(x), replicas, inputs))
    torch.testing.assert_close(outputs, [stock(x) for x in inputs])
    assert fused[1].num_batches_tracked == 0
    assert [replica[1].num_batches_tracked for replica in replicas] == [1] * 4


@pytest.mark.gpu
def test_torchs_own_replicas():
    stock, fused = twins(network())
    replica, x = nn.parallel.replicate(fused, [0])[0], batch()
    assert fusions(replica, x) == NETWORK_FUSES
    torch.testing.assert_close(replica(x), stock(x))


HOOKS = {
    "register_forward_hook": lambda module, args, output: output * 2,
    "register_forward_pre_hook": lambda module, args: args[0] - 1,
    "register_full_backward_hook": lambda module, grad_input, grad_output: (grad_input[0] * 3,),
}


@pytest.mark.parametrize("register", HOOKS)
@pytest.mark.parametrize(("name", "expected"), [("0.0", ""), ("0", ""), ("1", ""), ("2", ""), ("", "relu")])
def test_a_hook_added_later_sees_what_it_would_in_stock(name, expected, register):
    layers = nn.Sequential(nn.BatchNorm2d(CHANNELS)), nn.Identity(), nn.ReLU()
    stock, fused = twins(nn.Sequential(*layers))
    assert_same_step(stock, fused, batch())
    handles = [getattr(model.get_submodule(name), register)(HOOKS[register]) for model in (stock, fused)]
    assert fusions(fused, batch()) == [expected]
    assert_same_step(stock, fused, batch())
    handles[1].remove()
    assert fusions(fused, batch()) == ["relu"]


def test_hooks_from_before_and_global_hooks_fire():
    model, seen = Residual(), []
    model.bn2.register_forward_hook(lambda module, args, output: seen.append(type(output)))
    stock, fused = twins(model)
    assert_same_step(stock, fused, batch())
    assert seen == [torch.Tensor] * 2
    with nn.modules.module.register_module_forward_hook(HOOKS["register_forward_hook"]):
        assert_same_step(stock, fused, batch())


@pytest.mark.parametrize(
    ("name", "make", "expected"),
    [
        ("relu", lambda: nn.LeakyReLU(0.3), ["leaky_relu", "add+relu"]),
        ("relu", nn.Tanh, ["", "add+relu"]),
        ("bn2", lambda: nn.GroupNorm(2, CHANNELS), ["relu", ""]),
        ("bn2", lambda: nn.BatchNorm2d(CHANNELS), ["relu", ""]),
        ("shortcut", nn.Tanh, ["relu", ""]),
    ],
)
def test_a_child_swapped_later_is_the_one_that_runs(name, make, expected):
    stock, fused = twins(Residual())
    x = batch()
    assert_same_step(stock, fused, x)
    for model in (stock, fused):
        setattr(model, name, make().to(x))
    assert fusions(fused, x) == expected
    assert_same_step(stock, fused, x)


def test_a_forward_patched_later_is_the_one_that_runs():
    stock, fused = twins(Residual())
    stock.relu.forward = fused.relu.forward = lambda x: x.cos()
    assert_same_step(stock, fused, batch())
    for model in (stock, fused):
        model.bn2.forward = lambda x, plain=model.bn2.forward: plain(x).sin()
    assert fusions(fused, batch()) == ["", ""]
    assert_same_step(stock, fused, batch())


@pytest.mark.parametrize("kind", ["trace", "profile"])
def test_a_debugger_or_profiler_changes_nothing(kind):
    """Before Python 3.13 these write `f_locals`, which the look-ahead empties, back into the frame."""

    def watch(frame, event, argument):
        return watch

    stock, fused = twins(network())
    install, previous = getattr(sys, f"set{kind}"), getattr(sys, f"get{kind}")()
    with activate("torch"):
        x = batch()
        install(watch)
        try:
            y, fused_steps = fused(x), fusions(fused, x)
        finally:
            install(previous)
    torch.testing.assert_close(y, stock(x))
    assert fused_steps == NETWORK_FUSES
