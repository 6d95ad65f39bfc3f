import pytest
import torch

import gpu_nn2d
from tests.fusion.models import every_layer, twins


@pytest.fixture(params=[gpu_nn2d.convert, gpu_nn2d.fuse], ids=lambda change: change.__name__)
def make_pair(request):
    """Builds a stock model and a converted or fused copy."""
    return lambda dtype=torch.float64, **options: twins(every_layer(**options), dtype, change=request.param)


@pytest.fixture
def pair(make_pair):
    return make_pair()
