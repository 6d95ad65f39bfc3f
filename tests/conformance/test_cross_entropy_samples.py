"""PyTorch's samples of cross-entropy, against what stock makes of them in float64."""

import math

import pytest
import torch
import torch.nn.functional as F

import gpu_nn2d
from gpu_nn2d import functional
from tests.conformance.test_torch_samples import assert_agree, exact
from tests.support import targets

# The samples' many class counts would each compile variants of Triton's kernels.
BACKENDS = pytest.mark.parametrize("backend", targets.KERNEL_NAMES if targets.THOROUGH else ["cupy"])


def check(target, ours, stock, x, labels):
    """Most samples have another rank, so those with labels also run reshaped to images."""
    forms = [(x, labels)]
    if not labels.is_floating_point():
        images, classes, *plane = x.shape if x.dim() > 1 else (1, *x.shape)
        pixels = math.prod(plane)
        forms.append((x.reshape(images, classes, 1, pixels), labels.reshape(images, 1, pixels)))
    for x, labels in forms:
        x = x.detach().requires_grad_()
        twin, twin_labels = exact(x), exact(labels) if labels.is_floating_point() else labels.cpu()
        covered = x.dim() == 4 and x.numel() and not labels.is_floating_point()
        sides = (ours(x, labels), [x]), (stock(twin, twin_labels), [twin])
        assert_agree(target, "cross_entropy", covered, *sides)


@BACKENDS
def test_function_samples(torch_databases, backend):
    info = torch_databases[1]["nn.functional.cross_entropy"]
    samples = list(info.sample_inputs(targets.DEVICE.type, torch.float32))
    assert samples
    with targets.activate(backend) as target:
        for sample in samples:
            options, exact_options = sample.kwargs, {k: exact(v) for k, v in sample.kwargs.items()}
            check(
                target,
                lambda *tensors, options=options: functional.cross_entropy(*tensors, **options),
                lambda *tensors, options=exact_options: F.cross_entropy(*tensors, **options),
                sample.input,
                *sample.args,
            )


@BACKENDS
def test_module_samples(torch_databases, backend):
    info = torch_databases[0]["nn.CrossEntropyLoss"]
    samples = info.module_inputs_func(
        info, device=targets.DEVICE, dtype=torch.float64, requires_grad=False, training=True
    )
    assert samples
    with targets.activate(backend) as target:
        for sample in samples:
            args, kwargs = sample.constructor_input.args, sample.constructor_input.kwargs
            ours, stock = gpu_nn2d.CrossEntropyLoss(*args, **kwargs), info.module_cls(*args, **kwargs).cpu()
            assert repr(ours) == repr(stock)
            check(target, ours, stock, *sample.forward_input.args)
