"""The tuples that mirror the kernels' structs have the same field names, in the same order."""

import re

import pytest

from gpu_nn2d._cupy_kernels import planning, source
from gpu_nn2d._cupy_kernels.batch_norm import structs
from gpu_nn2d._cupy_kernels.common import gather_plan, per_pixel_plan, reduction_plan, tile_plan
from gpu_nn2d._cupy_kernels.group_norm import structs as group_structs
from gpu_nn2d._cupy_kernels.lrn import plan as lrn_plan
from gpu_nn2d._cupy_kernels.pool import launch as pool_launch
from gpu_nn2d._cupy_kernels.pool import plan as pool_plan

FORWARD, BACKWARD = "batch_norm/kernels/forward.cu", "batch_norm/kernels/backward.cu"
GROUP_FORWARD, GROUP_BACKWARD = "group_norm/kernels/forward.cu", "group_norm/kernels/backward.cu"
LRN, POOL = "lrn/kernels.cu", "pool/kernels.cu"


def fields(file, struct):
    """Return the names of a struct's leading pointers and doubles, and those of its other fields."""
    body = re.search(rf"^struct {struct} {{\n(.*?)^}};", source.read(file), re.MULTILINE | re.DOTALL)[1]
    before_methods = re.split(r"INLINE|template", re.sub(r"//.*|using .*|(?<=<)[^>]*", "", body))[0]
    leading, trailing = [], []
    for declaration in before_methods.split(";"):
        is_leading = not trailing and re.search(r"\*|PerChannel<|double ", declaration)
        (leading if is_leading else trailing).extend(re.findall(r"(\w+)\s*(?:,|$)", declaration))
    return leading, trailing


@pytest.mark.parametrize(
    ("mirror", "file", "struct"),
    [
        (structs.ForwardImages, FORWARD, "ForwardArgs"),
        (structs.StatisticsExchange, FORWARD, "StatisticsArgs"),
        (structs.ForwardLayer, FORWARD, "ForwardLayer"),
        (structs.BackwardImages, BACKWARD, "BackwardArgs"),
        (structs.BackwardLayer, BACKWARD, "BackwardLayer"),
        (group_structs.ForwardImages, GROUP_FORWARD, "ForwardArgs"),
        (group_structs.ForwardLayer, GROUP_FORWARD, "ForwardLayer"),
        (group_structs.BackwardImages, GROUP_BACKWARD, "BackwardArgs"),
        (group_structs.BackwardLayer, GROUP_BACKWARD, "BackwardLayer"),
        (pool_launch.ReducePointers, POOL, "ReduceArgs"),
    ],
)
def test_a_launcher_mirrors_the_pointers_and_doubles(mirror, file, struct):
    pointers_and_doubles, _ = fields(file, struct)
    assert list(mirror._fields) == pointers_and_doubles


@pytest.mark.parametrize(
    ("mirror", "file", "struct"),
    [
        (planning.Divisor, POOL, "Divisor"),
        (planning.Strides, POOL, "Strides"),
        (tile_plan.Staging, POOL, "Staging"),
        (tile_plan.AlignedCopy, POOL, "AlignedCopy"),
        (gather_plan.Axis, POOL, "Axis"),
        (gather_plan.GatherIntegers, POOL, "GatherArgs"),
        (pool_plan.ReduceIntegers, POOL, "ReduceArgs"),
        (pool_plan.MergeIntegers, POOL, "MergeArgs"),
        (pool_plan.BroadcastIntegers, POOL, "BroadcastArgs"),
        (per_pixel_plan.PixelTiling, LRN, "PixelTiling"),
        (lrn_plan.SettingsIntegers, LRN, "LrnSettings"),
        (lrn_plan.LrnIntegers, LRN, "LrnForwardArgs"),
        (lrn_plan.LrnIntegers, LRN, "LrnBackwardArgs"),
        (reduction_plan.BlockReduction, FORWARD, "BlockReduction"),
        (reduction_plan.MergePlan, FORWARD, "MergePlan"),
        (structs.WalkPlan, FORWARD, "WalkPlan"),
        (structs.EpiloguePlan, FORWARD, "EpiloguePlan"),
        (structs.ForwardLayerIntegers, FORWARD, "ForwardLayer"),
        (structs.ForwardIntegers, FORWARD, "ForwardArgs"),
        (structs.MergeLaunchIntegers, FORWARD, "StatisticsArgs"),
        (structs.BackwardLayerIntegers, BACKWARD, "BackwardLayer"),
        (structs.BackwardIntegers, BACKWARD, "BackwardArgs"),
        (structs.MergeLaunchIntegers, BACKWARD, "SumsArgs"),
        (group_structs.SweepPlan, GROUP_FORWARD, "SweepPlan"),
        (group_structs.OperandPlan, GROUP_FORWARD, "OperandPlan"),
        (group_structs.EpiloguePlan, GROUP_FORWARD, "EpiloguePlan"),
        (group_structs.LayerIntegers, GROUP_FORWARD, "ForwardLayer"),
        (group_structs.ForwardIntegers, GROUP_FORWARD, "ForwardArgs"),
        (group_structs.StatisticsIntegers, GROUP_FORWARD, "StatisticsArgs"),
        (group_structs.LayerIntegers, GROUP_BACKWARD, "BackwardLayer"),
        (group_structs.BackwardIntegers, GROUP_BACKWARD, "BackwardArgs"),
        (group_structs.SumsIntegers, GROUP_BACKWARD, "SumsArgs"),
    ],
)
def test_a_plan_mirrors_the_integers(mirror, file, struct):
    _, integers = fields(file, struct)
    assert list(mirror._fields) == integers
