"""Tensors past 2^31 elements, of which only the first and the last program are executed.

The tensors are untouched virtual memory, apart from the last image.
"""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from gpu_nn2d import reference
from gpu_nn2d import triton_kernels as kernels
from gpu_nn2d._gpu import H100
from gpu_nn2d._norm_arguments import Affine, Epilogue, Gradients, PoolWindow, Running, Saved
from gpu_nn2d._ops.max_pool.window import pooled_shape
from perf.emulator import execution
from tests.support.schedules import run
from tests.support.tensors import array, assert_matches, memory_format, random

pytestmark = pytest.mark.offline

_WINDOW = (2, 2, False, 0.2, 0.75, 1.0)
_UNWRITTEN = 60_000.0  # No result comes near it. With NaN here, a kernel that wrote NaN would pass.


def huge(shape, layout, filled=True):
    """Return a float16 tensor whose last image is random or, unless `filled`, marked as unwritten."""
    like = torch.empty(shape, dtype=torch.float16, device="meta", memory_format=memory_format(layout))
    tensor = execution.untouched(like)
    tensor[-1] = random(shape[1:], torch.float16) if filled else _UNWRITTEN
    return tensor


def both_ends():
    # With this many SMs each program has only a few tiles.
    gpu = H100._replace(sm_count=2**12)
    return execution.executing("triton", gpu, choose_blocks=lambda blocks: sorted({0, blocks - 1}))


def assert_last_image(result, expected):
    """Check the elements of the last image that were written, of which the very last must be one."""
    was_written = result[-1] != _UNWRITTEN
    assert was_written[-1, -1, -1]
    assert_matches(result[-1][was_written], expected[0][was_written.numpy()], rounded_to=torch.float16)


def shape_of(image):
    return ((2**31 // int(np.prod(image)) // 64 + 2) * 64, *image)


def last(tensor):
    return array(tensor[-1:])


LAYERS = {
    "lrn": ((16, 9, 9), (16, 9, 9), _WINDOW, "local_response_norm", (5, 1.0)),
    "softmax": ((19, 9, 9), (19, 9, 9), (), "softmax2d", ()),
    "pad": ((8, 7, 9), (8, 9, 12), (1, 2), "replication_pad2d", ((2, 1, 1, 1),)),
    "pool global": ((8, 7, 7), (8, 1, 1), (), "adaptive_avg_pool2d", (1,)),
    "pool band": ((8, 19, 19), (8, 2, 2), (), "adaptive_avg_pool2d", (2,)),
    "pool gather": ((8, 5, 5), (8, 7, 3), (), "adaptive_avg_pool2d", ((7, 3),)),
}


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, layout):
    image, output_image, arguments, function, reference_arguments = LAYERS[name]
    op = name.split()[0]
    shape = shape_of(image)
    x, y = huge(shape, layout), huge((shape[0], *output_image), layout, filled=False)
    expected = getattr(reference, function)(last(x), *reference_arguments)
    with both_ends():
        run(kernels, f"{op}_forward", x, y, *arguments)
    assert_last_image(y, expected)

    y[-1] = torch.from_numpy(expected[0])
    grad_output, grad_input = huge(y.shape, layout), huge(shape, layout, filled=False)
    saved = {"lrn": (x,), "softmax": (y,)}.get(op, ())
    with both_ends():
        run(kernels, f"{op}_backward", grad_output, *saved, grad_input, *arguments)
    backward = getattr(reference, f"{function}_backward")
    assert_last_image(grad_input, backward(last(grad_output), last(x), *reference_arguments))


def test_padding_backward_with_more_rows_than_a_grid_has_programs():
    grad_output, grad_input = (
        execution.untouched(torch.empty(1, 1, 2**31 + 8, width, dtype=torch.float16, device="meta"))
        for width in (2, 1)
    )
    rows_of_both_programs = [0, 1, 2**31, 2**31 + 7]
    grad_output[0, 0, rows_of_both_programs] = torch.arange(8.0).view(4, 2).half()
    with both_ends() as executed:
        run(kernels, "pad_backward", grad_output, grad_input, 0, 1)
    assert grad_input[0, 0, rows_of_both_programs, 0].tolist() == [1, 5, 9, 13]
    assert len(executed) == 1


@pytest.mark.parametrize(
    ("image", "layout"),
    [((3, 8, 8), "nchw"), ((3, 33, 33), "nchw"), ((3, 7, 7), "nchw"), ((27, 5, 5), "nhwc")],
)
def test_batch_norm(image, layout):
    shape = shape_of(image)
    x, residual, grad_output = (huge(shape, layout) for _ in range(3))
    y, grad_input = (huge(shape, layout, filled=False) for _ in range(2))
    mean, var, stats = random(image[:1]), random(image[:1]).abs() + 1, torch.empty(3, image[0])
    options = {"residual": last(residual), "activation": "silu"}

    with both_ends():
        groups = Affine(), Running(mean, var), Epilogue(residual, "silu")
        run(kernels, "batch_norm_forward", x, y, *groups, stats=stats, training=False, eps=1e-5)

    expected = reference.batch_norm(last(x), array(mean), array(var), **options).output
    assert_last_image(y, expected)

    stats[0], stats[1] = mean, (var + 1e-5).rsqrt()
    with both_ends():
        groups = Gradients(input=grad_input), Saved(stats, x), Affine(), Epilogue(residual, "silu")
        run(kernels, "batch_norm_backward", grad_output, *groups, training=False)
    expected = reference.batch_norm_backward(last(grad_output), last(x), array(mean), array(var), **options)
    assert_last_image(grad_input, expected.input)


@pytest.mark.parametrize(("image", "layout"), [((4, 4, 8), "nchw"), ((8, 5, 5), "nhwc")])
def test_relu_max_pool(image, layout):
    shape, window = shape_of(image), PoolWindow(size=2, padding=0, ceil_mode=False)
    x, grad_input = huge(shape, layout), huge(shape, layout, filled=False)
    y, grad_output = (huge(pooled_shape(shape, window), layout, filled) for filled in (False, True))
    winners = execution.untouched(torch.empty(y.numel(), dtype=torch.uint8, device="meta"))
    stats, identity = torch.empty(3, image[0]), Running(torch.zeros(image[0]), torch.ones(image[0]))
    saved = dict(stats=stats, winners=winners, training=False)

    with both_ends():
        run(kernels, "relu_max_pool_forward", x, y, Affine(), identity, window, eps=0.0, **saved)
        run(
            kernels,
            "relu_max_pool_backward",
            grad_output,
            Gradients(grad_input),
            window,
            x=None,
            weight=None,
            **saved,
        )
    assert_last_image(y, reference.max_pool2d(last(x).clip(0), 2))
    assert_last_image(
        grad_input, reference.max_pool2d_backward(last(grad_output), last(x), 2) * (last(x) > 0)
    )


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_squeeze_excite(layout):
    shape = shape_of((8, 7, 7))
    x, grad_output = (huge(shape, layout) for _ in range(2))
    y, gate = huge(shape, layout, filled=False), huge((*shape[:2], 1, 1), "nchw")
    grad_gate = huge(gate.shape, "nchw", filled=False)
    mean, var = random([8]), random([8]).abs() + 1
    stats = torch.stack([mean, (var + 1e-5).rsqrt(), torch.zeros(8)])
    arguments = last(x), last(gate), array(mean), array(var)

    with both_ends():
        run(kernels, "excite_forward", x, y, Affine(), Epilogue(), stats=stats, gate=gate, want_mask=False)
        groups, outputs = (Saved(stats, x), Affine(), Epilogue()), dict(grad_v=None, handover=None)
        run(kernels, "excite_backward", grad_output, *groups, gate=gate, grad_gate=grad_gate, **outputs)
    assert_last_image(y, reference.squeeze_excite(*arguments).output)
    assert_last_image(grad_gate, reference.squeeze_excite_backward(last(grad_output), 0.0, *arguments).gate)


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_group_norm(layout):
    """In a single launch the last program needs nothing from the others. y and its gradient are NCHW."""
    shape, groups = shape_of((8, 8, 8)), 2
    x, grad_input = huge(shape, layout), huge(shape, layout, filled=False)
    y, grad_output = huge(shape, "nchw", filled=False), huge(shape, "nchw")
    stats = execution.untouched(torch.empty(2, shape[0], groups, device="meta"))
    affine, epilogue = Affine(random([8]), random([8])), Epilogue(activation="silu")
    options = dict(weight=array(affine.weight), bias=array(affine.bias), activation="silu")

    with both_ends() as executed:
        arguments = x, y, affine, Running(), epilogue
        run(kernels, "group_norm_forward", *arguments, stats=stats, groups=groups, training=True, eps=1e-5)
        arguments = grad_output, Gradients(grad_input), Saved(stats, x), affine, epilogue
        run(kernels, "group_norm_backward", *arguments, training=True)
    assert len(executed) == 2
    assert_last_image(y, reference.group_norm(last(x), groups, **options))
    expected = reference.group_norm_backward(last(grad_output), last(x), groups, **options)
    assert_last_image(grad_input, expected.input)
