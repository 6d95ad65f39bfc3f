"""What random values of ordinary size cannot show of batch norm's epilogue."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from triton import CompilationError

from gpu_nn2d import functional, triton_kernels
from gpu_nn2d._norm_arguments import Affine, Epilogue, Gradients, Running, Saved
from perf.emulator import compilers, launches
from tests.support import plans, schedules, targets
from tests.support.tensors import array, random

NAN = float("nan")


def test_mish_keeps_its_relative_accuracy_far_from_zero():
    values = [-1e30, -200, -80, -40, -15, -5, 0, 1e-10, 5, 15, 21.9, 22.1, 45, 100, 1e30, NAN]
    with targets.activate("triton") as target:
        x = torch.tensor(values, device=target.device).view(1, 1, 4, 4).requires_grad_()
        mean, var = x.new_zeros(1), x.new_ones(1)
        y = functional.batch_norm(x, mean, var, eps=1e-12, activation="mish")
        (grad,) = torch.autograd.grad(y, x, torch.ones_like(y))
        target.assert_ran("batch_norm", "batch_norm_backward")
    exact = x.detach().double().requires_grad_()
    expected = F.mish(exact)
    np.testing.assert_allclose(array(y), array(expected), rtol=1e-5, atol=1e-38)
    np.testing.assert_allclose(
        array(grad), array(*torch.autograd.grad(expected.sum(), exact)), rtol=1e-5, atol=1e-38
    )


def test_a_dropped_image_still_spreads_nan():
    with targets.activate("triton", small_device=True) as target:
        x, residual, grad = (random((21, 40, 7, 7), torch.bfloat16, target.device, "nhwc") for _ in range(3))
        scale = torch.ones_like(x[:, :1, :1, :1]).contiguous()
        scale[1], x[1, 0, 0, 0], grad[1, 1, 0, 0] = 0, NAN, NAN
        mean, var, weight, bias = (torch.ones(40, device=x.device) for _ in range(4))
        wanted = x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()
        y = functional.batch_norm(x, mean, var, weight, bias, training=True, residual=residual, scale=scale)
        grad_input, _, _ = torch.autograd.grad(y, wanted, grad)
        target.assert_ran("batch_norm", "batch_norm_backward")
    assert y[:, 0].isnan().all() and not y[:, 1:].isnan().any()
    assert grad_input[:, :2].isnan().all() and not grad_input[:, 2:].isnan().any()


def test_the_mask_of_a_frozen_layer_stops_nan_gradients():
    with targets.activate("triton", small_device=True) as target:
        x = random((3, 9, 8, 16), torch.bfloat16, target.device).requires_grad_()
        residual = random(x.shape, torch.float32, x.device).requires_grad_()
        vectors = (torch.ones(9, device=x.device) for _ in range(4))
        y = functional.frozen_batch_norm(x, *vectors, residual=residual, activation="relu")
        grads = torch.autograd.grad(y, (x, residual), torch.full_like(y, NAN))
        target.assert_ran("batch_norm", "batch_norm_backward")
    for grad in grads:
        assert torch.equal(grad.isnan(), y > 0)
        assert not grad[y == 0].any()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "shape", [(128, 256, 56, 56), (128, 160, 7, 7), (8, 27, 65, 65), (256, 512, 3, 3), (4, 64, 8, 8)]
)
def test_a_scale_changes_neither_the_launches_nor_the_mask(shape, layout):
    def planned(scale):
        x, residual = (plans.meta_image(shape, torch.bfloat16, layout) for _ in range(2))
        options = {"training": True, "residual": residual, "activation": "relu", "scale": scale}
        step = plans.step("triton", lambda: functional.batch_norm(x, None, None, **options))
        return [
            (launch.kernel, launch.blocks, any(tensor.dtype == torch.uint8 for tensor in launch.tensors))
            for launch in step
        ]

    scaled = planned(torch.empty(shape[0], 1, 1, 1, dtype=torch.bfloat16, device="meta"))
    assert scaled == planned(None)
    assert any(has_mask for _, _, has_mask in scaled)


@pytest.mark.offline
def test_an_unknown_activation_does_not_compile():
    x, stats = torch.empty(2, 8, 4, 4, device="meta"), torch.empty(3, 8, device="meta")
    epilogue = Epilogue(activation="softsign")
    with launches.collecting("triton") as found:
        groups = Affine(), Running(stats[0], stats[1]), epilogue
        schedules.run(
            triton_kernels, "batch_norm_forward", x, x, *groups, stats=None, training=False, eps=1e-5
        )
        groups = Gradients(input=x), Saved(stats, x), Affine(), epilogue
        schedules.run(triton_kernels, "batch_norm_backward", x, *groups, training=False)
    assert len(found) == 2
    for launch in found:
        with pytest.raises(CompilationError) as raised:
            compilers.compile_launch(launch)
        error = raised.value
        while error.__cause__:
            error = error.__cause__
        assert error.error_message == "unknown activation"
