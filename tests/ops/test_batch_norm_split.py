"""Batch norm where several programs share each channel, in each way to cut a tensor and to merge its sums."""

import numpy as np
import pytest
import torch

import gpu_nn2d
from gpu_nn2d import functional
from tests.support import targets
from tests.support.checks import BatchNormCase
from tests.support.tensors import array, random

BACKENDS = pytest.mark.parametrize("backend", targets.KERNEL_NAMES)
CUTS = pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((40, 8, 17, 17), "nhwc"),
        ((40, 8, 16, 16), "nchw"),
        ((40, 8, 17, 17), "nchw"),
        ((227, 8, 3, 17), "nchw"),  # Some of these planes take 7 vectors, and some 8.
    ],
    ids=str,
)
# Of a mean and a variance. Triton's partial results hold a mean rounded to float32, which at 1000 ± 0.1 puts
# 5e-6 of noise into the variance. CuPy's also hold what the rounding took.
RELATIVE_ERRORS = {"cupy": (1e-6, 1e-5), "triton": (1e-5, 2e-5)}


@CUTS
@BACKENDS
def test_statistics_are_accurate(backend, shape, layout):
    with targets.activate(backend, small_device=True) as target:
        x = random(shape, device=target.device, layout=layout, mean=1000, std=0.1)
        x[:, 1] = 100.1
        x[:, 2] -= 1000
        x[0, 2, 0, 0] = 3000
        mean, variance = torch.zeros(2, shape[1], device=target.device)
        y = functional.batch_norm(x, mean, variance, training=True, momentum=1.0)
    assert len(target.launches) > 1
    assert not y[:, 1].any()
    exact = x.cpu().double()
    mean_error, variance_error = RELATIVE_ERRORS[backend]
    torch.testing.assert_close(mean.cpu().double(), exact.mean((0, 2, 3)), rtol=mean_error, atol=0)
    torch.testing.assert_close(variance.cpu().double(), exact.var((0, 2, 3)), rtol=variance_error, atol=0)


@CUTS
@BACKENDS
def test_nan_and_inf_stay_in_their_channels(backend, shape, layout):
    with targets.activate(backend, small_device=True) as target:
        x = random(shape, device=target.device, layout=layout)
        x[0, 0, 0, 0], x[-1, 3, -1, -1] = float("nan"), float("inf")  # beside their neighbours in memory
        mean, variance = torch.zeros(2, shape[1], device=target.device)
        y = functional.batch_norm(x.requires_grad_(), mean, variance, training=True, momentum=1.0)
        (grad,) = torch.autograd.grad(y, x, torch.randn_like(y))
    clean = [channel for channel in range(shape[1]) if channel not in (0, 3)]
    for tensor in (y, grad):
        assert tensor[:, [0, 3]].isnan().all() and tensor[:, clean].isfinite().all()


@pytest.mark.parametrize(("channels", "launches"), [(32, 3), (512, 2)])
@BACKENDS
def test_an_h100_merges_in_the_last_launch_or_before_it(backend, channels, launches):
    case = BatchNormCase(
        (1, channels, 2**20 // channels // 32 + 1, 32), torch.bfloat16, "nhwc", activation="relu"
    )
    with targets.activate(backend, both_orders=False) as target:
        case.check(target)
    assert len(target.launches) == 2 * launches


@pytest.mark.parametrize("momentum", [0.25, None])
@BACKENDS
def test_running_statistics_move_once_although_many_programs_hold_them(backend, momentum):
    stock = torch.nn.BatchNorm2d(8, momentum=momentum).double()
    with targets.activate(backend, small_device=True) as target:
        ours = gpu_nn2d.BatchNorm2d(8, momentum=momentum, device=target.device)
        for _ in range(2):
            x = random((40, 8, 17, 17), device=target.device, layout="nhwc")
            ours(x), stock(x.cpu().double())
    assert len(target.launches) == 2 * 2 and ours.num_batches_tracked == 2
    for name in ("running_mean", "running_var"):
        np.testing.assert_allclose(array(getattr(ours, name)), array(getattr(stock, name)), rtol=1e-5)
