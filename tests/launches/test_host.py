"""What a call does on the host: what it compiles, allocates and keeps, and the measure of its time."""

import gc
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import pytest
import torch

import gpu_nn2d
from gpu_nn2d._cupy_kernels import runtime
from gpu_nn2d._ops import prepared
from gpu_nn2d.triton_kernels import runtime as triton_runtime
from gpu_nn2d.triton_kernels.softmax import kernels as softmax
from perf.__main__ import main
from perf.host import first_use, records, timing
from tests.support import layers
from tests.support.layers import NAMES, SHAPE
from tests.support.tensors import Allocations

LARGE = (128, SHAPE[1], 112, 112)  # It takes three launches each way.


def image(shape=SHAPE):
    x = torch.empty(shape, dtype=torch.bfloat16, device="cuda", memory_format=torch.channels_last)
    return x.requires_grad_()


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_large_batch_norm_makes_seven_allocations_and_six_launches(backend, deterministic):
    """Forward: the output, the statistics and the partial sums. Backward: three gradients, and scratch."""
    layer, x = layers.ours("BatchNorm2d", "cuda"), image(LARGE)

    def run():
        y = layer(x, activation="relu")
        torch.autograd.grad(y, [x, *layer.parameters()], y)

    step = timing.Routine(run, backend)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.use_deterministic_algorithms(deterministic)  # With it, `torch.empty` launches a fill.
    try:
        launches = timing.read(step).launches
    finally:
        torch.use_deterministic_algorithms(False)
    assert (torch.cuda.memory_stats()["allocation.all.allocated"] - before, launches) == (7, 6)


@pytest.mark.parametrize("name", NAMES)
def test_a_step_leaves_no_memory_behind(backend, name):
    prepared.forget()
    before = torch.cuda.memory_allocated()
    layer, x = layers.ours(name, "cuda"), image(LARGE)
    y = layer(x)
    with torch.autograd.set_multithreading_enabled(False):  # Its thread holds on to its last task a moment.
        torch.autograd.grad(y, x, y)
    del layer, x, y
    assert torch.cuda.memory_allocated() <= before


def test_running_out_of_memory_raises_torchs_error_before_any_launch(backend, received):
    x = torch.empty((1, 1, 1, 1), device="cuda").expand(2**16, SHAPE[1], 2**14, 2**14)
    with pytest.raises(torch.OutOfMemoryError):
        layers.ours("BatchNorm2d", "cuda")(x)
    assert received == []


def test_forward_compiles_backwards_kernels_beside_its_own(backend, monkeypatch):
    threads = []
    if backend == "triton":
        monkeypatch.setattr(
            "triton.knobs.compilation.listener", lambda **_: threads.append(threading.current_thread())
        )
        monkeypatch.setattr(triton_runtime, "_compiled", set())
        for kernel in softmax.forward_kernel, softmax.backward_kernel:
            kernel.device_caches.clear()
    else:
        real = runtime._compile
        monkeypatch.setattr(runtime, "_functions", {})
        monkeypatch.setattr(
            runtime, "_compile", lambda *job: threads.append(threading.current_thread()) or real(*job)
        )
    prepared.forget()
    y = gpu_nn2d.Softmax2d()(image())
    assert len({*threads, threading.current_thread()}) == 3
    y.backward(torch.empty_like(y))
    assert len(threads) == 2


def test_a_compilers_error_reaches_the_caller_and_the_next_call_works(backend, monkeypatch, received):
    def fail(*arguments, **options):
        raise OSError("the disk is full")

    x = image()
    prepared.forget()
    with monkeypatch.context() as patches:
        if backend == "triton":
            softmax.forward_kernel.device_caches.clear()
            patches.setattr(triton_runtime, "_compiled", set())
            patches.setattr("triton.compiler.compiler.get_cache_manager", fail)
        else:
            patches.setattr(runtime, "_functions", {})
            patches.setattr(runtime.source, "read", fail)
        with pytest.raises(OSError, match="the disk is full"):
            gpu_nn2d.Softmax2d()(x)
    gpu_nn2d.Softmax2d()(x)
    assert len(received) == 1 and gc.isenabled()


def test_a_kernel_that_is_first_needed_in_a_capture_compiles_on_no_other_thread(
    backend, monkeypatch, received
):
    x = image()
    gpu_nn2d.Softmax2d()(x)
    monkeypatch.setattr(triton_runtime, "_compiled", set())
    monkeypatch.setattr(runtime, "_functions", {})
    monkeypatch.setattr(threading.Thread, "start", lambda thread: pytest.fail("a thread was started"))
    prepared.forget()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        gpu_nn2d.Softmax2d()(x)
    assert [each.captured for each in received] == [False, True]


def test_compiling_leaves_the_warning_filters_alone(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton_runtime, "_compiled", set())
    for kernel in softmax.forward_kernel, softmax.backward_kernel:
        kernel.device_caches.clear()
    prepared.forget()
    before = list(warnings.filters)
    gpu_nn2d.Softmax2d()(image())
    assert warnings.filters == before


@pytest.mark.parametrize("name", NAMES)
def test_a_dispatch_mode_sees_every_allocation(backend, name):
    """Selective checkpointing hands back saved results in place of running an op, also a collective."""
    layer, x = layers.ours(name, "cuda"), image()
    layer(x)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    with Allocations() as seen:
        layer(x)
    assert len(set(seen.storages)) == torch.cuda.memory_stats()["allocation.all.allocated"] - before > 0


AFTER_THE_MAIN_THREAD = """
import threading, torch, gpu_nn2d

def train():
    threading.main_thread().join()
    for backend in "triton", "cupy":
        with gpu_nn2d.use_backend(backend):
            print(tuple(gpu_nn2d.Softmax2d()(x).shape))

x = torch.empty(2, 8, 5, 6, device="cuda")
threading.Thread(target=train).start()
"""


def test_kernels_compile_after_the_main_thread_has_ended():
    output = subprocess.check_output(
        [sys.executable, "-c", AFTER_THE_MAIN_THREAD], cwd=Path(__file__).parents[2], text=True
    )
    assert output.splitlines() == [str(SHAPE)] * 2


def test_the_measure_stores_a_ratio_for_each_case_and_backend(tmp_path, capsys):
    options = "--rounds", "2", "--update", "--results", str(tmp_path)
    assert main(["host", "pad_3", *options]) == 0
    assert main(["host", "resnet50", "pad_3", "--backend", "cupy", *options]) == 0
    rows = records.read(tmp_path / records.FILE_NAME).ratios
    assert [(row.case, row.backend) for row in rows] == [
        ("pad_3", "triton"),
        ("pad_3", "cupy"),
        ("resnet50", "cupy"),
    ]
    assert [(row.launches, row.stock_launches) for row in rows[:2]] == [(2, 3)] * 2
    assert 53 * 2 < rows[2].launches < rows[2].stock_launches
    assert all(0 < row.ratio < float("inf") for row in rows)
    assert "not on a GPU" in capsys.readouterr().out


def test_an_inference_step_launches_one_kernel_for_each_batch_norm(backend, received):
    step = timing.model_routine("resnet18", backend, training=False)
    timing.read(step)
    assert len(received) == 20 + 1  # and one for the pooling


def test_first_use_is_timed_in_a_new_process():
    assert min(first_use.measure("cupy", processes=1)) > 0
