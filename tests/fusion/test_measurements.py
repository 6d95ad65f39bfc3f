"""The memory kept for backward is what the docs say."""

import pytest

from perf import saved_memory


@pytest.mark.parametrize(
    ("name", "change"), [("efficientnet_b0", -0.28), ("mobilenet_v2", -0.31), ("resnet50", 0)]
)
def test_memory_kept_for_backward(name, change):
    pytest.importorskip("torchvision")
    stock, fused = saved_memory.measure(name)
    assert fused / stock - 1 == pytest.approx(change, abs=0.005)
