"""The backends under test, and what each needs in order to run on this machine."""

import os
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import pytest
import torch

import gpu_nn2d
from gpu_nn2d._backends import log
from perf.emulator import execution, launches

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
EVERY_VARIANT = bool(os.environ.get("EVERY_VARIANT"))
# Whether to run the slow repetitions too. Without a GPU, they would take CI past half an hour.
THOROUGH = HAS_GPU or EVERY_VARIANT

KERNEL_NAMES = ("triton", "cupy")
NAMES = (*KERNEL_NAMES, "torch")


class Target(NamedTuple):
    name: str
    device: torch.device
    calls: list
    launches: list  # of `Executed`, whose `counts` are None on a GPU

    def assert_ran(self, *ops):
        """Check that exactly these ops ran since the last check, all on this backend."""
        assert [(call.op, call.backend) for call in self.calls] == [(op, self.name) for op in ops]
        self.calls.clear()

    def autocast(self):
        """CUDA's autocast, or the CPU's where that stands in for it."""
        return torch.autocast(self.device.type, dtype=torch.bfloat16)


@contextmanager
def activate(name, small_device=False, **emulation):
    """Select a backend. With `small_device`, tiny tensors get the launch plans of large ones.

    Without a GPU, each launch is executed as PTX, with `emulation` as the options of `execution.executing`.
    """
    with ExitStack() as stack:
        launched = []
        if name in KERNEL_NAMES:
            gpu = launches.small_device(name) if small_device else None
            running = _on_the_gpu(name, gpu) if HAS_GPU else execution.executing(name, gpu, **emulation)
            launched = stack.enter_context(running)
        stack.enter_context(gpu_nn2d.use_backend(name))
        yield Target(name, DEVICE, stack.enter_context(log.recording()), launched)


@contextmanager
def _on_the_gpu(name, gpu):
    pytest.importorskip(name)
    launched = []
    with launches.observed(name, lambda launch: launched.append(execution.Executed(launch.plan, None)), gpu):
        yield launched
