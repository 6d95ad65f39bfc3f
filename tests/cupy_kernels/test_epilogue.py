"""Batch norm's extended kernels: the image scale, the activation first, Mish, PReLU and float32 output."""

import math

import pytest
import torch
import torch.nn.functional as F

from gpu_nn2d import _cupy_kernels as kernels
from gpu_nn2d import functional
from gpu_nn2d._norm_arguments import Affine, Epilogue, Gradients, Running, Saved
from tests.support import targets
from tests.support.checks import BatchNormCase
from tests.support.schedules import run
from tests.support.tensors import array, assert_matches, random

BFLOAT = torch.bfloat16

# A shape and layout, whether it runs on the small device, and the launches of a pass in training.
WALKS = {
    "columns, single launch": ((6, 16, 3, 3), "nhwc", False, 1),
    "columns, vectors span two images": ((9, 27, 5, 5), "nhwc", True, 3),
    "columns, vectors span many images": ((2100, 3, 1, 1), "nchw", True, 2),
    "columns, 8 images to a row": ((67, 13, 7, 7), "nchw", True, 3),
    "planes, single launch": ((3, 2, 37, 37), "nchw", False, 1),
    "planes, in pieces": ((2, 1, 101, 103), "nchw", True, 2),
    "scalar": ((9, 3, 13, 13), "nhwc_unaligned", True, 2),
}
EPILOGUES = {
    "drop path": {"activation": "relu", "scale": "image"},  # The second sweep starts from grad_residual.
    "prelu last": {"activation": "prelu", "scale": "image", "frozen": "residual", "half_parameters": True},
    "prelu first": {"activation": "prelu", "scale": "image", "activation_first": True},
}


@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize("walk", WALKS)
def test_every_walk_and_stage(walk, epilogue):
    shape, layout, small_device, launches = WALKS[walk]
    with targets.activate("cupy", small_device) as target:
        BatchNormCase(shape, BFLOAT, layout, residual=layout, **EPILOGUES[epilogue]).check(target)
    assert len(target.launches) == 2 * launches


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "leaky_relu", "scale": "batch", "residual": "nhwc_slice"},
        {"activation": "silu", "residual": "nhwc", "activation_first": True},
        {"activation": "gelu_tanh", "scale": "image"},
        {"scale": "image", "residual": "nhwc", "training": False},
        {"activation": "prelu", "training": False},
        {"activation": "prelu", "training": False, "frozen": "weight bias slopes"},
        {"activation": "prelu", "frozen": "input weight bias", "half_parameters": True, "parameters": ""},
        {"activation": "prelu_shared", "frozen": "input weight bias", "training": False},
        {"widen": True, "training": False},
        {"widen": True, "training": False, "activation": "relu", "residual": "nhwc", "frozen": "input"},
        {"widen": True, "training": False, "activation": "prelu", "residual": "nhwc_slice", "scale": "image"},
        {"widen": True, "training": False, "activation": "relu", "scale": "image", "activation_first": True},
    ],
    ids=lambda options: "-".join(f"{name}={value}" for name, value in options.items()),
)
def test_other_options(options):
    with targets.activate("cupy", small_device=True) as target:
        BatchNormCase((9, 24, 7, 7), BFLOAT, "nhwc", **options).check(target)


def identity_norm(x, **epilogue):
    zero = x.new_zeros(x.shape[1])
    return functional.batch_norm(x, zero, zero + 0.75, eps=0.25, **epilogue)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-13)])
def test_mish_is_accurate_in_both_tails(dtype, tolerance):
    """The error is relative to each value, however small. Near -1.19 the derivative has a root."""
    values = [-math.inf, -1e30, -80, -40, -17, -5, -1e-9, 0, 1e-9, 0.7, 9, 21, 23, 45, 400, 1e30, math.inf]
    exact = torch.tensor([*values, math.nan], dtype=dtype).double().view(1, 1, 2, -1).requires_grad_()
    expected = F.mish(exact)
    (expected_grad,) = torch.autograd.grad(expected, exact, torch.ones_like(exact))
    with targets.activate("cupy") as target:
        x = exact.detach().to(target.device, dtype).requires_grad_()
        y = identity_norm(x, activation="mish")
        (grad,) = torch.autograd.grad(y, x, torch.ones_like(y))
        target.assert_ran("batch_norm", "batch_norm_backward")
    for actual, wanted in (y, expected), (grad, expected_grad):
        torch.testing.assert_close(actual.cpu().double(), wanted, rtol=tolerance, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(4, 3, 3, 3), (4, 3, 37, 37)], ids=["columns", "planes"])
def test_nan_in_a_dropped_image_stays_where_it_is(shape):
    with targets.activate("cupy") as target:
        x = random(shape, device=target.device)
        x[1, 0, 0, 0], x[1, -1, -1, -1] = math.nan, math.inf
        scale = torch.tensor([2.0, 0.0, 0.5, 4.0], device=target.device).view(-1, 1, 1, 1)
        y = identity_norm(x, scale=scale)
        target.assert_ran("batch_norm")
    assert y.isnan().sum() == 2
    torch.testing.assert_close(y, x * scale, equal_nan=True)


@pytest.mark.offline
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_float32_output_is_stored_in_whole_sectors(layout):
    options = {"training": False, "activation": "relu", "residual": layout, "widen": True}
    with targets.activate("cupy") as target:
        BatchNormCase((2, 64, 48, 48), BFLOAT, layout, **options).run(target.device)
    _, backward = target.launches  # Forward stores y in the same way, but also the bytes of the mask.
    assert backward.counts.stores.efficiency == 1
    for launch in target.launches:
        images = [each for each in launch.counts.tensors if each.size >= 2 * 64 * 48 * 48]
        assert [{*image.loads, *image.stores} for image in images] == [{16}] * 3


@pytest.mark.offline
def test_a_float32_gradient_for_the_residual_alone_reads_no_half_parameter():
    grad_output, y = random((2, 8, 4, 4)), random((2, 8, 4, 4)).relu()
    grads, saved = Gradients(residual=torch.empty_like(y)), Saved(torch.ones(3, 8), passed=y)
    groups = grads, saved, Affine(torch.ones(8, dtype=BFLOAT)), Epilogue(activation="relu")
    with targets.activate("cupy"):
        run(kernels, "batch_norm_backward", grad_output, *groups, training=False)
    assert_matches(grads.residual, array(grad_output * (y > 0)))


@pytest.mark.offline
@pytest.mark.parametrize(
    ("activation", "message"), [("swish", "no activation 'swish'"), ("prelu", 'slopes go with "prelu"')]
)
def test_planning_rejects_an_activation_that_it_cannot_run(activation, message):
    x, ones, epilogue = torch.ones(2, 3, 4, 4), torch.ones(3), Epilogue(activation=activation)
    forward = x, x.clone(), Affine(), Running(ones, ones), epilogue
    backward = x, Gradients(input=x.clone()), Saved(torch.ones(3, 3), x), Affine(), epilogue
    with targets.activate("cupy"):
        with pytest.raises(ValueError, match=message):
            run(kernels, "batch_norm_forward", *forward, stats=None, training=False, eps=0.0)
        with pytest.raises(ValueError, match=message):
            run(kernels, "batch_norm_backward", *backward, training=False)
