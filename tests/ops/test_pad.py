import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gpu_nn2d
from gpu_nn2d import functional
from tests.support.checks import LayerCase
from tests.support.tensors import DTYPES, name_of, random, saved_by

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

CASES = [
    LayerCase("replication_pad2d", (2, 3, 5, 8), (padding,), DTYPES[(p + i) % 4], layout, keep_layout=keep)
    for (p, padding), (i, (layout, keep)) in itertools.product(
        enumerate(PADDINGS), enumerate([("nchw", False), ("nhwc", False), ("nhwc", True)])
    )
] + [
    LayerCase("replication_pad2d", (3, 4, 5), ((1, 2, 3, 0),)),
    LayerCase("replication_pad2d", (2, 3, 1, 1), ((1, 2, 3, 0),)),
    LayerCase("replication_pad2d", (2, 3, 1, 6), ((1, -2, -1, 3),)),
    LayerCase("replication_pad2d", (2, 3, 6, 1), ((3, -1, 1, 1),)),
    LayerCase("replication_pad2d", (1, 2, 2, 700), ((3, 5, 1, 0),)),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_the_reference(target, case):
    case.check(target)


@pytest.mark.parametrize(("padding", "expected"), [((-1, 2), [2, 3, 4, 4, 4]), ((-5, 3), [4, 4])])
def test_negative_padding_crops(target, padding, expected):
    x = torch.tensor([[[1.0, 2, 3, 4]]], device=target.device)
    assert gpu_nn2d.ReplicationPad2d((*padding, 0, 0))(x).flatten().tolist() == expected
    target.assert_ran("pad")


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=name_of)
def test_backward_sums_in_float32(target, dtype):
    x = torch.ones(1, 1, 2, 2, dtype=dtype, device=target.device, requires_grad=True)
    functional.replication_pad2d(x, 63).sum().backward()
    assert x.grad.flatten().tolist() == [4096] * 4


def test_keeps_no_tensor(target):
    x = random((2, 3, 4, 4), device=target.device).requires_grad_()
    assert saved_by(lambda: functional.replication_pad2d(x, np.int64(1)))[1] == []
    target.assert_ran("pad")


def test_empty_batch(target):
    x = torch.empty(0, 3, 4, 4, device=target.device, requires_grad=True)
    y = functional.replication_pad2d(x, 1)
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
def test_other_dtypes_and_tuples_give_the_result_of_torch(target, shape, dtype, padding):
    x = random(shape, dtype, target.device)
    assert torch.equal(gpu_nn2d.ReplicationPad2d(padding)(x), F.pad(x, padding, "replicate"))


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
