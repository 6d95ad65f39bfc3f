"""`add_statistics`, on which the kernels that fuse more than an epilogue into batch norm build."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from gpu_nn2d import triton_kernels
from gpu_nn2d._norm_arguments import Running
from gpu_nn2d._ops.runner import runner
from gpu_nn2d._schedule import Schedule, signature_of
from gpu_nn2d.triton_kernels.batch_norm import add_statistics
from tests.support import targets
from tests.support.tensors import array, assert_matches, random


@pytest.mark.parametrize(
    ("shape", "layout", "momentum"), [((5, 2, 40, 64), "nchw", 0.25), ((9, 27, 9, 9), "nhwc", None)]
)
def test_two_launches_write_the_statistics_and_the_running_averages(shape, layout, momentum):
    channels, eps, rate = shape[1], 1e-3, 0.25
    with targets.activate("triton", small_device=True) as target:
        x = random(shape, torch.bfloat16, target.device, layout) + 2
        mean, var, stats = (torch.ones(size, device=x.device) for size in (channels, channels, (3, channels)))
        counter = torch.tensor(3, device=x.device)  # This is the fourth batch, so both cases have one rate.
        tensors, schedule = (x, stats, mean, var, counter), Schedule(x.device)
        x_buffer, stats_buffer, *running = (schedule.input(signature_of(tensor)) for tensor in tensors)
        add_statistics(schedule, x_buffer, Running(*running, momentum), stats=stats_buffer, eps=eps)
        runner(schedule, triton_kernels)(*tensors)
    assert len(target.launches) == 2

    values = np.moveaxis(array(x), 1, 0).reshape(channels, -1)
    assert_matches(stats[0], values.mean(1))
    assert_matches(stats[1], (values.var(1) + eps) ** -0.5)
    assert stats[2].tolist() == [values.shape[1]] * channels
    assert_matches(mean, 1 - rate + rate * values.mean(1))
    assert_matches(var, 1 - rate + rate * values.var(1, ddof=1))
    assert counter == 4
