"""What CuPy is handed. tests/launches follows it down to the driver."""

import pytest
import torch

from gpu_nn2d import functional, use_backend
from gpu_nn2d._cupy_kernels import source


@pytest.mark.parametrize("file", ["batch_norm/kernels/forward.cu", "pool/kernels.cu"])
def test_a_source_is_self_contained(file):
    text = source.read(file)
    assert "#include" not in text
    assert text.count("struct Divisor {") == 1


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
