import itertools
import math

import pytest
import torch

from gpu_nn2d import functional
from tests.support.checks import LayerCase
from tests.support.tensors import DTYPES, arrange, assert_matches, name_of

INF, NAN = math.inf, math.nan

CASES = [
    LayerCase("softmax2d", (2, channels, 3, 5), (), DTYPES[(c + i) % 4], layout, keep_layout=keep)
    for (c, channels), (i, (layout, keep)) in itertools.product(
        enumerate((1, 2, 19, 32, 65, 150, 2100)),
        enumerate([("nchw", False), ("nhwc", False), ("nhwc", True)]),
    )
] + [LayerCase("softmax2d", (5, 3, 4)), LayerCase("softmax2d", (70, 10, 1, 1))]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_the_reference(target, case):
    case.check(target)


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("lead", [0, 2100], ids=["few channels", "after many of -inf"])
def test_infinities_and_nan_stay_in_their_pixel(target, layout, lead):
    pixels = {
        (-INF, -INF, -INF): (NAN, NAN, NAN),
        (0, INF, 0): (NAN, NAN, NAN),
        (0, 0, NAN): (NAN, NAN, NAN),
        (NAN, -INF, -INF): (NAN, NAN, NAN),
        (-INF, 0, 0): (0, 0.5, 0.5),
        (3e38, -3e38, 0): (1, 0, 0),
        (-3e38, -3e38, -INF): (0.5, 0.5, 0),
    }
    x = torch.tensor([[-INF] * lead + list(pixel) for pixel in pixels], device=target.device)
    y = functional.softmax2d(arrange(x.T[None, :, None], layout))
    assert_matches(y[0, :, 0].T, [[pixel[2] * 0] * lead + list(pixel) for pixel in pixels.values()])
    target.assert_ran("softmax")


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=name_of)
def test_a_subnormal_probability_is_not_zero(target, dtype):
    if target.name == "cupy" and dtype is not torch.float64:
        pytest.skip("CuPy compiles with float32 subnormals flushed")
    x = torch.tensor([0.0, -89.0], dtype=dtype, device=target.device)
    assert_matches(functional.softmax2d(x[:, None, None])[1].flatten(), [math.exp(-89)])


@pytest.mark.parametrize("shape", [(0, 3, 2, 2), (2, 0, 2, 2), (2, 3, 0, 2), (3, 2, 0)], ids=name_of)
def test_empty_input(target, shape):
    x = torch.empty(shape, device=target.device, requires_grad=True)
    y = functional.softmax2d(x)
    y.sum().backward()
    assert y.shape == x.grad.shape == shape


@pytest.mark.parametrize("shape", [(3, 3), (1, 2, 3, 3, 3)], ids=name_of)
def test_other_ranks_are_refused(target, shape):
    with pytest.raises(ValueError, match="3D or 4D"):
        functional.softmax2d(torch.ones(shape, device=target.device))
    assert not target.launches
