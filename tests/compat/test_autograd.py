"""Transforms, higher derivatives, autocast, checkpointing and grad modes."""

import pytest
import torch
from torch import func
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from tests.fusion.models import CHANNELS, NETWORK_FUSES, Residual, batch, fusions, network, step, twins


def test_func_grad_vmap_and_jvp(pair):
    x, tangent = batch(), batch()

    def results(model):
        model.eval()

        def loss(parameters, x):
            return func.functional_call(model, parameters, (x,)).sin().sum()

        parameters = dict(model.named_parameters())
        per_sample = func.vmap(func.grad(loss), (None, 0))(parameters, x[:, None])
        return func.grad(loss)(parameters, x), per_sample, func.jvp(model, (x,), (tangent,))

    torch.testing.assert_close(results(pair[1]), results(pair[0]))


def test_func_with_batch_statistics(pair):
    x = torch.stack([batch(), batch()])
    for model in pair:
        func.replace_all_batch_norm_modules_(model)
    expected, actual = (func.vmap(func.grad(lambda x, m=m: m(x).sin().sum()))(x) for m in pair)
    torch.testing.assert_close(actual, expected)


def test_a_gradient_penalty(target):
    x = batch().requires_grad_()

    def penalty_gradients(model):
        (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad((slope.flatten(1).norm(dim=1) - 1).square().mean(), [*model.parameters()])

    stock, fused = twins(network())
    torch.testing.assert_close(penalty_gradients(fused), penalty_gradients(stock))
    assert target.calls[0].backend == target.name


def test_autocast(target):
    """Rounding differs, so fusion must be as close to float64 as stock is, within a factor."""
    stock, fused = twins(network(), torch.float32)
    x = batch((8, CHANNELS, 5, 6), torch.float32)
    exact = step(twins(stock, torch.float32, change=lambda model: model.double())[1], x.double())
    fused.load_state_dict(stock.state_dict())
    with target.autocast():
        assert fusions(fused, x) == NETWORK_FUSES
        expected, actual = step(stock, x), step(fused, x)

    def error(results):
        return sum((results[key] - exact[key]).double().norm() / exact[key].double().norm() for key in exact)

    assert [tensor.dtype for tensor in actual.values()] == [tensor.dtype for tensor in expected.values()]
    assert error(actual) < 2 * error(expected)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_a_block(target, reentrant):
    x = batch()
    expected, actual = (
        step(model, x, lambda x, model=model: checkpoint(model, x, use_reentrant=reentrant).relu())
        for model in twins(Residual(CHANNELS, 6))
    )
    torch.testing.assert_close(actual, expected)
    assert [call.op for call in target.calls].count("batch_norm") == 6


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_checkpoint_that_ends_between_a_batch_norm_and_its_activation(make_pair, reentrant, momentum):
    pair, x = make_pair(momentum=momentum), batch()
    expected, actual = (
        step(model, x, lambda x, model=model: checkpoint_sequential(model, 3, x, use_reentrant=reentrant))
        for model in pair
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize("training", [True, False])
def test_without_gradients(target, mode, training):
    stock, fused = twins(Residual(CHANNELS, 6).train(training))
    with mode():
        x = batch()
        y = fused(x)
        torch.testing.assert_close((y, fused.state_dict()), (stock(x), stock.state_dict()))
        assert fusions(fused, x) == ["relu", "", "add+relu"]
    assert y.is_inference() == (mode is torch.inference_mode)
    assert not y.requires_grad
