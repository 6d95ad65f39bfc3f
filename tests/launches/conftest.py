"""These tests run on "cuda" under the stub driver, where launches are real and values are not.

python -m perf.emulator.stub_driver -m pytest tests/launches
"""

import pytest
import torch

from gpu_nn2d._backends import choice
from gpu_nn2d._ops.norm import group
from perf.emulator import stub_driver
from tests.support import targets


@pytest.fixture(autouse=True)
def _without_cudnn():
    """It cannot run here, so stock takes torch's own kernels."""
    assert stub_driver.is_active(), __doc__
    with torch.backends.cudnn.flags(enabled=False):
        yield


@pytest.fixture(autouse=True)
def _tensors_print_without_values(monkeypatch):
    """Printing one in a failure's report would allocate by a count that no kernel has computed."""
    monkeypatch.setattr(torch.Tensor, "__repr__", lambda x: f"tensor({x.shape}, {x.stride()}, {x.dtype})")


@pytest.fixture(autouse=True, scope="session")
def _stock_has_been_asked_for_its_layouts():
    """That takes launches of stock's, which a test would otherwise count as ours."""
    for is_instance_norm in (False, True):
        group.stock_keeps_layout(torch.device("cuda", 0), is_instance_norm=is_instance_norm)


@pytest.fixture(params=targets.KERNEL_NAMES)
def backend(request, monkeypatch):
    """Select each backend as GPU_NN2D_BACKEND does. `use_backend` keeps backward off autograd's thread."""
    monkeypatch.setattr(choice.setting, "name", request.param)
    return request.param


@pytest.fixture
def received():
    with stub_driver.recording() as launches:
        yield launches
