"""Cross-entropy's structs, and the plans that the shared suite's small tensors do not reach."""

import pytest
import torch

from gpu_nn2d._cupy_kernels.cross_entropy import plan
from tests.cupy_kernels.test_structs import fields
from tests.support import targets
from tests.support.cross_entropy import CrossEntropyCase as Case


@pytest.mark.parametrize(
    ("mirror", "struct"),
    [
        (plan.TargetsIntegers, "Targets"),
        (plan.LabelledTiling, "LabelledTiling"),
        (plan.MapStrides, "MapStrides"),
        (plan.ForwardIntegers, "CrossEntropyForwardArgs"),
        (plan.FinishIntegers, "CrossEntropyFinishArgs"),
        (plan.BackwardIntegers, "CrossEntropyBackwardArgs"),
    ],
)
def test_a_plan_mirrors_the_integers(mirror, struct):
    leading, trailing = fields("cross_entropy/kernels.cu", struct)
    assert list(mirror._fields) == (leading + trailing)[-len(mirror._fields) :]


@pytest.mark.parametrize("layout", ["nchw", "nhwc", "nhwc_unaligned"])
@pytest.mark.parametrize("plane", [(16, 20), (15, 21)], ids=["whole vectors", "odd"])
def test_a_block_takes_several_tiles(monkeypatch, plane, layout):
    with targets.activate("cupy", small_device=True) as target:
        monkeypatch.setattr(plan, "_MAX_PARTIALS_PER_SM", 1)
        Case((30, 19, *plane), torch.bfloat16, layout, weighted=True).check(target)
    forward, _, backward = (launch.plan for launch in target.launches)
    assert forward.grid < backward.grid
