import itertools

import pytest
import torch

import gpu_nn2d
from gpu_nn2d import functional, reference
from tests.support.checks import LayerCase
from tests.support.tensors import DTYPES, array, assert_matches, name_of, random, saved_by

SIZES = [
    ((7, 7), 1),
    ((8, 8), 1),
    ((1, 1), 1),
    ((2, 3), 1),
    ((6, 6), 6),
    ((8, 16), (2, 4)),
    ((9, 12), (3, 4)),
    ((10, 7), (3, 4)),
    ((23, 37), (2, 3)),
    ((3, 2), (7, 5)),
    ((1, 1), 3),
    ((9, 4), (2, 6)),
    ((9, 11), (None, 1)),
    ((9, 11), (1, None)),
]

# Every size meets both layouts. Each layout has one dtype, so that its sizes share kernels.
DTYPE_OF = {"nchw": torch.float32, "nhwc": torch.bfloat16}
CASES = [
    LayerCase("adaptive_avg_pool2d", (2, 5, *plane), (size,), DTYPE_OF[layout], layout)
    for (plane, size), layout in itertools.product(SIZES, DTYPE_OF)
] + [
    LayerCase("adaptive_avg_pool2d", (3, 9, 5), (2,), torch.float64),
    LayerCase("adaptive_avg_pool2d", (3, 9, 5), (1,), torch.float16),
]
# Backward reduces large windows. Where sizes do not divide, an output at a window's edge counts half.
CASES += [
    LayerCase("adaptive_avg_pool2d", (2, 8, 3, 1), ((40, 23),), DTYPES[2], "nchw"),
    LayerCase("adaptive_avg_pool2d", (2, 8, 2, 3), ((9, 50),), DTYPES[2], "nchw"),
    LayerCase("adaptive_avg_pool2d", (2, 8, 2, 3), ((9, 50),), DTYPES[2], "nhwc"),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_the_reference(target, case):
    case.check(target)


@pytest.mark.parametrize(("values", "expected"), [(range(10), [1.5, 4.5, 7.5]), ([1, 3], [1, 2, 3])])
def test_windows_overlap(target, values, expected):
    x = torch.tensor([[list(values)]], dtype=torch.float32, device=target.device)
    assert_matches(gpu_nn2d.AdaptiveAvgPool2d((None, 3))(x).flatten(), expected)
    target.assert_ran("pool")


def test_window_bounds_may_pass_32_bits(kernel_target):
    LayerCase("adaptive_avg_pool2d", (1, 1, 1, 50_000), ((1, 46_000),)).check(kernel_target)


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize(
    ("plane", "size"), [((7, 7), 1), ((10, 7), (3, 4)), ((23, 37), 3), ((2, 3), 5)], ids=name_of
)
def test_an_inf_stays_in_its_windows(target, layout, plane, size):
    x = random((2, 5, *plane), DTYPE_OF[layout], target.device, layout)
    x[0, 1, -1, -1] = float("inf")
    y = functional.adaptive_avg_pool2d(x.requires_grad_(), size)
    assert_matches(y, reference.adaptive_avg_pool2d(array(x), size))
    y.backward(y.detach())
    assert_matches(x.grad, reference.adaptive_avg_pool2d_backward(array(y), array(x), size))


@pytest.mark.parametrize(
    ("plane", "size"),
    [
        ((65, 65), 6),
        ((33, 33), 6),
        ((47, 64), (3, 4)),
        ((40, 53), (1, 5)),
        ((7, 1100), (7, 9)),
        ((1500, 3), (7, 3)),
    ],
    ids=name_of,
)
def test_large_windows_that_overlap_share_the_gradient(target, plane, size):
    x = random((3, 2, *plane), device=target.device).requires_grad_()
    y = functional.adaptive_avg_pool2d(x, size)
    grad_output = random(y.shape, device=target.device)
    grad_output[1, 0, 0, 1] = float("inf")
    y.backward(grad_output)
    assert_matches(x.grad, reference.adaptive_avg_pool2d_backward(array(grad_output), array(x), size))
    target.assert_ran("pool", "pool_backward")


@pytest.mark.parametrize("size", [1, 3])
def test_keeps_no_tensor(target, size):
    x = random((2, 3, 4, 4), device=target.device).requires_grad_()
    assert saved_by(lambda: functional.adaptive_avg_pool2d(x, size))[1] == []


@pytest.mark.parametrize(("batch", "size"), [(2, (0, 3)), (2, (0, 0)), (0, (2, 2)), (0, (1, 1))], ids=name_of)
def test_empty_output_has_a_zero_gradient(target, batch, size):
    x = torch.ones(batch, 3, 4, 4, device=target.device, requires_grad=True)
    y = functional.adaptive_avg_pool2d(x, size)
    y.sum().backward()
    assert y.shape == (batch, 3, *size)
    assert torch.equal(x.grad, torch.zeros_like(x))


@pytest.mark.parametrize(
    ("shape", "size", "message"),
    [
        ((2, 3, 4, 4), -1, "output_size"),
        ((2, 3, 4, 4), (1, 2, 3), "output_size"),
        ((2, 3, 4, 4), (2.0, 2), "output_size"),
        ((2, 3, 0, 4), 2, "non-zero"),
        ((4, 4), 2, "3D or 4D"),
    ],
    ids=name_of,
)
def test_bad_calls_raise_what_stock_raises(target, shape, size, message):
    x = torch.ones(shape, device=target.device)
    with pytest.raises((RuntimeError, TypeError, ValueError)) as stock:  # The type depends on the version.
        torch.nn.functional.adaptive_avg_pool2d(x, size)
    with pytest.raises(stock.type, match=message):
        functional.adaptive_avg_pool2d(x, size)
    assert not target.launches
