"""The executor on what Triton makes of small kernels: sound ones, and ones with a planted mistake."""

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from gpu_nn2d.triton_kernels import planning  # noqa: E402
from perf.emulator import ptx  # noqa: E402
from perf.emulator.execution import execute  # noqa: E402
from perf.emulator.launches import CaughtLaunch  # noqa: E402

pytestmark = pytest.mark.offline


@triton.jit(do_not_specialize=["start", "stride", "count"])
def _copy(x, y, start, stride, count, FLAW: tl.constexpr):
    index = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    source, target, mask = start + index * stride, index, index < count
    if FLAW == "alignment":
        source, mask = tl.multiple_of(start + index, 8), None
    elif FLAW == "contiguity":
        source, mask = tl.max_contiguous(tl.multiple_of(index * stride, 8), 8), None
    elif FLAW == "mask":
        source, mask = index, tl.max_constancy(mask, 8)
    elif FLAW == "overlap":
        target = index % 1024
    elif FLAW == "short":
        mask = index < count - 1
    values = tl.load(x + source, mask)
    if FLAW == "another program's output":
        values = tl.load(y + index % 1024)
    tl.store(y + target, values.to(y.dtype.element_ty), mask)


@triton.jit
def _rotate_through_memory(x, scratch, y, BARRIER: tl.constexpr):
    index = tl.arange(0, 1024)
    tl.store(scratch + index, tl.load(x + index))
    if BARRIER:
        tl.debug_barrier()
    tl.store(y + index, tl.load(scratch + (index + 516) % 1024))


@triton.jit
def _transpose_and_sum(x, y, sums):
    where = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tile = tl.load(x + where)
    tl.store(y + where, tl.trans(tile))
    tl.store(sums + tl.arange(0, 64), tl.sum(tile.to(tl.float32), 0))


def launch(kernel, programs, *arguments):
    plan = planning.Launch(kernel, programs, warps=4, arguments=())
    return execute(CaughtLaunch("triton", plan, arguments, kernel.__name__, blocks=programs, threads=128))


def copy(x, y, flaw="", start=0, stride=1):
    return launch(_copy, triton.cdiv(len(y), 1024), x, y, start, stride, len(y), flaw)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_halves_convert_and_round_as_in_torch(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    as_float32 = torch.empty(len(every))
    copy(every, as_float32)
    torch.testing.assert_close(as_float32, every.float(), rtol=0, atol=0, equal_nan=True)
    ties = as_float32[1:] / 2 + as_float32[:-1] / 2
    anything = torch.randint(-(2**31), 2**31, (2**16,), dtype=torch.int32).view(torch.float32)
    values = torch.cat([ties, ties.nextafter(as_float32[1:]), ties.nextafter(as_float32[:-1]), anything])
    rounded = torch.empty(len(values), dtype=dtype)
    copy(values, rounded)
    torch.testing.assert_close(rounded, values.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_a_transpose_and_a_sum_pass_through_shared_memory():
    x = torch.randn(64, 64).half()
    y, sums = torch.empty_like(x), torch.empty(64)
    counts = launch(_transpose_and_sum, 1, x, y, sums)
    assert torch.equal(y, x.T) and counts.barriers and counts.shuffles
    torch.testing.assert_close(sums, x.float().sum(0))
    assert counts.tensors[0] == ptx.TensorTraffic(
        size=8192, read=8192, written=0, loads={16: 8192}, stores={}, block_sectors=256, block_bytes=8192
    )


def test_sectors_and_bytes_are_counted():
    x, y = torch.randn(8192), torch.empty(1024)
    counts = copy(x, y, stride=8)
    assert torch.equal(y, x[::8])
    assert (counts.loads.sectors, counts.loads.efficiency, counts.stores.block_efficiency) == (1024, 1 / 8, 1)
    assert [(traffic.read, traffic.written) for traffic in counts.tensors] == [(4096, 0), (0, 4096)]


def test_a_false_alignment_hint_faults():
    x, y = torch.randn(2048), torch.empty(1024)
    copy(x, y, "alignment", start=8)
    assert torch.equal(y, x[8:1032])
    with pytest.raises(ptx.Fault, match=r"(?s)^misaligned.*test_triton_kernels\.py:\d+"):
        copy(x, y, "alignment", start=1)


def test_a_false_contiguity_hint_gives_wrong_values():
    x, y = torch.randn(2048), torch.empty(1024)
    copy(x, y, "contiguity", stride=2)
    assert torch.equal(y[::8], x[::16]) and not torch.equal(y, x[::2])


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ("mask", "out of bounds"),
        ("overlap", "stored twice"),
        ("short", "unwritten: 4 bytes of tensor 1"),
        ("another program's output", "hazard"),
    ],
)
def test_a_planted_mistake_faults(flaw, message):
    with pytest.raises(ptx.Fault, match=message):
        copy(torch.randn(2048), torch.empty(2001), flaw)


def test_a_load_of_what_the_program_stored_needs_a_barrier():
    x, scratch, y = torch.randn(3, 1024)
    launch(_rotate_through_memory, 1, x, scratch, y, True)
    assert torch.equal(y, x.roll(-516))
    with pytest.raises(ptx.Fault, match="undefined"):
        launch(_rotate_through_memory, 1, x, scratch, y, False)
