"""A small residual network learns handwritten digits as it does with stock layers."""

import pytest
import torch
import torch.nn.functional as F

from tests.fusion.models import NETWORK_FUSES, fusions, network, twins

BATCH = 16


@pytest.fixture(scope="module")
def digits():
    data = pytest.importorskip("sklearn.datasets").load_digits()
    return torch.from_numpy(data.images)[:, None] / 16, torch.from_numpy(data.target)


def train(model, digits, steps):
    """Return the loss at each step, and the final weights and buffers."""
    weight = next(model.parameters())
    images, labels = digits[0].to(weight), digits[1].to(weight.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    losses = []
    for start in range(0, steps * BATCH, BATCH):
        rows = slice(start, start + BATCH)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images[rows]), labels[rows])
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses), model.state_dict()


def make(dtype):
    torch.manual_seed(0)
    return twins(network(inputs=1, width=16, classes=10), dtype)


def steps_for(target, emulated):
    return emulated if target.name != "torch" and target.device.type == "cpu" else 100


def test_training_agrees_with_stock(target, digits):
    """In float64, where rounding cannot flip a ReLU and send the two runs apart."""
    stock, fused = make(torch.float64)
    steps = steps_for(target, emulated=6)
    expected, actual = train(stock, digits, steps), train(fused, digits, steps)
    torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-8)
    images, labels = (tensor[-190:].to(target.device) for tensor in digits)
    assert fusions(fused, images[:2]) == NETWORK_FUSES
    if steps == 100:
        assert (fused.eval()(images).argmax(1) == labels).double().mean() > 0.7


def test_two_runs_are_bit_identical(target, digits):
    first, second = (train(make(torch.float32)[1], digits, steps_for(target, emulated=2)) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    stock_losses, _ = train(make(torch.float32)[0], digits, 2)
    torch.testing.assert_close(first[0][:2], stock_losses, rtol=1e-4, atol=0)
