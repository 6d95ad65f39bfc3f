"""Finds the launches of a call without running them."""

import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import gpu_nn2d
from gpu_nn2d import triton_kernels
from gpu_nn2d._backends import choice
from gpu_nn2d.triton_kernels import device, planning
from perf.triton_compile import collecting
from tests.support.triton_harness import SMALL_DEVICE


def plan_caches():
    modules = [module for name, module in sys.modules.items() if name.startswith(triton_kernels.__name__)]
    functions = {
        value for module in modules for value in vars(module).values() if hasattr(value, "cache_info")
    }
    return [function for function in functions if function.__module__ != device.__name__]


@contextmanager
def wide_offsets(wide=True):
    """Plan as if every tensor had more than 2^31 elements."""
    with ExitStack() as stack:
        if wide:
            stack.enter_context(mock.patch.object(planning, "_NARROW_LIMIT", 0))
            for cache in plan_caches():
                cache.cache_clear()
                stack.callback(cache.cache_clear)
        yield


@contextmanager
def planning_only(small_device=False):
    """Select Triton for tensors on any device, and collect its launches instead of running them."""
    gpu = SMALL_DEVICE if small_device else device.H100
    backend = choice.Backend("triton", triton_kernels)
    with (
        mock.patch.object(choice, "resolve", lambda name, where: backend),
        mock.patch.object(device, "describe", lambda index: gpu),
        gpu_nn2d.use_backend("triton"),
        collecting() as launches,
    ):
        yield launches


def kernel_name(plan):
    function = plan.kernel.fn
    return f"{function.__module__.removeprefix(triton_kernels.__name__)}.{function.__name__}"[1:]
