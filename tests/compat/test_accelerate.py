"""accelerate moves tensors in a wrapper that it sets as each layer's own `forward`."""

import pytest
import torch

import gpu_nn2d
from tests.fusion.models import NETWORK_FUSES, assert_same_step, batch, fusions, network, twins
from tests.support.targets import activate


@pytest.fixture
def accelerate():
    return pytest.importorskip("accelerate")


@pytest.mark.parametrize("fuse_first", [True, False])
def test_dispatch_model_in_either_order(accelerate, target, fuse_first):
    stock, model = twins(network(), change=gpu_nn2d.fuse if fuse_first else lambda model: model)
    x = batch()
    places = dict.fromkeys(map(str, range(len(model))), x.device.index if x.is_cuda else "cpu")
    gpu_nn2d.fuse(accelerate.dispatch_model(model, places, force_hooks=True))
    assert_same_step(stock, model, x)
    assert [row.backend for row in gpu_nn2d.explain(model, x)] == [target.name] * 7

    target.calls.clear()
    assert_same_step(stock, gpu_nn2d.revert(model), x)
    target.assert_ran()

    accelerate.hooks.remove_hook_from_submodules(gpu_nn2d.fuse(model))
    assert fusions(model, x) == NETWORK_FUSES
    assert_same_step(stock, model, x)


def test_explain_leaves_offloaded_weights_offloaded(accelerate):
    stock, model = twins(network().eval())
    x = batch()
    accelerate.cpu_offload(model, x.device)
    with activate("torch"):
        assert len(gpu_nn2d.explain(model, x)) == 7
        assert all(parameter.is_meta for parameter in model.parameters())
        torch.testing.assert_close(model(x), stock(x))
