"""Our own CUDA kernels, broken on purpose, must fail in the executor."""

from unittest import mock

import pytest
import torch

from gpu_nn2d import _gpu
from gpu_nn2d._cupy_kernels import source
from gpu_nn2d._gpu import H100
from perf.emulator import execution, launches
from perf.emulator.ptx import Fault
from tests.support import targets
from tests.support.checks import BatchNormCase, LayerCase

pytestmark = pytest.mark.offline

PAD = LayerCase("replication_pad2d", (2, 9, 9, 7), (1,))
SOFTMAX = LayerCase("softmax2d", (1, 19, 5, 7))
ODD_PLANES = LayerCase("softmax2d", (1, 19, 25, 27))
NORM = BatchNormCase((3, 5, 7, 7), torch.bfloat16)

BREAKS = {
    "no barrier after loading": (
        SOFTMAX,
        "finish_copies();\n    __syncthreads();",
        "finish_copies();",
        "^(hazard|undefined)",
    ),
    "no barrier before storing": (
        PAD,
        "__syncthreads();\n    result_tile.store",
        "result_tile.store",
        "^(hazard|undefined)",
    ),
    "no barrier in a block's reduction": (
        NORM,
        "__syncthreads();\n        Total total",
        "Total total",
        "^(hazard|undefined)",
    ),
    "barrier under a condition": (
        PAD,
        "__syncthreads();\n    result_tile.store",
        "if (threadIdx.x) __syncthreads();\n    result_tile.store",
        "^(divergence|hazard)",
    ),
    "shuffle under a condition": (
        SOFTMAX,
        "(thread & -WARP) >> shift",
        "thread >> shift",
        "^(divergence|undefined)",
    ),
    "read past the end": (NORM, "offset(access) <= remaining - V", "true", "out of bounds"),
    "write to a neighbour": (
        NORM,
        "y.address(access), z, access.valid",
        "y.address(access), z, access.valid ? 255 : 0",
        "^(hazard|out of bounds)",
    ),
    "misaligned vector": (
        ODD_PLANES,
        "(run_start & -V) + vector * V",
        "run_start + vector * V",
        "misaligned",
    ),
    "ends left out": (
        PAD,
        "vector.store_elements(target, valid_within<V>(start, run_length));",
        "",
        "unwritten",
    ),
    "a field too many": (PAD, "Axis rows, columns;", "Axis rows, columns, depth;", "takes .* bytes"),
}


@pytest.mark.parametrize("name", BREAKS)
def test_a_broken_kernel_is_caught(monkeypatch, name):
    case, right, wrong, message = BREAKS[name]
    read = source.read
    monkeypatch.setattr(source, "read", lambda file: read(file).replace(right, wrong))
    with targets.activate("cupy") as target, pytest.raises(Fault, match=message):
        case.check(target)


def test_a_wrong_formula_is_caught(monkeypatch):
    read = source.read
    monkeypatch.setattr(source, "read", lambda file: read(file).replace("value.grad - dot", "value.grad"))
    with targets.activate("cupy") as target, pytest.raises(AssertionError, match="Not equal to tolerance"):
        SOFTMAX.check(target)


def test_shared_memory_ends_where_the_plan_says():
    def halved(launch):
        execution.execute(
            launch._replace(plan=launch.plan._replace(shared_bytes=launch.plan.shared_bytes // 2))
        )

    with launches.diverted("cupy", halved), pytest.raises(Fault, match="out of bounds"):
        SOFTMAX.run("cpu")


def test_a_plan_may_take_only_the_shared_memory_that_the_launcher_asks_for():
    greedy = H100._replace(block_shared_bytes=3 * H100.block_shared_bytes)
    with (
        execution.executing("cupy"),
        mock.patch.object(_gpu, "describe", lambda device: greedy),
        pytest.raises(Fault, match=r"^refused.*shared memory"),
    ):
        LayerCase("softmax2d", (1, 1000, 6, 6)).run("cpu")
