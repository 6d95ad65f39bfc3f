"""Dtypes and layouts, against those of stock's own CUDA code."""

import itertools

import pytest
import torch

import gpu_nn2d
from gpu_nn2d._backends import log
from gpu_nn2d._ops.norm import group
from perf.emulator import launches
from tests.support import layers, targets
from tests.support.checks import BatchNormCase
from tests.support.layers import NAMES, SHAPE
from tests.support.tensors import DTYPES, LAYOUTS, assert_fresh, memory_format, name_of, random


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [(torch.bfloat16, "nchw"), (torch.bfloat16, "nhwc"), (torch.float16, "nhwc"), (torch.float32, "nhwc")],
    ids=name_of,
)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("backend", targets.NAMES, indirect=True)
def test_under_autocast(backend, name, dtype, layout):
    x = random(SHAPE, dtype, "cuda", layout).requires_grad_()
    with (
        torch.autocast("cuda", torch.bfloat16 if dtype is torch.float32 else dtype),
        log.recording() as calls,
    ):
        actual, expected = layers.ours(name, "cuda")(x), layers.stock(name, "cuda")(x)
    assert [call.backend for call in calls] == [backend]
    assert (actual.shape, actual.dtype, actual.stride()) == (
        expected.shape,
        expected.dtype,
        expected.stride(),
    )
    (grad_input,) = torch.autograd.grad(actual, x, torch.empty_like(actual))
    assert grad_input.dtype == dtype


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("parameters", ["weight bias", "weight", "bias", ""])
def test_the_torch_backend_differentiates_with_any_parameters(parameters, training):
    for dtype, layout, half_parameters in itertools.product(DTYPES, ("nchw", "nhwc"), (False, True)):
        case = BatchNormCase(
            SHAPE, dtype, layout, training, parameters=parameters, half_parameters=half_parameters
        )
        with gpu_nn2d.use_backend("torch"):
            _, results, _ = case.run("cuda")
        assert {name: results[name].shape for name in parameters.split()} == dict.fromkeys(
            parameters.split(), SHAPE[1:2]
        )


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_torch_backends_batch_norm_is_dense_for_any_strides(layout, training):
    for dtype, residual in itertools.product(DTYPES, (None, *LAYOUTS)):
        with gpu_nn2d.use_backend("torch"):
            _, results, _ = BatchNormCase(SHAPE, dtype, layout, training, "silu", residual).run("cuda")
        assert_fresh(results["output"], dtype, memory_format(layout))


@pytest.mark.parametrize("name", ["GroupNorm", "InstanceNorm2d"])
def test_a_torch_that_keeps_channels_last_is_followed(monkeypatch, name):
    monkeypatch.setattr(group, "stock_keeps_layout", lambda device, is_instance_norm: True)
    with launches.collecting("cupy"):
        y = layers.ours(name, "cuda")(random(SHAPE, torch.float32, "cuda", "nhwc"))
    assert_fresh(y, torch.float32, torch.channels_last)
