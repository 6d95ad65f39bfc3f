"""What only a real GPU can show."""

import math

import pytest
import torch
import torch.nn.functional as F

import gpu_nn2d
from gpu_nn2d._backends import log
from perf import workloads
from tests.fusion.models import batch, network, twins
from tests.support import layers, manual, targets
from tests.support.checks import BatchNormCase, LayerCase
from tests.support.cross_entropy import CrossEntropyCase
from tests.support.group_norm import GroupNormCase
from tests.support.layers import NAMES, SHAPE
from tests.support.tensors import random

pytestmark = pytest.mark.gpu


def step(layer, x):
    y = layer(x)
    return y.detach(), torch.autograd.grad(y, x, y.detach())[0]


@pytest.mark.parametrize("name", NAMES)
def test_runs_on_the_current_stream(kernel_target, name):
    layer, values = layers.ours(name, "cuda"), random(SHAPE, device="cuda")
    expected = step(layer, values.clone().requires_grad_())
    x = torch.full_like(values, math.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # On any other stream, a kernel would now read the NaNs.
        actual = step(layer, x.copy_(values).requires_grad_())
    torch.cuda.synchronize()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", [*NAMES, "cumulative"])
def test_a_cuda_graph_captures_forward_and_backward(kernel_target, name):
    cumulative = name == "cumulative"
    layer = gpu_nn2d.BatchNorm2d(SHAPE[1], momentum=None).cuda() if cumulative else layers.ours(name, "cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        x = random(SHAPE, device="cuda").requires_grad_()
        step(layer, x)
    with torch.cuda.graph(graph, stream=stream):
        captured = step(layer, x)
    values = random(SHAPE, device="cuda")
    x.detach().copy_(values)
    graph.replay()
    torch.testing.assert_close(captured, step(layer, values.requires_grad_()), rtol=0, atol=0)
    assert not cumulative or layer.num_batches_tracked.item() == 3


def test_the_manuals_graph_trains_as_eager_steps_do(kernel_target):
    graphed = manual.run(manual.ROOT / "docs/host-time.md")["graphed"]
    eager, captured = twins(network(momentum=None), torch.float32)
    gpu_nn2d.fuse(eager)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9) for model in (eager, captured)]
    batches = [
        (batch(dtype=torch.float32, layout="nhwc"), torch.randint(3, [3], device="cuda")) for _ in range(4)
    ]

    def train_eagerly(images, labels):
        optimizers[0].zero_grad()
        with kernel_target.autocast():
            loss = F.cross_entropy(eager(images), labels)
        loss.backward()
        optimizers[0].step()
        return loss.detach()

    train = graphed(captured, optimizers[1], *batches[0])
    assert {call.backend for call in kernel_target.calls} == {kernel_target.name}
    for _ in range(3):  # as the manual's warm-up
        train_eagerly(*batches[0])
    for each in batches[1:]:
        torch.testing.assert_close(train(*each), train_eagerly(*each))
    torch.testing.assert_close(captured.state_dict(), eager.state_dict())
    assert captured[1].num_batches_tracked == 6


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("backend", targets.KERNEL_NAMES)
def test_backward_on_autograds_own_thread(backend, name):
    """Within `use_backend`, as in all other tests, backward stays on the calling thread."""
    layer, x = layers.ours(name, "cuda"), random(SHAPE, device="cuda").requires_grad_()
    with targets.activate(backend):
        _, expected = step(layer, x)
        y = layer(x)
    with log.recording() as everywhere, log.recording(all_threads=False) as here:
        (actual,) = torch.autograd.grad(y, x, y.detach())
    assert ([call.backend for call in everywhere], here) == ([backend], [])
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", NAMES)
def test_runs_on_the_device_of_the_tensor(kernel_target, name):
    x = random(SHAPE)
    results = [step(layers.ours(name, f"cuda:{i}"), x.to(f"cuda:{i}").requires_grad_()) for i in range(2)]
    assert results[1][0].device.index == 1
    assert torch.cuda.current_device() == 0
    torch.testing.assert_close(results[0], results[1], check_device=False)


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("name", NAMES)
def test_dtype_and_layout_are_those_of_stock(target, name, layout):
    x = random(SHAPE, torch.bfloat16, "cuda", layout)
    with target.autocast():
        actual, expected = layers.ours(name, "cuda")(x), layers.stock(name, "cuda")(x)
    assert (actual.dtype, actual.stride()) == (expected.dtype, expected.stride())


_FUNCTIONS = {
    "LocalResponseNorm": "local_response_norm",
    "CrossMapLRN2d": "cross_map_lrn2d",
    "Softmax2d": "softmax2d",
    "ReplicationPad2d": "replication_pad2d",
    "ReflectionPad2d": "reflection_pad2d",
    "AdaptiveAvgPool2d": "adaptive_avg_pool2d",
}
# Large enough for split plans, and small enough for the NumPy references.
_LARGE = [
    workload
    for workload in workloads.load()
    if 4e6 <= math.prod(workload.shape) <= 9e6 and len(workload.shape) == 4 and not workload.activation_first
]


def case_of(workload, layout):
    shape, dtype, residual = workload.shape, torch.bfloat16, layout if workload.residual else None
    if workload.is_batch_norm:
        return BatchNormCase(shape, dtype, layout, workload.training, workload.activation, residual)
    if workload.is_norm:
        groups = workload.args.get("num_groups")
        widen = groups is not None and workload.autocast and not workload.keep_dtype
        return GroupNormCase(shape, groups, dtype, layout, workload.activation, residual, widen=widen)
    if workload.is_loss:
        return CrossEntropyCase(shape, dtype, layout, weighted=workload.class_weights, autocast=True)
    return LayerCase(_FUNCTIONS[workload.layer], shape, tuple(workload.args.values()), dtype, layout)


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("workload", _LARGE, ids=lambda workload: workload.id)
def test_workloads_at_full_size(kernel_target, workload, layout):
    case_of(workload, layout).check(kernel_target)


def test_more_than_2_to_the_31_elements(kernel_target):
    if torch.cuda.mem_get_info()[0] < 40e9:
        pytest.skip("needs 40 GB of free GPU memory")
    x = torch.randn(2**31 // (8 * 81) + 3, 8, 9, 9, dtype=torch.float16, device="cuda")
    for name in NAMES:
        layer = layers.ours(name, "cuda").eval()
        torch.testing.assert_close(layer(x)[-2:], layer(x[-2:].clone()))
    y = layers.ours("BatchNorm2d", "cuda")(x)[-2:].float()
    torch.testing.assert_close(
        y, F.batch_norm(x[-2:].float(), x.new_zeros(8).float(), x.new_ones(8).float()), atol=5e-3, rtol=0
    )
    del x
    torch.cuda.empty_cache()
