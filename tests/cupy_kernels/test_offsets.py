"""Offsets past 2^31, by running a few blocks of a huge launch over memory that is otherwise untouched."""

import pytest
import torch

from gpu_nn2d import _cupy_kernels as kernels
from gpu_nn2d import reference
from gpu_nn2d._gpu import H100
from gpu_nn2d._norm_arguments import Affine, Epilogue, Gradients, Running, Saved
from perf.emulator import execution
from tests.support.schedules import run
from tests.support.tensors import array, assert_matches, random

pytestmark = pytest.mark.offline

SHAPES = {
    "many images": (2**25 + 3, 8, 3, 3),
    "huge planes": (1, 8, 2**15, 2**14 + 1),
    "a long row": (1, 1, 1, 2**31 + 9),
}
EVERYWHERE = pytest.mark.parametrize(
    ("name", "channels_last"),
    [(name, last) for name in SHAPES for last in (False, True) if SHAPES[name][1] > 1 or not last],
)


def untouched(shape, channels_last):
    """A tensor of zeros that takes no memory until it is written."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return execution.untouched(torch.empty(shape, dtype=torch.bfloat16, device="meta", memory_format=layout))


def corner(tensor):
    """The last pixel's channels."""
    return tensor[-1:, :, -1:, -1:]


def with_random_corner(shape, channels_last):
    tensor = untouched(shape, channels_last)
    corner(tensor).copy_(random(corner(tensor).shape))
    return tensor


def last_blocks(gpu=None):
    """The last 8 blocks hold the last pixel, however its channels are cut."""
    return execution.executing("cupy", gpu, choose_blocks=lambda blocks: range(blocks)[-8:])


@EVERYWHERE
def test_batch_norm(name, channels_last):
    shape = SHAPES[name]
    x, y, grad_input = (
        with_random_corner(shape, channels_last),
        *(untouched(shape, channels_last) for _ in "ab"),
    )
    mean, variance, stats = torch.full([shape[1]], 0.5), torch.full([shape[1]], 4.0), torch.empty(3, shape[1])
    with last_blocks(H100._replace(sm_count=2**12)):  # One wave on 132 SMs takes a minute to execute.
        groups = Affine(), Running(mean, variance), Epilogue(residual=x)
        run(kernels, "batch_norm_forward", x, y, *groups, stats=None, training=False, eps=0.0)
        stats[1] = 0.25
        groups = Gradients(input=grad_input), Saved(stats), Affine(), Epilogue()
        run(kernels, "batch_norm_backward", x, *groups, training=False)
    assert_matches(corner(y), (array(corner(x)) - 0.5) / 2 + array(corner(x)))
    assert_matches(corner(grad_input), array(corner(x)) / 4)


@pytest.mark.parametrize(
    ("shape", "channels_last"),
    [
        ((2**27 + 3, 3, 3, 3), True),
        ((3, 3, 2**15 + 1, 2**15 + 1), True),
        ((3, 3, 2**15 + 1, 2**15 + 1), False),
    ],
    ids=["many images", "huge images", "huge planes"],
)
def test_the_last_image_gets_its_own_scale(shape, channels_last):
    x, y = with_random_corner(shape, channels_last), untouched(shape, channels_last)
    scale = execution.untouched(torch.empty(shape[0], dtype=x.dtype, device="meta"))
    scale[-1] = 4
    groups = Affine(), Running(torch.zeros(3), torch.ones(3)), Epilogue(image_scale=scale)
    with last_blocks(H100._replace(sm_count=2**14)):
        run(kernels, "batch_norm_forward", x, y, *groups, stats=None, training=False, eps=0.0)
    assert_matches(corner(y)[:, -1], 4 * array(corner(x)[:, -1]))


def test_the_scale_changes_where_a_huge_image_ends():
    """The first image ends within a vector, in the middle of the grid."""
    shape = 2, 3, 2**15 + 1, 2**15 + 1
    x, y, scale = untouched(shape, True), untouched(shape, True), torch.tensor([2, 4], dtype=torch.bfloat16)
    x[0, :, -1, -1] = x[1, :, 0, 0] = 1
    groups = Affine(), Running(torch.zeros(3), torch.ones(3)), Epilogue(image_scale=scale)
    gpu = H100._replace(sm_count=2**14)
    with execution.executing("cupy", gpu, choose_blocks=lambda n: range(n // 2 - 2, n // 2 + 2)):
        run(kernels, "batch_norm_forward", x, y, *groups, stats=None, training=False, eps=0.0)
    assert [*y[0, :, -1, -1], *y[1, :, 0, 0]] == [2, 2, 2, 4, 4, 4]


@pytest.mark.parametrize(
    ("shape", "channels_last"),
    [
        *((SHAPES[name], last) for name in ("many images", "huge planes") for last in (False, True)),
        (SHAPES["a long row"], False),
        ((2**31 + 19, 1, 1, 1), False),  # more blocks than one grid has
    ],
    ids=str,
)
def test_group_norm(shape, channels_last):
    images, channels, _, _ = shape
    x, y = with_random_corner(shape, channels_last), untouched(shape, False)
    grad_input = untouched(shape, channels_last)
    stats = execution.untouched(torch.empty(2, images, channels, device="meta"))
    running = Running(torch.full([channels], 0.5), torch.full([channels], 4.0))
    with last_blocks(H100._replace(sm_count=2**18)):  # So many SMs leave each block one chunk.
        arguments = Affine(), running, Epilogue(residual=x)
        options = {"groups": channels, "training": False, "eps": 0.0}
        run(kernels, "group_norm_forward", x, y, *arguments, stats=stats, **options)
        stats[1, -1] = 0.25
        arguments = Gradients(input=grad_input), Saved(stats, x), Affine(), Epilogue()
        run(kernels, "group_norm_backward", y, *arguments, training=False)
    assert_matches(corner(y), (array(corner(x)) - 0.5) / 2 + array(corner(x)))
    assert_matches(corner(grad_input), array(corner(y)) / 4)


def test_group_norm_trains_on_the_last_of_many_images():
    shape = SHAPES["many images"]
    x, y, grad_input = untouched(shape, True), untouched(shape, False), untouched(shape, True)
    x[-1] = random(shape[1:])
    stats = execution.untouched(torch.empty(2, shape[0], 2, device="meta"))
    with last_blocks():
        arguments = Affine(), Running(), Epilogue(activation="silu")
        run(kernels, "group_norm_forward", x, y, *arguments, stats=stats, groups=2, training=True, eps=0.1)
        arguments = Gradients(input=grad_input), Saved(stats, x), Affine(), Epilogue(activation="silu")
        run(kernels, "group_norm_backward", y, *arguments, training=True)
    last, options = array(x[-1:]), {"num_groups": 2, "eps": 0.1, "activation": "silu"}
    assert_matches(y[-1:], reference.group_norm(last, **options))
    assert_matches(grad_input[-1:], reference.group_norm_backward(array(y[-1:]), last, **options).input)


@EVERYWHERE
def test_softmax_and_lrn(name, channels_last):
    x, y = with_random_corner(SHAPES[name], channels_last), untouched(SHAPES[name], False)
    halo = min(2, x.shape[1] - 1)
    with last_blocks():
        run(kernels, "softmax_forward", x, y)
        assert_matches(corner(y), reference.softmax2d(array(corner(x))))
        run(kernels, "lrn_forward", x, y, halo, halo, keep_first=False, coefficient=0.2, beta=0.75, k=1.0)
        assert_matches(corner(y), reference.local_response_norm(array(corner(x)), 5, 1.0))


@EVERYWHERE
def test_padding(name, channels_last):
    images, channels, height, width = SHAPES[name]
    x, y = (
        with_random_corner(SHAPES[name], channels_last),
        untouched((images, channels, height, width + 1), False),
    )
    grad_input = untouched(x.shape, channels_last)
    with last_blocks():
        run(kernels, "pad_forward", x, y, top=0, left=0, reflect=False)
        run(kernels, "pad_backward", y, grad_input, top=0, left=0, reflect=False)
    assert torch.equal(corner(y), corner(x))
    assert torch.equal(corner(grad_input), 2 * corner(x))


@EVERYWHERE
def test_pooling(name, channels_last):
    images, channels, height, width = SHAPES[name]
    x = with_random_corner(SHAPES[name], channels_last)
    size = max(height // 64, 1), max(width // 64, 1)
    area = -(-height // size[0]) * -(-width // size[1])
    y, grad_input = untouched((images, channels, *size), channels_last), untouched(x.shape, channels_last)
    with last_blocks():
        run(kernels, "pool_forward", x, y)
        run(kernels, "pool_backward", y, grad_input)
    assert_matches(corner(y)[:, -1], array(corner(x)[:, -1]) / area)
    assert_matches(corner(grad_input)[:, -1], array(corner(y)[:, -1]) / area)
