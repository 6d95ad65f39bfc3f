"""Tensors past 2^31 elements, in the interpreter: only the programs at the far end are executed.

The tensors are untouched virtual memory, apart from the last image.
"""

from unittest import mock

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from triton.runtime import interpreter

from gpu_nn2d import reference
from gpu_nn2d import triton_kernels as kernels
from gpu_nn2d.triton_kernels import device
from perf.triton_interpreter import active_addresses, gpu_arithmetic
from tests.support.tensors import array, assert_matches, memory_format, random

pytestmark = pytest.mark.offline

_WINDOW = (2, 2, False, 0.2, 0.75, 1.0)


def huge(shape, layout, filled=True):
    """Return a float16 tensor with enough images of this shape to pass 2^31 elements."""
    tensor = torch.empty(shape, dtype=torch.float16, memory_format=memory_format(layout))
    if filled:
        tensor[-1] = random(shape[1:], torch.float16)
    return tensor


def run_far_end(launcher, tensors, *arguments):
    """Run the first and last programs of each launch. Return where they wrote in the last tensor."""
    builder = interpreter.interpreter_builder
    load, store, written = builder.create_masked_load, builder.create_masked_store, []

    def launch(plan, index, *leading):
        spans = [(t.data_ptr(), t.data_ptr() + t.nbytes) for t in leading if isinstance(t, torch.Tensor)]

        def inside(pointers, mask):
            addresses = active_addresses(pointers, mask)
            assert not addresses.size or any(a <= addresses.min() and addresses.max() < b for a, b in spans)
            return addresses

        def checked_load(pointers, mask, *rest):
            inside(pointers, mask)
            return load(pointers, mask, *rest)

        def checked_store(pointers, value, mask, *rest):
            written.append(inside(pointers, mask))
            return store(pointers, value, mask, *rest)

        def choose_program(x, y, z):
            builder.grid_dim, builder.grid_idx = (plan.programs, 1, 1), ((0, plan.programs - 1)[x], 0, 0)

        assert plan.programs < 2**31
        hooks = {"create_masked_load": checked_load, "create_masked_store": checked_store}
        with gpu_arithmetic(), mock.patch.multiple(builder, set_grid_idx=choose_program, **hooks):
            plan.kernel[(2,)](*leading, *plan.arguments)

    # With this many processors each program has only a few tiles.
    gpu = device.Device(processors=2**12)
    with mock.patch.multiple(device, launch=launch, describe=lambda index: gpu):
        launcher(*tensors, *arguments)
    result = tensors[-1]
    offsets = (np.concatenate(written) - result.data_ptr()) // result.itemsize
    return offsets[(offsets >= 0) & (offsets < result.numel())]


def assert_last_image(result, offsets, expected):
    """Check the elements of the last image that were written, of which the very last must be one."""
    assert offsets.max() == result.numel() - 1
    start = result.numel() - result[-1].numel()
    was_written = torch.zeros(result[-1].numel(), dtype=torch.bool)
    was_written[offsets[offsets >= start] - start] = True
    was_written = was_written.as_strided(result[-1].shape, result[-1].stride())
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
    assert_last_image(y, run_far_end(getattr(kernels, f"{op}_forward"), (x, y), *arguments), expected)

    y[-1] = torch.from_numpy(expected[0])
    grad_output, grad_input = huge(y.shape, layout), huge(shape, layout, filled=False)
    saved = {"lrn": (x,), "softmax": (y,)}.get(op, ())
    offsets = run_far_end(getattr(kernels, f"{op}_backward"), (grad_output, *saved, grad_input), *arguments)
    backward = getattr(reference, f"{function}_backward")
    assert_last_image(grad_input, offsets, backward(last(grad_output), last(x), *reference_arguments))


def test_padding_backward_with_more_rows_than_one_launch_takes():
    grad_output = torch.empty(1, 1, 2**31 + 8, 2, dtype=torch.float16)
    grad_input = torch.empty(1, 1, 2**31 + 8, 1, dtype=torch.float16)
    grad_output[..., -1, :] = torch.tensor([1.0, 2.0])
    rows = run_far_end(kernels.pad_backward, (grad_output, grad_input), 0, 1)
    assert rows.tolist() == [0, 2**31 - 2, 2**31 - 1, 2**31 + 7]
    assert grad_input[..., -1, :].item() == 3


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

    def forward(y):
        kernels.batch_norm_forward(
            x, residual, y, stats, None, None, mean, var, None, False, 0.0, 1e-5, "silu", 0.0, False, None
        )

    def backward(grad_input):
        kernels.batch_norm_backward(
            grad_output,
            x,
            residual,
            None,
            stats,
            None,
            None,
            grad_input,
            None,
            None,
            None,
            False,
            "silu",
            0.0,
            None,
        )

    expected = reference.batch_norm(last(x), array(mean), array(var), **options).output
    assert_last_image(y, run_far_end(forward, (y,)), expected)
    stats[0], stats[1] = mean, (var + 1e-5).rsqrt()
    expected = reference.batch_norm_backward(last(grad_output), last(x), array(mean), array(var), **options)
    assert_last_image(grad_input, run_far_end(backward, (grad_input,)), expected.input)
