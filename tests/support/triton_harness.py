"""Runs the Triton backend in the tests: on the GPU, or in the interpreter with every access checked."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from gpu_nn2d.triton_kernels import device

# So few processors, and so small a "large", that a few thousand elements are split and looped over.
SMALL_DEVICE = device.Device(processors=1, large_bytes=0)


@contextmanager
def _counting():
    launches, launch = [], device.launch

    def counted(plan, *arguments):
        launches.append(mock.Mock(plan=plan))
        launch(plan, *arguments)

    with mock.patch.object(device, "launch", counted):
        yield launches


@contextmanager
def running(small_device):
    with ExitStack() as stack:
        if small_device:
            stack.enter_context(mock.patch.object(device, "describe", lambda index: SMALL_DEVICE))
        if torch.cuda.is_available():
            yield stack.enter_context(_counting())
        else:
            from perf.triton_interpreter import watching

            yield stack.enter_context(watching())
