import functools
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gpu_nn2d
from gpu_nn2d import functional, reference
from tests.support.checks import LayerCase
from tests.support.tensors import DTYPES, array, assert_matches, name_of, random, saved_by

PADDINGS = (
    1,
    0,
    (2, 1, 0, 3),
    (0, 0, 2, 2),
    (-1, 2, 3, -2),
    (-2, -1, -1, -1),
    (-9, 4, 3, -6),
    (40, 3, 1, 19),
)

# Every padding meets every pair of layouts. Each pair has one dtype, so that its paddings share kernels.
CASES = [
    LayerCase("replication_pad2d", (2, 3, 5, 8), (padding,), dtype, layout, keep_layout=keep)
    for padding in PADDINGS
    for layout, keep, dtype in [
        ("nchw", False, torch.float32),
        ("nhwc", False, torch.bfloat16),
        ("nhwc", True, torch.float16),
    ]
] + [
    LayerCase("replication_pad2d", (3, 4, 5), ((1, 2, 3, 0),), torch.float64),
    LayerCase("replication_pad2d", (2, 3, 1, 1), ((1, 2, 3, 0),)),
    LayerCase("replication_pad2d", (2, 3, 1, 6), ((1, -2, -1, 3),)),
    LayerCase("replication_pad2d", (2, 3, 6, 1), ((3, -1, 1, 1),)),
    LayerCase("replication_pad2d", (1, 2, 2, 700), ((3, 5, 1, 0),)),
]
# Tensors of one shape, dtype and layout share their kernels, so these need few variants.
CASES += [
    LayerCase("reflection_pad2d", (2, 3, 5, 8), (padding,))
    for padding in [
        1,
        (2, 1, 0, 3),
        (7, 7, 4, 4),  # Inner pixels have 9 copies.
        (4, 3, 2, 2),  # The mirrors overlap in one row and one column.
        (-1, 2, 3, -2),
        (-2, -1, -1, -1),
        (-10, 7, 4, -6),  # Nothing is left but mirror images.
    ]
] + [
    LayerCase("reflection_pad2d", (2, 8, 4, 4), (0,), torch.bfloat16),
    LayerCase("reflection_pad2d", (2, 3, 5, 8), (3,), torch.float16, "nhwc", keep_layout=True),
    LayerCase("reflection_pad2d", (6, 5, 8), ((1, 2, 3, 0),)),
    LayerCase("reflection_pad2d", (2, 3, 1, 2), ((1, 0, 0, 0),)),
    LayerCase("reflection_pad2d", (1, 2, 3, 9000), ((4000, 5, 1, 0),)),  # A tile is a piece of a row.
]

FUNCTIONS = {"replicate": functional.replication_pad2d, "reflect": functional.reflection_pad2d}
BOTH_MODES = pytest.mark.parametrize("mode", FUNCTIONS)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_the_reference(target, case):
    case.check(target)


@pytest.mark.parametrize(("padding", "expected"), [((-1, 2), [2, 3, 4, 4, 4]), ((-5, 3), [4, 4])])
def test_negative_padding_crops(target, padding, expected):
    x = torch.tensor([[[1.0, 2, 3, 4]]], device=target.device)
    assert gpu_nn2d.ReplicationPad2d((*padding, 0, 0))(x).flatten().tolist() == expected
    target.assert_ran("pad")


def test_reflection_crops_after_it_mirrors(target):
    x = torch.arange(8.0, device=target.device).expand(2, 3, 5, 8).contiguous()
    assert gpu_nn2d.ReflectionPad2d((-6, 4, 0, 0))(x)[1, 2, 3].tolist() == [6, 7, 6, 5, 4, 3]
    target.assert_ran("pad")


def stock_reflects_to_nothing():
    """torch 2.14 lets one size of the output be 0, and 2.16 does not."""
    try:
        F.pad(torch.zeros(1, 2, 2), (-1, -1, 0, 0), "reflect")
    except RuntimeError:
        return False
    return True


@pytest.mark.parametrize("sides", [*itertools.product((-6, -2, 0, 1, 4), repeat=2)], ids=str)
def test_the_reference_and_the_torch_ops_reflect_as_stock_does(sides):
    padding = (*sides, 2, -1)
    x = random((2, 2, 4, 5), torch.float64).requires_grad_()
    if 5 + sum(sides) < 0:
        with pytest.raises(RuntimeError, match="neither negative"):
            functional.reflection_pad2d(x, padding)
        return
    if 5 + sum(sides) == 0 and not stock_reflects_to_nothing():
        with pytest.raises(RuntimeError, match="Calculated output H: 5 W: 0"):
            functional.reflection_pad2d(x, padding)
        return
    expected = F.pad(x, padding, "reflect")
    grad_output = torch.randn_like(expected)
    (expected_grad,) = torch.autograd.grad(expected, x, grad_output)
    np.testing.assert_array_equal(reference.reflection_pad2d(array(x), padding), array(expected))
    gradient = reference.reflection_pad2d_backward(array(grad_output), array(x), padding)
    np.testing.assert_allclose(gradient, array(expected_grad), atol=1e-12)
    with gpu_nn2d.use_backend("torch"):
        (grad_input,) = torch.autograd.grad(functional.reflection_pad2d(x, padding), x, grad_output)
    torch.testing.assert_close(grad_input, expected_grad)


def test_reflections_backward_sums_in_float32(target):
    """In float16, 2048 + 1 is 2048."""
    x = torch.ones(2, 3, 5, 8, dtype=torch.float16, device=target.device)
    x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
    y = functional.reflection_pad2d(x, 3, keep_layout=True)
    grad_output = torch.ones_like(y)
    grad_output[..., 2, 2] = 2048
    y.backward(grad_output)
    assert x.grad[1, 2, 1, 1] == 2048 + 4  # 6 copies: 2053 rounds to even.


def test_reflection_has_higher_and_batched_derivatives():
    x = random((1, 2, 3, 4), torch.float64).requires_grad_()
    pad = functools.partial(functional.reflection_pad2d, padding=(3, 2, -1, 2))
    assert torch.autograd.gradcheck(pad, x, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(pad, x, check_batched_grad=True)


def test_the_registered_ops_reflect(target):
    x = random((2, 3, 5, 8), device=target.device).requires_grad_()
    y = torch.ops.gpu_nn2d.pad(x, [2, 1, 0, 3], False, target.name, True)
    grad_output = torch.randn_like(y)
    y.backward(grad_output)
    target.assert_ran("pad", "pad_backward")
    assert_matches(y, reference.reflection_pad2d(array(x), (2, 1, 0, 3)))
    assert_matches(x.grad, reference.reflection_pad2d_backward(array(grad_output), array(x), (2, 1, 0, 3)))


@pytest.mark.skipif(not stock_reflects_to_nothing(), reason="this torch refuses an empty output")
def test_reflection_may_crop_one_axis_to_nothing(target):
    x = random((2, 3, 4, 5), device=target.device).requires_grad_()
    y = functional.reflection_pad2d(x, (-3, -2, 1, 1))
    y.sum().backward()
    assert y.shape == (2, 3, 6, 0)
    assert torch.equal(x.grad, torch.zeros_like(x))
    assert not target.launches


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=name_of)
def test_backward_sums_in_float32(target, dtype):
    x = torch.ones(1, 1, 2, 2, dtype=dtype, device=target.device, requires_grad=True)
    functional.replication_pad2d(x, 63).sum().backward()
    assert x.grad.flatten().tolist() == [4096] * 4


@BOTH_MODES
def test_keeps_no_tensor(target, mode):
    x = random((2, 3, 5, 8), device=target.device).requires_grad_()
    assert saved_by(lambda: FUNCTIONS[mode](x, np.int64(1)))[1] == []
    target.assert_ran("pad")


@BOTH_MODES
def test_empty_batch(target, mode):
    x = torch.empty(0, 3, 4, 4, device=target.device, requires_grad=True)
    y = FUNCTIONS[mode](x, 1)
    y.sum().backward()
    assert (y.shape, x.grad.shape) == ((0, 3, 6, 6), x.shape)


@pytest.mark.parametrize(
    ("shape", "dtype", "padding"),
    [
        ((2, 3, 4, 4), torch.int32, (1, 2, 0, 1)),
        ((2, 3, 4, 4), torch.complex64, (1, 2, 0, 1)),
        ((2, 3, 4), torch.float32, (1, 2)),
        ((2, 3, 4, 4), torch.float32, (1, 2, 0, 1, 1, 1)),
    ],
    ids=name_of,
)
@BOTH_MODES
def test_other_dtypes_and_tuples_give_the_result_of_torch(target, mode, shape, dtype, padding):
    x = random(shape, dtype, target.device)
    assert torch.equal(FUNCTIONS[mode](x, padding), F.pad(x, padding, mode))


@pytest.mark.parametrize(
    ("shape", "padding", "error", "message"),
    [
        ((2, 3, 4, 4), (-2, -2, 0, 0), RuntimeError, "at least 1"),
        ((2, 3, 4, 4), (0, 0, -9, 1), RuntimeError, "at least 1"),
        ((2, 0, 4, 4), 1, RuntimeError, "non-zero"),
        ((2, 3, 0, 4), 1, RuntimeError, "non-zero"),
        ((4, 4), 1, NotImplementedError, "2D"),
        ((2, 3, 4, 4), (1, 1, 1), RuntimeError, "Padding length"),
        ((2, 3, 4, 4), (1.0, 1, 1, 1), TypeError, "pad"),
    ],
    ids=name_of,
)
def test_bad_calls(target, shape, padding, error, message):
    with pytest.raises(error, match=message):
        functional.replication_pad2d(torch.ones(shape, device=target.device), padding)
    assert not target.launches


@pytest.mark.parametrize(
    ("shape", "padding", "error", "message"),
    [
        (
            (2, 3, 4, 5),
            (5, 0, 0, 0),
            RuntimeError,
            r"padding \(5, 0\) at dimension 3 of input \[2, 3, 4, 5\]",
        ),
        ((3, 4, 5), (0, 0, -1, 4), RuntimeError, r"padding \(-1, 4\) at dimension 1"),
        ((0, 3, 2, 2), 2, RuntimeError, "should be less than the corresponding input dimension"),
        ((2, 3, 4, 4), -2, RuntimeError, "output of 0x0"),
        ((2, 3, 4, 4), (0, 0, -9, 1), RuntimeError, "output of -4x4"),
        ((2, 0, 4, 4), 1, RuntimeError, "non-zero"),
        ((4, 4), 1, NotImplementedError, "2D"),
        ((2, 3, 4, 4), (1.0, 1, 1, 1), TypeError, "pad"),
    ],
    ids=name_of,
)
def test_bad_reflections(target, shape, padding, error, message):
    x = torch.ones(shape, device=target.device)
    with pytest.raises(error):
        torch.nn.ReflectionPad2d(padding)(x)
    with pytest.raises(error, match=message):
        gpu_nn2d.ReflectionPad2d(padding)(x)
    assert not target.launches
