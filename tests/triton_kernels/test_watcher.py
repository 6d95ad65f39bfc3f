"""The checks around the interpreter catch the faults that they are there for."""

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from triton.runtime.errors import InterpreterError  # noqa: E402

from gpu_nn2d.triton_kernels import device  # noqa: E402
from perf.triton_interpreter import AccessError, watching  # noqa: E402

pytestmark = pytest.mark.offline


@triton.jit
def _copy(x, y, FAULT: tl.constexpr):
    index = tl.program_id(0) * 8 + tl.arange(0, 8)
    values = tl.load(x + index + (FAULT == "outside its tensor"))
    if FAULT == "reads what another":
        values = tl.load(y + index % 8)
    if FAULT == "no `other`":
        values = tl.load(x + index, index < 3)
    tl.store(y + (index % 8 if FAULT == "written twice" else index), values, index < 16 - (FAULT == "partly"))
    if FAULT == "no barrier":
        tl.load(y + index)


def _launch(fault):
    with watching() as launches:
        device.launch(device.Launch(_copy, 2, 1, (fault,)), -1, torch.ones(16), torch.empty(16))
    return launches


def test_counts_bytes():
    assert [launch.bytes for launch in _launch(None)] == [2 * 16 * 4]


@pytest.mark.parametrize(
    "fault",
    ["outside its tensor", "reads what another", "no `other`", "written twice", "partly", "no barrier"],
)
def test_catches(fault):
    with pytest.raises((AccessError, InterpreterError), match=fault):
        _launch(fault)
