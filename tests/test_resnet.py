"""The main job: a pretrained ResNet-18, fused, takes a photograph forward and backward as stock does."""

import copy
import os

import pytest
import torch

import gpu_nn2d
from tests.support import targets


@pytest.fixture(scope="module")
def demo():
    pytest.importorskip("skimage")
    pytest.importorskip("timm")
    return pytest.importorskip("examples.demo")


@pytest.fixture(scope="module")
def pretrained(demo):
    try:
        return demo.load_model()
    except Exception as error:  # The hub's client raises many kinds.
        if os.environ.get("CI"):
            raise
        pytest.skip(f"the Hugging Face hub did not give ResNet-18's weights ({type(error).__name__})")


@pytest.mark.parametrize(
    ("mode", "dtype"),
    # Each takes a minute in the emulator, and float64 is the stricter test of training.
    [("eval", torch.float32), ("training", torch.float64)] + [("training", torch.float32)] * targets.THOROUGH,
    ids=str,
)
@pytest.mark.parametrize("backend", targets.KERNEL_NAMES)
def test_agrees_with_stock(demo, pretrained, backend, mode, dtype):
    photograph, training = demo.load_photograph(), mode == "training"
    stock = copy.deepcopy(pretrained).double().train(training)
    fused = gpu_nn2d.fuse(copy.deepcopy(pretrained)).to(targets.DEVICE, dtype).train(training)
    expected = demo.run_pass(stock, photograph.double())
    with targets.activate(backend, both_orders=targets.THOROUGH) as target:
        actual = demo.PassResults(
            *(each.cpu() for each in demo.run_pass(fused, photograph.to(target.device, dtype)))
        )

    forward = ["relu_max_pool" if backend == "triton" else "batch_norm", *["batch_norm"] * 19, "pool"]
    target.assert_ran(*forward, *(f"{op}_backward" for op in reversed(forward)))
    assert len(target.launches) >= 2 * len(forward)
    # In float64, rounding cannot put a ReLU's input on the other side of zero, so gradients are as close.
    values, gradients = (1e-12, 1e-10) if dtype is torch.float64 else (1e-5, demo.GRADIENT_TOLERANCE)
    assert demo.difference(actual.logits, expected.logits) < values
    assert demo.difference(actual.statistics, expected.statistics) < values
    assert demo.gradient_difference(actual, expected) < gradients
    if not training:
        assert actual.logits.argmax() in range(281, 286)  # ImageNet's five house cats
