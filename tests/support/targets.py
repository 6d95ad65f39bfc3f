"""The backends under test, and what each needs in order to run on this machine."""

import importlib
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch

import gpu_nn2d
from gpu_nn2d._backends import log

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")

# Each module has a context manager `running(small_device)`. It makes the backend run here, under the
# memory checks that this machine allows, and yields a list that grows by one entry per launch.
_HARNESSES = {"triton": "tests.support.triton_harness", "cupy": "tests.support.cupy_harness"}
KERNEL_NAMES = tuple(_HARNESSES)
NAMES = (*KERNEL_NAMES, "torch")


class Target(NamedTuple):
    name: str
    device: torch.device
    calls: list
    launches: list

    def assert_ran(self, *ops):
        """Check that exactly these ops ran since the last check, all on this backend."""
        assert [(call.op, call.backend) for call in self.calls] == [(op, self.name) for op in ops]
        self.calls.clear()

    def autocast(self):
        """CUDA's autocast, or the CPU's where that stands in for it."""
        return torch.autocast(self.device.type, dtype=torch.bfloat16)


@contextmanager
def activate(name, small_device=False):
    """Select a backend. With `small_device`, tiny tensors get the launch plans of large ones."""
    with ExitStack() as stack:
        launches = []
        if name in _HARNESSES:
            launches = stack.enter_context(importlib.import_module(_HARNESSES[name]).running(small_device))
        stack.enter_context(gpu_nn2d.use_backend(name))
        yield Target(name, DEVICE, stack.enter_context(log.recording()), launches)
