"""Triton's direct launch sends the driver what its ordinary launch does, and gives way to it when it must."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from itertools import chain
from unittest import mock

import pytest
import torch
import triton
from triton import knobs

import gpu_nn2d
from gpu_nn2d import _gpu, triton_kernels
from gpu_nn2d._ops import prepared
from gpu_nn2d.triton_kernels import runtime
from perf.emulator import launches, triton_compiler
from tests.support import layers
from tests.support.checks import BatchNormCase, LayerCase
from tests.support.layers import SHAPE
from tests.triton_kernels.cases import CASES, SAMPLE
from tests.triton_kernels.plans import int64_offsets


@pytest.fixture(autouse=True)
def _nothing_prepared():
    prepared.forget()
    yield
    prepared.forget()


@pytest.fixture(autouse=True)
def _with_the_emulators_code():
    """These tests compare launches, not code. test_driver.py compares the code of the two compilations."""
    with triton_compiler.reusing_ptx():
        yield


@contextmanager
def both_ways(received, small_device=False):
    """Make each launch twice, on the same tensors: in the ordinary way, and then directly."""

    def bind(schedule, upcoming):
        return [[either.then, either.otherwise] for (either,) in runtime.bind(schedule, None)]

    gpu = launches.small_device("triton")
    planning = mock.patch.object(_gpu, "describe", lambda where: gpu) if small_device else nullcontext()
    with mock.patch.object(triton_kernels, "bind", bind), planning:
        yield
    assert len(received) >= 4
    assert received[::2] == received[1::2]


@pytest.mark.parametrize(("case", "small_device"), list(chain(*CASES.values())), ids=str)
def test_every_variant(case, small_device, received):
    with both_ways(received, small_device):
        case.run("cuda")


@pytest.mark.parametrize(("case", "small_device"), list(chain(*SAMPLE.values())), ids=str)
def test_every_kernel_with_64_bit_offsets(case, small_device, received):
    with int64_offsets(True), both_ways(received, small_device):
        case.run("cuda")


def test_one_plan_with_other_dtypes_alignments_and_absent_tensors(received):
    softmax, norm = LayerCase("softmax2d", SHAPE, dtype=torch.float16), BatchNormCase(SHAPE, torch.float16)
    cases = [
        softmax,
        softmax._replace(dtype=torch.bfloat16),
        softmax._replace(autocast=True),
        softmax._replace(layout="nchw_unaligned"),
        softmax._replace(grad_layout="nchw_unaligned"),
        norm,
        norm._replace(dtype=torch.bfloat16),
        norm._replace(half_parameters=True),
        norm._replace(layout="nchw_unaligned"),
        norm._replace(residual="nchw"),
        norm._replace(residual="nchw_unaligned"),
        norm._replace(parameters="weight"),
        norm._replace(frozen="input"),
    ]
    with both_ways(received):
        for case in cases * 2:  # the second time from the caches
            case.run("cuda")
    assert len({each.cubin for each in received}) > len(cases)


def test_parameters_at_any_address_and_a_changing_momentum(received):
    layer, flat = layers.ours("BatchNorm2d", "cuda"), torch.empty(64, device="cuda")
    with both_ways(received):
        for start in range(4):
            layer.weight.data, layer.running_var = flat[start:][:8], flat[2 * start :][8:16]
            layer.momentum = 1 / (1 + start)
            step(layer)
    assert len({each.cubin for each in received}) == 2


def step(layer, where="cuda"):
    x = torch.empty(SHAPE, device=where, requires_grad=True)
    y = layer(x)
    torch.autograd.grad(y, [x, *layer.parameters()], torch.empty_like(y))


def test_streams_devices_and_threads(received):
    def work(index, stream):
        with torch.cuda.stream(stream):
            torch.cuda.set_device(0)
            step(layers.ours("BatchNorm2d", f"cuda:{index}"), f"cuda:{index}")

    jobs = [(index, stream) for index in (0, 1) for stream in (None, torch.cuda.Stream(index))]
    with both_ways(received):
        for job in jobs * 2:
            with ThreadPoolExecutor(1) as new_thread:
                new_thread.submit(work, *job).result()
    assert {(each.device, each.stream) for each in received} == {
        (index, stream.cuda_stream if stream else 0) for index, stream in jobs
    }


@pytest.fixture
def ordinary():
    """Counts the ordinary launches."""
    with mock.patch.object(runtime, "_launch", wraps=runtime._launch) as launch:
        yield launch


@pytest.mark.parametrize("prepared_first", [True, False])
@pytest.mark.parametrize("chained", [True, False])
@pytest.mark.parametrize("name", ["launch_enter_hook", "launch_exit_hook"])
def test_a_launch_hook_fires_while_it_is_set(name, chained, prepared_first, ordinary, received):
    layer, seen = gpu_nn2d.Softmax2d(), []

    def hook(metadata):
        seen.append(metadata.get()["name"])

    if prepared_first:
        step(layer)
    hooks = getattr(knobs.runtime, name)
    with (
        mock.patch.object(hooks, "calls", [hook]) if chained else mock.patch.object(knobs.runtime, name, hook)
    ):
        step(layer)
    step(layer)
    assert seen == ["forward_kernel", "backward_kernel"]
    assert (ordinary.call_count, len(received)) == (2, 4 + 2 * prepared_first)


def test_a_hook_that_is_none_is_no_hook(ordinary, received):
    with mock.patch.object(knobs.runtime, "launch_enter_hook", None):
        step(gpu_nn2d.Softmax2d())
    assert (ordinary.call_count, len(received)) == (0, 2)


def test_an_unknown_launcher_gets_the_ordinary_launch(ordinary, received, monkeypatch):
    driver = triton.runtime.driver.active

    class CudaLauncher(driver.launcher_cls):
        def __call__(self, *arguments):
            super().__call__(*arguments)

    monkeypatch.setattr(driver, "launcher_cls", CudaLauncher)
    for _ in range(2):
        step(gpu_nn2d.Softmax2d())
    assert (ordinary.call_count, len(received)) == (4, 4)
