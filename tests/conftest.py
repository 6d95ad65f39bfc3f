"""Runs the suite on the GPU where there is one, and on the emulator where there is not."""

import gc

# Importing torch, compiling and parsing PTX make millions of objects that live on. At its usual pace the
# cycle collector would spend a twentieth of the suite's time searching them again and again.
gc.set_threshold(50_000)

import pytest  # noqa: E402
import torch  # noqa: E402

pytest.register_assert_rewrite("tests.support")

from perf.emulator import stub_driver  # noqa: E402
from tests.support import targets  # noqa: E402

# Those tests need a process under the stub driver, which `make test` starts for them.
collect_ignore = [] if stub_driver.is_active() else ["launches"]

torch.set_num_threads(1)  # The suite runs one worker per core.
torch.backends.cudnn.deterministic = True
torch.backends.cudnn.allow_tf32 = False


def _urgency(item):
    """On a GPU, time may run out. First comes what only a GPU can show, then each variant, then each op.

    The slow ResNet tests follow. At the very end they would keep one worker busy and the others idle.
    """
    places = "triton_kernels", "cupy_kernels", "ops", "test_resnet"
    names = item.path.parent.name, item.path.stem
    return not item.get_closest_marker("gpu"), *(place not in names for place in places)


def pytest_collection_modifyitems(items):
    items.sort(key=_urgency)
    for item in items:
        if item.get_closest_marker("gpu") and not targets.HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if item.get_closest_marker("offline") and targets.HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="runs with CUDA_VISIBLE_DEVICES empty"))


def pytest_collection_finish():
    gc.freeze()  # Later collections, such as those that tests and Dynamo ask for, skip all that was imported.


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
