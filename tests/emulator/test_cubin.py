"""What is read from machine code, against the disassembler and against kernels of known behaviour."""

import re

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from gpu_nn2d._cupy_kernels.source import instantiate  # noqa: E402
from gpu_nn2d.triton_kernels import planning  # noqa: E402
from perf.emulator import compilers, cubin, cupy_compiler  # noqa: E402
from perf.emulator.cards import H100_CARD, T4_CARD  # noqa: E402
from perf.emulator.launches import CaughtLaunch  # noqa: E402

pytestmark = pytest.mark.offline


@triton.jit
def _five_loads(x, y, CHAINED: tl.constexpr):
    index = tl.arange(0, 128)
    total = tl.zeros_like(index)
    for row in tl.static_range(5):
        total += tl.load(x + (total if CHAINED else index) + 128 * row)
    tl.store(y + index, total)


@pytest.mark.parametrize(("chained", "waits"), [(False, 1), (True, 5)])
@pytest.mark.parametrize("capability", [80, 90])
def test_waits_tell_a_chain_of_loads_from_a_batch(chained, waits, capability):
    tensors = tuple(torch.zeros(2, 1024, dtype=torch.int32))
    launch = CaughtLaunch(
        "triton", planning.Launch(_five_loads, 1, 4, (chained,)), tensors, "planted", 1, 128
    )
    assert cubin.longest_wait(compilers.compile_launch(launch, capability).cubin(), capability) == waits


@pytest.mark.parametrize("capability", [75, 90])
def test_operations_and_branch_targets_are_those_of_the_disassembler(capability):
    _, code = cupy_compiler.compile_kernel(
        instantiate("pool/kernels.cu", "pool_merge", torch.float32), capability
    )
    listed = re.findall(r"/\*(\w{4})\*/\s+(?:@\S+ )?(\w+)(.*?);", cubin._dump(code, "-sass"))
    machine_code = cubin.instructions(code)
    for name, operation in ("LDG", cubin._GLOBAL_LOAD), ("BRA", cubin._BRANCH), ("EXIT", cubin._EXIT):
        expected = [int(address, 16) // 16 for address, found, _ in listed if found == name]
        assert (
            expected == [index for index, bits in enumerate(machine_code) if bits & 0x1FF == operation] != []
        )
    targets = {int(rest.split()[-1], 16) // 16 for _, name, rest in listed if name == "BRA"}
    assert cubin.branch_targets(machine_code, capability) == targets


@pytest.mark.parametrize(
    ("card", "threads", "registers", "shared_bytes", "resident"),
    [
        (H100_CARD, 256, 128, 0, 2),
        (H100_CARD, 256, 81, 0, 2),  # 88 registers
        (H100_CARD, 256, 80, 0, 3),
        (H100_CARD, 32, 16, 0, 32),
        (H100_CARD, 128, 32, 75 * 1024, 3),
        (T4_CARD, 256, 32, 0, 4),
    ],
)
def test_resident_blocks(card, threads, registers, shared_bytes, resident):
    assert card.resident_blocks(threads, registers, shared_bytes) == resident
