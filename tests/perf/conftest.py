import shutil
from pathlib import Path

import pytest

from perf import workloads


@pytest.fixture
def stored(tmp_path):
    """A copy of the synthetic results in format 1. Every later release must open them: never edit them."""
    return shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "results")


@pytest.fixture(scope="session")
def known():
    return {workload.id: workload for workload in workloads.load()}
