"""The few lines that talk to the driver: against stand-ins everywhere, and for real on a GPU."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from gpu_nn2d import functional, use_backend
from gpu_nn2d._cupy_kernels import runtime, source
from gpu_nn2d._cupy_kernels.plan import H100, Launch

KERNEL = source.instantiate("pool.cu", "pool_merge", torch.float32)
PLAN = Launch.of(KERNEL, 7, 512, 3, (4, 5), block=128)


@pytest.fixture
def driver(monkeypatch):
    """Two H100s whose current streams are 100 and 101, and a CuPy that records its launches."""
    state = SimpleNamespace(current=0, launches=[], module=mock.Mock())

    @contextmanager
    def guard(device):
        previous, state.current = state.current, device.index
        yield
        state.current = previous

    state.function = state.module.return_value.get_function.return_value
    state.function.side_effect = lambda *args, **kwargs: state.launches.append((state.current, args, kwargs))
    streams = SimpleNamespace(from_external=lambda stream: stream.__cuda_stream__())
    cupy = SimpleNamespace(RawModule=state.module, cuda=SimpleNamespace(Stream=streams))
    properties = SimpleNamespace(multi_processor_count=132, shared_memory_per_multiprocessor=228 * 1024)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: state.current)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 100 + index)
    monkeypatch.setattr(torch.cuda, "device", guard)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    yield state
    for function in (runtime._compiled, runtime._stream, runtime.describe):
        function.cache_clear()


@pytest.mark.offline
@pytest.mark.parametrize("index", [0, 1])
def test_a_launch_uses_the_tensors_device_and_its_current_stream(driver, index):
    tensor, device = torch.empty(3), torch.device("cuda", index)
    for _ in range(2):
        runtime.launch(device, PLAN, (tensor, None), (0.5,))

    current, (grid, block, (argument,)), options = driver.launches[1]
    assert (current, driver.current, grid, block) == (index, 0, (7,), (128,))
    assert options == {"shared_mem": 512, "stream": (0, 100 + index)}
    assert argument.size == 1  # or CuPy would refuse it
    assert argument.view(np.int64).tolist() == [tensor.data_ptr(), 0, np.float64(0.5).view(np.int64), 3, 4, 5]
    assert runtime.describe(device) == H100
    assert driver.function.max_dynamic_shared_size_bytes == H100.tile_bytes
    driver.module.assert_called_once_with(
        code=source.read("pool.cu"), options=source.OPTIONS, name_expressions=(KERNEL.name,)
    )


@pytest.mark.offline
def test_an_error_in_a_launch_is_raised(driver):
    driver.function.side_effect = RuntimeError("CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES")
    with pytest.raises(RuntimeError, match="OUT_OF_RESOURCES"):
        runtime.launch(torch.device("cuda", 0), PLAN, (None, None))


@pytest.mark.parametrize("file", ["batch_norm.cu", "pool.cu"])
def test_a_source_is_self_contained(file):
    text = source.read(file)
    assert "#include" not in text
    assert text.count("struct Divisor {") == 1


def test_cupy_wraps_a_borrowed_stream():
    pytest.importorskip("cupy")
    assert [runtime._stream.__wrapped__(handle).ptr for handle in (0, 0x7F00)] == [0, 0x7F00]


@pytest.mark.gpu
def test_cupy_allocates_nothing_and_follows_a_side_stream_into_a_graph():
    cupy = pytest.importorskip("cupy")
    x, side, graph = torch.randn(4, 19, 33, 33, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with use_backend("cupy"):
        functional.softmax2d(x)
        with torch.cuda.graph(graph, stream=side):
            y = functional.softmax2d(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, x.softmax(1))
    assert cupy.get_default_memory_pool().total_bytes() == 0
