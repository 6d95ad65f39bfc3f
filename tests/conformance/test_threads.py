"""Calls from several threads at once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gpu_nn2d
from gpu_nn2d._backends import log
from tests.support import layers, targets
from tests.support.layers import NAMES, SHAPE
from tests.support.tensors import random


def step_through_all_layers(backend, x, before_each=lambda: None):
    results = []
    with gpu_nn2d.use_backend(backend), log.recording(all_threads=False) as calls:
        for name in NAMES:
            layer, input = layers.ours(name, x.device), x.clone().requires_grad_()
            before_each()
            y = layer(input)
            grads = torch.autograd.grad(y, [input, *layer.parameters()], y.detach().sin())
            results += [y.detach(), *grads, *layer.buffers()]
    assert {call.backend for call in calls} == {backend}
    return results


@pytest.mark.parametrize("backend", targets.KERNEL_NAMES)
def test_each_thread_keeps_its_backend_and_gets_the_results_of_a_lone_call(backend):
    jobs = [(name, random(SHAPE, device=targets.DEVICE)) for name in (backend, backend, "torch", backend)]
    barrier = threading.Barrier(len(jobs))

    def in_step(job):
        try:
            return step_through_all_layers(*job, barrier.wait)
        except BaseException:
            barrier.abort()
            raise

    with targets.activate(backend, small_device=True):  # Split plans use scratch memory.
        with ThreadPoolExecutor(len(jobs)) as pool:
            together = list(pool.map(in_step, jobs))
        alone = [step_through_all_layers(*job) for job in jobs]
    torch.testing.assert_close(together, alone, rtol=0, atol=0)
