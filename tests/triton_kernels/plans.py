"""Reaches into the planner of the Triton backend."""

import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

from gpu_nn2d import triton_kernels
from gpu_nn2d.triton_kernels import device, planning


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
