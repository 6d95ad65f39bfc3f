"""Reaches into the planner of the Triton backend."""

from contextlib import ExitStack, contextmanager
from unittest import mock

from gpu_nn2d._ops import prepared
from gpu_nn2d.triton_kernels import planning


@contextmanager
def int64_offsets(forced=True):
    """Plan as if every tensor had more than 2^31 elements."""
    with ExitStack() as stack:
        if forced:
            stack.enter_context(mock.patch.object(planning, "_INT32_OFFSET_LIMIT", 0))
            prepared.forget()
            stack.callback(prepared.forget)
        yield
