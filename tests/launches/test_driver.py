"""The driver gets the code and the bytes that the executor does, on the right device and stream."""

import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import gpu_nn2d
from gpu_nn2d import _gpu, functional
from gpu_nn2d._backends import choice, log
from gpu_nn2d._ops import prepared
from perf.emulator import compilers, cubin, launches
from tests.cupy_kernels import variants
from tests.support import layers, manual, targets
from tests.support.checks import BatchNormCase, LayerCase
from tests.support.layers import NAMES, SHAPE
from tests.support.squeeze_excite import SqueezeExciteCase
from tests.triton_kernels.cases import SAMPLE


def reaching_new_templates(cases):
    """Yield the CuPy cases that launch a template which none before them did. Instantiations launch alike."""
    reached = set()
    for case in cases:
        with launches.collecting("cupy", launches.small_device("cupy")) as found:
            case.run("cpu")
        if targets.EVERY_VARIANT or not reached.issuperset(launch.kernel for launch in found):
            yield case
        reached.update(launch.kernel for launch in found)


# Each reaches every kernel of its backend. A case comes with whether it runs on the small device.
CASES = {
    "triton": [each for group in SAMPLE.values() for each in group],
    "cupy": [
        (case, True)
        for group in variants.CASES.values()
        for case in reaching_new_templates(case._replace(dtype=torch.bfloat16) for case in group)
    ],
}
# Arguments of other kinds: doubles, absent tensors, and an output of another dtype.
OTHERS = [
    (BatchNormCase((2, 70, 2, 2), torch.float64, activation="gelu"), False),
    (BatchNormCase((3, 4, 2, 5), parameters="bias", training=False, activation="silu"), False),
    (LayerCase("softmax2d", (2, 21, 16, 16), dtype=torch.float16, autocast=True), True),
]


def step(layer, x):
    y = layer(x)
    torch.autograd.grad(y, [x, *layer.parameters()], torch.empty_like(y))
    return y


def image(device="cuda", shape=SHAPE, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=device, requires_grad=True)


def assert_as_executed(received, planned):
    """Hold launches against what the executor would be given, which the other tests prove by its results."""
    assert len(received) == len(planned) >= 2
    for actual, launch in zip(received, planned, strict=True):
        expected = compilers.compile_launch(launch)
        assert (actual.grid, actual.block) == ((launch.blocks, 1, 1), (launch.threads, 1, 1))
        assert actual.shared_bytes == expected.shared_bytes
        assert actual.parameters == expected.parameters()
        assert cubin.code(actual.cubin) == cubin.code(expected.cubin())
        assert actual.name == cubin.code(actual.cubin)[0]


@pytest.mark.parametrize(
    ("backend", "case", "small_device"),
    [(name, *each) for name in targets.KERNEL_NAMES for each in CASES[name] + OTHERS],
    indirect=["backend"],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:invalid value")  # The cases give the reference the stub's unset memory.
def test_the_driver_gets_what_the_executor_runs(backend, case, small_device, received):
    planned = []
    gpu = launches.small_device(backend) if small_device else None
    with launches.observed(backend, planned.append, gpu), log.recording() as calls:
        case.run("cuda")
    halves = 2 if isinstance(case, SqueezeExciteCase) else 1
    assert [call.backend for call in calls] == [backend] * 2 * halves
    assert_as_executed(received, planned)


def test_64_bit_sizes_and_a_large_tile_reach_the_driver(backend, received):
    planned = []
    with launches.observed(backend, planned.append):
        step(gpu_nn2d.Softmax2d(), image(shape=(1, 150, 2**12, 2**12), dtype=torch.bfloat16))
    assert_as_executed(received, planned)
    assert backend != "cupy" or max(each.shared_bytes for each in received) > 48 * 1024


def test_pointers_and_scalars_arrive_in_order(backend, received):
    """Spelled out, with nothing of the emulator's in the expected bytes."""
    x = image()
    y = functional.local_response_norm(x, 4, alpha=2.0, beta=0.6, k=1.5)
    (launch,) = received
    packed = b"".join(launch.parameters)
    assert packed.startswith(struct.pack("2Q", x.data_ptr(), y.data_ptr()))
    assert struct.pack("3d", 2.0 / 4, 0.6, 1.5) in packed


@pytest.mark.parametrize("name", NAMES)
def test_backward_launches_from_autograds_thread(backend, name, received):
    step(layers.ours(name, "cuda"), image())
    assert [each.thread == threading.get_ident() for each in received] == [True] + [
        False
    ] * layers.backward_launches(name)


def test_backward_keeps_the_backend_after_its_block_has_ended(received):
    x = image()
    with gpu_nn2d.use_backend("cupy"):
        y = functional.softmax2d(x)
    y.backward(torch.empty_like(y))
    assert "softmax_backward" in received[1].name
    assert received[1].thread != threading.get_ident()


def test_a_thread_with_no_context_can_launch(backend, received):
    x = image()
    step(gpu_nn2d.Softmax2d(), x)  # This leaves the allocator a block, so it makes no CUDA call.

    def forward():
        with gpu_nn2d.use_backend(backend):
            functional.softmax2d(x)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(forward).result()
    assert len({each.thread for each in received}) == 3


@pytest.mark.parametrize("name", NAMES)
def test_launches_follow_the_tensors_device_and_its_current_stream(backend, name, received):
    streams = [torch.cuda.Stream(index) for index in range(2)]
    with torch.cuda.stream(streams[1]), torch.cuda.stream(streams[0]):
        for index in (0, 1, 0):
            step(layers.ours(name, f"cuda:{index}"), image(f"cuda:{index}"))
            assert torch.cuda.current_device() == 0
    step(layers.ours(name, "cuda"), image())
    steps = [(index, streams[index].cuda_stream) for index in (0, 1, 0)] + [(0, 0)]
    expected = [place for place in steps for _ in range(1 + layers.backward_launches(name))]
    assert [(each.device, each.stream) for each in received] == expected


@pytest.mark.parametrize("name", [*NAMES, "cumulative"])
def test_a_graph_captures_every_launch_and_nothing_synchronises(backend, name, received):
    cumulative = name == "cumulative"
    layer = gpu_nn2d.BatchNorm2d(SHAPE[1], momentum=None).cuda() if cumulative else layers.ours(name, "cuda")
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        x = image()
        step(layer, x)
    count = len(received)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
        step(layer, x)
    assert count >= 2
    assert [each.captured for each in received] == [False] * count + [True] * count


def test_the_manuals_graph_captures_a_whole_fused_step(backend, received):
    graphed = manual.run(manual.ROOT / "docs/host-time.md")["graphed"]
    channels = SHAPE[1]
    depthwise = nn.Conv2d(channels, channels, 3, groups=channels)  # the one kind that needs no cuBLAS
    model = nn.Sequential(
        depthwise, nn.BatchNorm2d(channels), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    )
    optimizer = torch.optim.SGD(model.cuda().parameters(), lr=0.1, momentum=0.9)
    images, labels = image().detach(), torch.zeros(SHAPE[0], dtype=torch.long, device="cuda")
    train = graphed(model, optimizer, images, labels)
    assert train(images, labels).shape == ()
    assert [each.captured for each in received] == [False] * 12 + [True] * 4


def test_the_stub_refuses_a_synchronisation_in_a_capture():
    x = torch.empty((), device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="captur"):
        x.item()


def test_a_launch_that_the_driver_refuses_raises(backend, received, monkeypatch):
    """Here, because it goes to a stream of the other device."""
    x, other = image(), torch.cuda.Stream(1).cuda_stream
    functional.softmax2d(x)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: other)
    prepared.forget()
    with pytest.raises(RuntimeError, match="refused by the stub driver"):
        functional.softmax2d(x)
    prepared.forget()
    assert len(received) == 1


def test_the_device_is_described_as_the_emulator_plans_for_it():
    assert _gpu.describe(torch.device("cuda", 0)) == _gpu.H100


def test_auto_takes_triton():
    assert choice.resolve("auto", torch.device("cuda", 0)).name == "triton"
