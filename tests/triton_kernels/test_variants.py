"""Every variant is executed against the reference, and compiled for a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from gpu_nn2d import triton_kernels
from perf import layers, workloads
from tests.support import targets
from tests.triton_kernels.cases import CASES, WIDE_CASES
from tests.triton_kernels.plans import kernel_name, planning_only, wide_offsets

ROOT = Path(__file__).parents[2]
# Tile sizes and other numbers that select no code.
_SIZES = {"channels", "pixels", "columns", "rows", "held", "packed", "before", "after"}
_SIZES |= {"SEGMENTS", "EVEN", "ENTRIES"}


def _parameters(cases, wide):
    return [
        pytest.param(case, small, wide, id=f"{case}{'-wide' * wide}")
        for group in cases.values()
        for case, small in group
    ]


@pytest.mark.parametrize(
    ("case", "small_device", "wide"), _parameters(CASES, False) + _parameters(WIDE_CASES, True)
)
def test_executes(case, small_device, wide):
    with wide_offsets(wide), targets.activate("triton", small_device) as target:
        case.check(target)


def _options(launches):
    """Return each kernel's compile-time options, as (kernel, option, value)."""
    found = set()
    for plan, arguments in launches:
        for name, value in zip(plan.kernel.arg_names, (*arguments, *plan.arguments), strict=True):
            if not name.isupper() or name == "ACTIVATION":
                continue
            for field, setting in value._asdict().items() if hasattr(value, "_asdict") else [(name, value)]:
                if field in _SIZES:
                    setting = setting > 0
                found.add((kernel_name(plan), field, setting > 1 if "vector" in field else setting))
    return found


def _launches(cases):
    launches = []
    for group in cases.values():
        for case, small_device in group:
            with planning_only(small_device) as some:
                case.run("cpu")
            launches += some
    return launches


def test_the_cases_reach_every_kernel():
    modules = [module for name, module in sys.modules.items() if name.startswith(triton_kernels.__name__)]
    kernels = {
        value for module in modules for name, value in vars(module).items() if name.endswith("_kernel")
    }
    assert {plan.kernel for plan, _ in _launches(CASES)} == kernels
    assert {plan.kernel for plan, _ in _launches(WIDE_CASES)} == kernels


def test_the_cases_reach_every_option_that_the_workloads_do():
    with planning_only() as launches:
        for workload in workloads.load():
            for layout in workloads.LAYOUTS:
                y = layers.ours(workload, "meta")[0](
                    *layers.empty_inputs(workload, layout, "bfloat16", "meta")
                )
                y.backward(torch.empty_like(y))
    assert _options(launches) - _options(_launches(CASES)) == set()


@pytest.mark.offline
@pytest.mark.parametrize("op", CASES)
def test_compiles_without_spills_or_atomics(op):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.triton_kernels.compile_cases", op]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    rows = json.loads(result.stdout)
    assert {row["capability"] for row in rows} == {80, 90, 100}
    assert [row for row in rows if row["spills"] or row["atomics"]] == []
