"""The memory kept for backward is what the docs say."""

import pytest

from perf.memory import run as saved_memory


@pytest.mark.parametrize(
    ("name", "change"), [("efficientnet_b0", -0.38), ("mobilenet_v2", -0.31), ("resnet50", -0.05)]
)
def test_memory_kept_for_backward(name, change):
    pytest.importorskip("torchvision")
    assert saved_memory.measure(name).change == pytest.approx(change, abs=0.005)
