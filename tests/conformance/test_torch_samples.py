"""PyTorch's samples and error inputs for these layers, against what stock makes of them in float64."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F

import gpu_nn2d
from gpu_nn2d import functional
from tests.support import targets
from tests.support.checks import OPS
from tests.support.tensors import arrange, array, assert_matches, name_of, random

# Stock has no samples of CrossMapLRN2d or SyncBatchNorm.
MODULES = {
    "BatchNorm2d": "batch_norm",
    "LocalResponseNorm": "lrn",
    "Softmax2d": "softmax",
    "ReplicationPad2d": "pad",
    "AdaptiveAvgPool2d": "pool",
    "ReflectionPad2d": "pad",
    "GroupNorm": "group_norm",
    "InstanceNorm2d": "group_norm",
}
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=name_of)


@pytest.fixture(autouse=True)
def _one_dtype_on_triton(request):
    """Nearly every sample is another variant for Triton to compile."""
    parameters = request.node.callspec.params
    is_repetition = parameters["kernel_target"] == "triton" and parameters.get("dtype") is torch.float64
    if is_repetition and not targets.THOROUGH:
        pytest.skip("float64 on Triton needs EVERY_VARIANT=1")


def exact(value):
    """Return a float64 copy on the CPU of a tensor, and any other value as it is."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().to("cpu", torch.float64, copy=True).requires_grad_(value.requires_grad)


def assert_agree(target, op, covered, ours, stock):
    """Each side is an output, and the tensors whose values and gradients are compared after it."""
    grad_output = random(ours[0].shape, ours[0].dtype, target.device)
    results = []
    for (y, tensors), grad in [(ours, grad_output), (stock, exact(grad_output))]:
        wanted = [tensor for tensor in tensors if tensor.requires_grad]
        results.append([y, *tensors, *torch.autograd.grad(y, wanted, grad, materialize_grads=True)])
    if covered:
        target.assert_ran(op, f"{op}_backward")
    else:
        assert {call.backend for call in target.calls} == {"torch"}
        target.calls.clear()

    assert ours[0].dtype == ours[1][0].dtype
    for actual, expected in zip(*results, strict=True):
        if actual.is_floating_point():
            # Samples are of order 1, and some gradients cancel to almost nothing.
            assert_matches(actual, array(expected), scale=abs(array(expected)).max(initial=1))
        else:
            assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize(("layout", "dtype"), [("nchw", torch.float64), ("nhwc", torch.float32)], ids=name_of)
@pytest.mark.parametrize(
    ("name", "training"),
    [*((name, True) for name in MODULES), ("BatchNorm2d", False), ("InstanceNorm2d", False)],
    ids=str,
)
def test_module_samples(torch_databases, kernel_target, name, training, layout, dtype):
    info, device = torch_databases[0][f"nn.{name}"], kernel_target.device
    samples = info.module_inputs_func(info, device=device, dtype=dtype, requires_grad=True, training=training)
    assert samples
    for sample in samples:
        args, kwargs = sample.constructor_input.args, sample.constructor_input.kwargs
        ours = getattr(gpu_nn2d, name)(*args, **kwargs).to(device, dtype).train(training)
        stock = info.module_cls(*args, **kwargs).double().train(training)
        assert repr(ours) == repr(stock)
        for value in ours.state_dict().values():
            if value.is_floating_point():
                value.uniform_(0.5, 2)
        stock.load_state_dict(ours.state_dict())

        x = arrange(sample.forward_input.args[0].detach(), layout).requires_grad_()
        sides = [
            (layer(input), [input, *layer.parameters(), *layer.buffers()])
            for layer, input in [(ours, x), (stock, exact(x))]
        ]
        assert_agree(kernel_target, MODULES[name], x.numel() > 0, *sides)


def test_module_error_inputs(torch_databases, kernel_target):
    checked = 0
    for name in MODULES:
        info = torch_databases[0][f"nn.{name}"]
        if info.module_error_inputs_func is None:
            continue
        for error in info.module_error_inputs_func(
            info, device=kernel_target.device, dtype=torch.float32, requires_grad=False, training=True
        ):
            built, called = error.module_error_input.constructor_input, error.module_error_input.forward_input
            with pytest.raises(error.error_type, match=error.error_regex):
                layer = getattr(gpu_nn2d, name)(*built.args, **built.kwargs).to(kernel_target.device)
                layer(*called.args, **called.kwargs)
            checked += 1
    assert checked
    assert not kernel_target.launches


def op_samples(databases, name, target, dtype):
    info = databases[1][name]
    samples = list(info.sample_inputs(target.device.type, dtype, requires_grad=True))
    assert samples
    return samples


def assert_calls_agree(target, op, covered, ours, stock, *args, **kwargs):
    sides = [
        (function(*given, **kwargs), [value for value in given if isinstance(value, torch.Tensor)])
        for function, given in [(stock, [exact(value) for value in args]), (ours, args)]
    ]
    assert_agree(target, op, covered and args[0].numel() > 0, *reversed(sides))


@dtypes
@pytest.mark.parametrize("function", ["local_response_norm", "adaptive_avg_pool2d"])
def test_function_samples(torch_databases, kernel_target, function, dtype):
    pair = getattr(functional, function), getattr(F, function)
    for sample in op_samples(torch_databases, f"nn.functional.{function}", kernel_target, dtype):
        assert_calls_agree(
            kernel_target, OPS[function], True, *pair, sample.input, *sample.args, **sample.kwargs
        )


@dtypes
@pytest.mark.parametrize("variant", ["replicate", "replicate_negative", "reflect"])
def test_pad_samples(torch_databases, kernel_target, variant, dtype):
    mode = variant.removesuffix("_negative")
    ours = functional.reflection_pad2d if mode == "reflect" else functional.replication_pad2d
    pair = ours, lambda x, padding: F.pad(x, padding, mode)
    for sample in op_samples(torch_databases, f"nn.functional.pad.{variant}", kernel_target, dtype):
        padding = sample.args[0]
        assert_calls_agree(kernel_target, "pad", len(padding) == 4, *pair, sample.input, padding)


@dtypes
def test_softmax_samples_with_their_dimension_as_channels(torch_databases, kernel_target, dtype):
    for sample in op_samples(torch_databases, "softmax", kernel_target, dtype):
        x = torch.atleast_1d(sample.input.detach())
        dim = sample.args[0] % x.dim()
        x = x.reshape(math.prod(x.shape[:dim]), x.shape[dim], 1, math.prod(x.shape[dim + 1 :]))
        assert_calls_agree(
            kernel_target, "softmax", True, functional.softmax2d, torch.nn.Softmax2d(), x.requires_grad_()
        )


@dtypes
@pytest.mark.parametrize("as_images", [False, True])
def test_batch_norm_samples(torch_databases, kernel_target, as_images, dtype):
    """Most samples have another rank, so they also run reshaped to images."""
    pair = functional.batch_norm, F.batch_norm
    for sample in op_samples(torch_databases, "nn.functional.batch_norm", kernel_target, dtype):
        x = sample.input.detach()
        if as_images:
            x = x.reshape(len(x), len(x) and x.shape[1], 1, math.prod(x.shape[2:]))
        assert_calls_agree(
            kernel_target,
            "batch_norm",
            x.dim() >= 2,
            *pair,
            x.requires_grad_(),
            *sample.args,
            **sample.kwargs,
        )


@pytest.mark.parametrize("function", ["group_norm", "instance_norm"])
def test_group_norm_and_instance_norm_samples(torch_databases, kernel_target, function):
    pair = getattr(functional, function), getattr(F, function)
    for sample in op_samples(torch_databases, f"nn.functional.{function}", kernel_target, torch.float64):
        covered = sample.kwargs.get("eps", 1) > 0
        # Only positional tensors get a float64 copy, and have their gradients compared.
        bound = inspect.signature(pair[1]).bind(sample.input, *sample.args, **sample.kwargs)
        bound.apply_defaults()
        assert_calls_agree(kernel_target, "group_norm", covered, *pair, *bound.args)


@pytest.mark.parametrize("function", ["adaptive_avg_pool2d", "group_norm"])  # The others have none.
def test_function_error_inputs(torch_databases, kernel_target, function):
    info = torch_databases[1][f"nn.functional.{function}"]
    errors = list(info.error_inputs(kernel_target.device.type))
    assert errors
    for error in errors:
        sample = error.sample_input
        with pytest.raises(error.error_type, match=error.error_regex):
            getattr(functional, function)(sample.input, *sample.args, **sample.kwargs)
    assert not kernel_target.launches
