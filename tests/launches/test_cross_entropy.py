"""Cross-entropy on "cuda": stock's dtypes, layouts and errors, and what a call costs the host."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import gpu_nn2d
from gpu_nn2d import functional
from gpu_nn2d._backends import log
from perf.emulator import launches
from tests.support import targets
from tests.support.tensors import DTYPES

SHAPE = (2, 5, 4, 6)


def tensors(dtype=torch.float32, label_dtype=torch.int64, shape=SHAPE):
    layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    x = torch.empty(shape, dtype=dtype, device="cuda", memory_format=layout, requires_grad=True)
    return x, torch.empty((shape[0], *shape[2:]), dtype=label_dtype, device="cuda")


def outcome(function, x, labels, weight=None, autocast=False, **options):
    try:
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = function(x, labels, weight, **options)
    except (RuntimeError, ValueError) as error:
        return type(error)
    (grad,) = torch.autograd.grad(loss, x, torch.empty_like(loss))
    return loss.dtype, loss.shape, loss.stride(), grad.dtype  # Our gradient has the logits' layout.


@pytest.mark.parametrize("name", targets.NAMES)
def test_dtypes_layouts_and_errors_are_stocks(name):
    selected = gpu_nn2d.use_backend(name) if name == "torch" else launches.collecting(name)
    with selected, log.recording() as calls:
        for dtype, weight_dtype, autocast, reduction in itertools.product(
            DTYPES, (None, *DTYPES), (False, True), ("mean", "none")
        ):
            weight = weight_dtype and torch.empty(5, dtype=weight_dtype, device="cuda")
            arguments = *tensors(dtype), weight, autocast
            ours, stock = (outcome(m.cross_entropy, *arguments, reduction=reduction) for m in (functional, F))
            assert ours == stock
            assert stock is RuntimeError or {call.backend for call in calls} == {name}
            calls.clear()


@pytest.mark.parametrize("fault", ["uint8 labels", "labels on the CPU", "weight on the CPU"])
def test_what_stock_refuses_on_cuda_is_refused(backend, received, fault):
    x, labels = tensors(label_dtype=torch.uint8 if "uint8" in fault else torch.int64)
    arguments = x, labels.cpu() if fault == "labels on the CPU" else labels
    weight = torch.ones(5) if "weight" in fault else None
    assert [outcome(m.cross_entropy, *arguments, weight) for m in (functional, F)] == [RuntimeError] * 2
    assert not received


@pytest.mark.parametrize("shape", [SHAPE, (0, 5, 4, 6), (2, 5, 3), (2, 5, 3, 3, 3)], ids=str)
def test_torch_ops_are_deterministic_where_stock_is_not(shape):
    arguments = *tensors(shape=shape), torch.empty(5, device="cuda")
    expected = outcome(F.cross_entropy, *arguments)
    torch.use_deterministic_algorithms(True)
    try:
        assert outcome(F.cross_entropy, *arguments) is RuntimeError
        with gpu_nn2d.use_backend("torch"):
            assert outcome(functional.cross_entropy, *arguments, label_smoothing=0.1) == expected
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_step_is_three_launches_that_a_graph_captures(backend, received):
    arguments = *tensors(torch.bfloat16), torch.empty(5, device="cuda"), True
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        expected = outcome(functional.cross_entropy, *arguments, label_smoothing=0.1)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):  # A synchronisation would raise.
        assert outcome(functional.cross_entropy, *arguments, label_smoothing=0.2) == expected
    assert len(received) == 2 * 3
