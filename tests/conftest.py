"""Runs the suite on the GPU where there is one, and on stand-ins for it where there is not."""

import os

import pytest
import torch

# Before anything imports Triton.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

pytest.register_assert_rewrite("tests.support")

from tests.support import targets  # noqa: E402

torch.set_num_threads(1)  # The suite runs one worker per core.
torch.backends.cudnn.deterministic = True
torch.backends.cudnn.allow_tf32 = False


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not targets.HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if item.get_closest_marker("offline") and targets.HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="runs with CUDA_VISIBLE_DEVICES empty"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=targets.NAMES)
def target(request):
    """Each backend in turn, selected for the length of the test."""
    with targets.activate(request.param) as active:
        yield active


@pytest.fixture(params=targets.KERNEL_NAMES)
def kernel_target(request):
    """Each backend that has kernels."""
    with targets.activate(request.param) as active:
        yield active
