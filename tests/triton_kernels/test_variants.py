"""Every variant is executed against the reference, and assembled for a GPU."""

import re
import sys

import pytest
import torch

pytest.importorskip("triton")

from gpu_nn2d import triton_kernels
from gpu_nn2d.triton_kernels.batch_norm.kernels import finish_moments_kernel
from perf import workloads
from perf.emulator import compilers, cubin, launches
from perf.workloads import layers
from tests.support import targets
from tests.triton_kernels.cases import CASES, SAMPLE
from tests.triton_kernels.plans import int64_offsets

# Tile sizes and other numbers that select no code.
_SIZES = {"channels", "pixels", "columns", "rows", "register_tiles", "flat_channels", "before", "after"}
_SIZES |= {"factor_count", "max_plane_vectors", "max_partials", "partials"}
_SIZES |= {"SEGMENTS", "FIXED_WIDTH", "TABLE_ENTRIES", "planes", "results", "splits"}
_SIZES |= {"patches", "rows_per_step", "steps", "GROUPS"}


def _parameters(cases, int64=False, capability=90):
    marks = [] if capability == 90 else [pytest.mark.offline]
    return [
        pytest.param(
            case, small, int64, capability, id=f"{case}{'-int64' * int64}-sm_{capability}", marks=marks
        )
        for group in cases.values()
        for case, small in group
    ]


_FIELDS = "case", "small_device", "int64", "capability"
_FOR_OTHER_GPUS = SAMPLE if targets.THOROUGH else {name: group[:1] for name, group in SAMPLE.items()}
_EXECUTED = _parameters(CASES) + _parameters(SAMPLE, int64=True) + _parameters(_FOR_OTHER_GPUS, capability=80)


@pytest.mark.parametrize(_FIELDS, _EXECUTED)
def test_executes(case, small_device, int64, capability):
    with int64_offsets(int64), targets.activate("triton", small_device, capability=capability) as target:
        case.check(target)


@pytest.mark.offline
@pytest.mark.parametrize(_FIELDS, _EXECUTED + _parameters(SAMPLE, capability=100) * targets.THOROUGH)
def test_assembles_without_spills_or_atomics(request, case, small_device, int64, capability):
    if (compilers.version("triton"), capability, case) == ("triton 3.6.0", 100, SAMPLE["lrn"][0][0]):
        # A higher register limit would cure it, but leave an H100 room for three programs instead of four.
        reason = "CrossMapLRN2d's NCHW forward spills 16 bytes on sm_100 under Triton 3.6"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    with int64_offsets(int64):
        found = _launches_of(case, small_device)
    assert found
    for launch in found:
        compiled = compilers.compile_launch(launch, capability)
        assert cubin.resources(compiled.cubin()).spill_bytes == 0, launch.kernel
        assert not re.search(r"\b(atom|red)\.global", compiled.ptx), launch.kernel


def _options(found_launches):
    """Return each kernel's compile-time options, as (kernel, option, value)."""
    found = set()
    for launch in found_launches:
        plan = launch.plan
        for name, value in zip(plan.kernel.arg_names, (*launch.arguments, *plan.arguments), strict=True):
            if not name.isupper() or name == "ACTIVATION":
                continue
            for field, setting in value._asdict().items() if hasattr(value, "_asdict") else [(name, value)]:
                if field in _SIZES:
                    setting = setting > 0
                found.add((plan.kernel, field, setting > 1 if "vector" in field else setting))
    return found


def _launches_of(case, small_device):
    with launches.collecting("triton", launches.small_device("triton") if small_device else None) as found:
        case.run("cpu")
    return found


def _launches(cases):
    return [launch for group in cases.values() for each in group for launch in _launches_of(*each)]


def test_the_cases_reach_every_kernel():
    modules = [module for name, module in sys.modules.items() if name.startswith(triton_kernels.__name__)]
    kernels = {
        value for module in modules for name, value in vars(module).items() if name.endswith("_kernel")
    }
    kernels.discard(finish_moments_kernel)  # test_statistics.py and tests/distributed execute it.
    assert {launch.plan.kernel for launch in _launches(CASES)} >= kernels
    assert {launch.plan.kernel for launch in _launches(SAMPLE)} >= kernels


def test_the_cases_reach_every_option_that_the_workloads_do():
    with launches.collecting("triton") as found:
        for workload in workloads.load():
            for layout in workloads.LAYOUTS:
                y = layers.ours(workload, "meta")[0](
                    *layers.empty_inputs(workload, layout, "bfloat16", "meta")
                )
                y.backward(torch.empty_like(y))
    assert _options(found) - _options(_launches(CASES)) == set()
