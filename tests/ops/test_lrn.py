import itertools

import pytest
import torch

import gpu_nn2d
from gpu_nn2d import functional, reference
from tests.support.checks import LayerCase
from tests.support.tensors import DTYPES, array, assert_matches, random, saved_by

FUNCTIONS = ("local_response_norm", "cross_map_lrn2d")

# The sizes of a group get one dtype and one beta, because they can then share kernels.
SIZE_GROUPS = (1, 2), (3, 4), (5,), (10,), (21, 1000)

CASES = [
    LayerCase(function, (2, 11, 3, 5), (size, 0.9, (0.75, 0.6, 1.0)[g % 3], 1.3), DTYPES[(g + f) % 4], layout)
    for (f, function), (g, sizes), layout in itertools.product(
        enumerate(FUNCTIONS), enumerate(SIZE_GROUPS), ("nchw", "nhwc")
    )
    for size in sizes
] + [
    LayerCase("local_response_norm", (2, 7, 5), (4, 1.0)),
    LayerCase("local_response_norm", (2, 7, 2, 3, 2), (3, 1.0)),
    LayerCase("local_response_norm", (2, 7, 2, 3, 2), (3, 1.0), layout="transposed"),
    LayerCase("local_response_norm", (2, 6, 3, 3), (3, 1.0, 0.75, 0.0)),
    LayerCase("cross_map_lrn2d", (2, 6, 3, 3), (3, 1.0, 0.75, 0.0), layout="nhwc"),
    LayerCase("cross_map_lrn2d", (2, 24, 2, 2), (5, 1.0, 0.75, 0.0), layout="nhwc"),
    LayerCase("cross_map_lrn2d", (2, 20, 2, 2), (17, 1.0, 0.75, 0.0), layout="nhwc"),
    LayerCase("local_response_norm", (2, 42, 2, 2), (16, 1.0, 0.75, 0.0), layout="nhwc"),
    LayerCase("cross_map_lrn2d", (3, 1, 2, 2), (5, 1.0)),
    LayerCase("cross_map_lrn2d", (3, 70, 1, 1), (5, 1.0)),
    LayerCase("cross_map_lrn2d", (1, 72, 4, 4), (5, 1.0), layout="nhwc", keep_layout=True),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_the_reference(target, case):
    case.check(target)


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (gpu_nn2d.CrossMapLRN2d, [1 / 3, 1 / 4, 1 / 5, 1 / 4]),
        (gpu_nn2d.LocalResponseNorm, [1 / 3, 1 / 4, 1 / 4, 1 / 3]),
    ],
)
def test_only_the_cross_map_window_keeps_channel_zero(target, layer, expected):
    assert_matches(layer(3, 3.0, 1.0, 1.0)(torch.ones(1, 4, 1, 1, device=target.device)).flatten(), expected)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("spike", [1e4, float("nan")])
def test_a_spike_stays_in_its_windows(target, function, layout, spike):
    x = random((1, 12, 2, 2), device=target.device, layout=layout)
    x[:, 1] = spike
    y = getattr(functional, function)(x.requires_grad_(), 3, 1.0)
    y.backward(torch.ones_like(y))
    assert y[:, 3:].isfinite().all()
    assert_matches(y[:, 3:], getattr(reference, function)(array(x), 3, 1.0)[:, 3:])
    expected = getattr(reference, f"{function}_backward")(array(torch.ones_like(y)), array(x), 3, 1.0)
    assert_matches(x.grad, expected)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_squares_do_not_overflow_in_half(target, function):
    x = torch.full((1, 1, 1, 1), 300.0, dtype=torch.float16, device=target.device)
    assert getattr(functional, function)(x, 5).item() == pytest.approx(138.6, abs=0.1)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_keeps_only_its_input(target, function):
    x = random((2, 6, 3, 3), device=target.device).requires_grad_()
    _, saved = saved_by(lambda: getattr(functional, function)(x, 3))
    assert [tensor.data_ptr() for tensor in saved] == [x.data_ptr()]


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("shape", [(0, 4, 2, 2), (2, 0, 2, 2), (2, 4, 0, 2)])
def test_empty_input(target, function, shape):
    x = torch.empty(shape, device=target.device, requires_grad=True)
    y = getattr(functional, function)(x, 3)
    y.sum().backward()
    assert y.shape == x.grad.shape == shape


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(
    ("shape", "args", "error", "message"),
    [
        ((2, 3, 4, 4), (0,), ValueError, "size must be at least 1"),
        ((2, 3, 4, 4), (-3,), ValueError, "size must be at least 1"),
        ((2, 3, 4, 4), (2.5,), TypeError, "size must be an integer"),
        ((2, 3, 4, 4), (3, None), TypeError, "alpha must be a number"),
        ((2, 3), (3,), ValueError, "Expected"),
    ],
)
def test_bad_calls(target, function, shape, args, error, message):
    with pytest.raises(error, match=message):
        getattr(functional, function)(torch.ones(shape, device=target.device), *args)
    assert not target.launches


def test_cross_map_takes_only_4d_floats(target):
    with pytest.raises(ValueError, match="4D"):
        functional.cross_map_lrn2d(torch.ones(2, 3, 4, device=target.device), 3)
    with pytest.raises(RuntimeError, match="floating point"):
        functional.cross_map_lrn2d(torch.ones(2, 3, 4, 4, dtype=torch.int64, device=target.device), 3)
