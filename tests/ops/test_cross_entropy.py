"""Cross-entropy's values, special cases and errors. Most tests share one shape, to compile few variants."""

import inspect
import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from gpu_nn2d import functional, reference
from gpu_nn2d._cupy_kernels import source
from perf.emulator import launches
from perf.emulator.ptx import Fault
from tests.ops.test_all_layers import _DataOps
from tests.support import targets
from tests.support.cross_entropy import CrossEntropyCase as Case
from tests.support.cross_entropy import random_labels
from tests.support.tensors import DTYPES, array, assert_matches, name_of, random, saved_by

F16, BF16, F32, F64 = DTYPES
INF, NAN = math.inf, math.nan
SHAPE = (2, 5, 4, 6)
PLAIN = Case(SHAPE, reduction="none")
FULL = Case(SHAPE, weighted=True, smoothing=0.2)
MANY_CLASSES = FULL._replace(shape=(1, 2100, 1, 16))  # too many for registers, and for shared memory

CASES = [
    PLAIN,
    PLAIN._replace(ignore_index=0, map_layout="strided"),
    PLAIN._replace(ignore_index=2**40, map_layout="transposed"),
    PLAIN._replace(ignore_index=-1, map_layout="expanded", layout="cropped"),
    PLAIN._replace(map_layout="slice", layout="nchw_slice", mean=1000),
    FULL._replace(layout="transposed", smoothing=1.0),
    FULL._replace(reduction="sum", mean=1000),
    MANY_CLASSES._replace(mean=1000),
    Case((3, 2, 7, 5), F16, "nhwc_unaligned", weighted=True, map_layout="unaligned"),
]
if targets.THOROUGH:
    CASES += [
        Case((2, classes, 3, 5), DTYPES[(c + i) % 4], layout, "none", weighted=c % 2 == 0, smoothing=i / 10)
        for c, classes in enumerate((1, 2, 19, 21, 150, 7000))
        for i, layout in enumerate(("nchw", "nhwc", "nhwc_slice", "expanded"))
    ]


def stock_step(x, labels, weight, grad_output, **options):
    """Return stock's loss and gradient, in float64 on the CPU."""
    x = x.detach().cpu().double().requires_grad_()
    loss = F.cross_entropy(x, labels.cpu(), None if weight is None else weight.cpu().double(), **options)
    return array(loss), array(torch.autograd.grad(loss, x, grad_output.cpu().double())[0])


def assert_like_stock(case, target, tensors):
    _, loss, grad_output, grad_input = case.run(target.device, tensors)
    expected_loss, expected_grad = stock_step(*tensors, grad_output, **case.options)
    assert_matches(loss, expected_loss)
    assert_matches(grad_input, expected_grad)
    assert {call.backend for call in target.calls} == {target.name}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_the_reference(target, case):
    case.check(target)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("smoothing", [0.0, 0.3])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_reference_matches_stock(reduction, smoothing, weighted):
    case = Case(SHAPE, F64, reduction=reduction, weighted=weighted, smoothing=smoothing, ignore_index=2)
    (x, labels, weight), _, grad_output, _ = case.run("cpu")
    arrays = array(x), labels.numpy(), array(weight)
    loss, grad = map(torch.from_numpy, stock_step(x, labels, weight, grad_output, **case.options))
    assert_matches(loss, reference.cross_entropy(*arrays, **case.options))
    assert_matches(grad, reference.cross_entropy_backward(array(grad_output), *arrays, **case.options))


def test_the_reference_refuses_a_label_that_is_no_class():
    with pytest.raises(IndexError, match="not ignore_index"):
        reference.cross_entropy([[0.0, 1.0]], [-1])


def test_the_signature_is_stocks():
    ours, stock = (inspect.signature(module.cross_entropy).parameters.values() for module in (functional, F))
    assert [(p.name, p.default, p.kind) for p in ours] == [(p.name, p.default, p.kind) for p in stock]


@pytest.mark.parametrize("legacy", [{"size_average": False}, {"reduce": False}, {"reduce": True}], ids=str)
def test_the_legacy_arguments_override_the_reduction(legacy):
    x, labels = random(SHAPE), random_labels(SHAPE)
    with pytest.warns(UserWarning, match="size_average and reduce"):
        results = [module.cross_entropy(x, labels, reduction="sum", **legacy) for module in (functional, F)]
    torch.testing.assert_close(*results)


SPECIAL_PIXELS = [
    (-INF, -INF, -INF),
    (0, INF, 0),
    (0, 0, NAN),
    (-INF, 0, 0),
    (0, -INF, 0),
    (1e37, -1e37, 0),
    (-3e38, -3e38, -3e38),
]


@pytest.mark.parametrize("ignored", [False, True])
@pytest.mark.parametrize(
    "case",
    [PLAIN, FULL._replace(reduction="none"), MANY_CLASSES._replace(reduction="none")],
    ids=["plain", "smoothed", "many classes"],
)
def test_infinities_and_nan_give_stocks_results(target, case, ignored):
    """Each special pixel ends in its three logits, and repeats the first of them in all other channels."""
    x, labels, weight = case.tensors(target.device)
    labels[:] = case.ignore_index if ignored else case.shape[1] - 3
    pixels = x.detach()[0].flatten(1)
    for column, logits in enumerate(SPECIAL_PIXELS):
        if case.shape[1] < 100 or logits[1] != -1e37:  # Its gaps from thousands of classes would overflow.
            pixels[:, column] = logits[0]
            pixels[-3:, column] = torch.tensor(logits)
    _, loss, grad_output, grad_input = case.run(target.device, (x, labels, weight))
    expected_loss, expected_grad = stock_step(x, labels, weight, grad_output, **case.options)
    assert_matches(loss, expected_loss, scale=10)
    assert_matches(grad_input, expected_grad)
    assert {call.backend for call in target.calls} == {target.name}


@pytest.mark.parametrize("case", [PLAIN, FULL, FULL._replace(reduction="sum")], ids=str)
def test_all_pixels_ignored_gives_stocks_result(target, case):
    x, labels, weight = case.tensors(target.device)
    assert_like_stock(case, target, (x, labels.fill_(case.ignore_index), weight))


@pytest.mark.parametrize("reduction", ["sum", "mean"])
@pytest.mark.parametrize("zeros", [5, 1], ids=["all weights", "those of the labels"])
def test_weights_of_zero_give_stocks_result(target, reduction, zeros):
    case = FULL._replace(reduction=reduction)
    x, labels, weight = case.tensors(target.device)
    weight[:zeros] = 0
    assert_like_stock(case, target, (x, labels.masked_fill(labels != case.ignore_index, 0), weight))


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("shape", [(0, 5, 4, 6), (2, 5, 0, 6)], ids=name_of)
def test_empty_input(target, shape, reduction):
    x, labels = random(shape, device=target.device).requires_grad_(), random_labels(shape, target.device)
    loss = functional.cross_entropy(x, labels, reduction=reduction)
    torch.testing.assert_close(loss, F.cross_entropy(x, labels, reduction=reduction), equal_nan=True)
    assert torch.autograd.grad(loss.sum(), x)[0].shape == shape


@pytest.mark.parametrize("backend", targets.NAMES)
def test_a_half_mean_of_more_pixels_than_half_can_count(backend):
    """The sum and the count both pass 65,504. On the small device, each program takes many tiles."""
    case = Case((2, 2, 200, 200), F16, ignore_index=-100)
    x = random(case.shape, F16, targets.DEVICE)
    labels = torch.randint(2, (2, 200, 200), device=targets.DEVICE)
    with targets.activate(backend, small_device=True) as target:
        loss = functional.cross_entropy(x, labels)
    target.assert_ran("cross_entropy")
    assert_matches(loss, reference.cross_entropy(array(x), labels.cpu().numpy()))


@pytest.mark.parametrize("weight_dtype", [F16, BF16, F32], ids=name_of)
def test_autocast_gives_float32_with_any_narrower_weight(target, weight_dtype):
    case = Case((2, 21, 16, 16), BF16, weighted=True, smoothing=0.1, autocast=True)
    x, labels, weight = case.tensors(target.device)
    case.check(target, (x, labels, weight.to(weight_dtype)))


MESSAGE = r"a label is outside 0\.\.C-1 and is not ignore_index"


def loss_with_label(case, label, device):
    x, labels, weight = case.tensors(device)
    labels[-1, -1, -2] = label
    return case.run(device, (x, labels, weight))


@pytest.mark.offline
@pytest.mark.parametrize("label", [-1, 2100, 2**32 + 1, -(2**63)])
@pytest.mark.parametrize("case", [PLAIN, FULL, MANY_CLASSES], ids=["plain", "mean", "many classes"])
def test_a_label_that_is_no_class_fails_an_assertion(kernel_target, case, label):
    """A read out of bounds would come first, and be another fault."""
    with pytest.raises(Fault, match=f"^assertion: .*{MESSAGE}"):
        loss_with_label(case, label, kernel_target.device)


@pytest.mark.offline
def test_without_assertions_such_a_label_gives_nan(kernel_target, monkeypatch):
    monkeypatch.setattr(source, "OPTIONS", (*source.OPTIONS, "-DNDEBUG"))
    if kernel_target.name == "triton":
        from gpu_nn2d.triton_kernels.cross_entropy.kernels import forward_kernel

        monkeypatch.setattr(forward_kernel, "debug", False)
    _, loss, _, grad_input = loss_with_label(FULL._replace(reduction="sum"), SHAPE[1], kernel_target.device)
    assert loss.isnan()
    assert grad_input.isnan().nonzero().tolist() == [[1, channel, 3, 4] for channel in range(SHAPE[1])]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", targets.KERNEL_NAMES)
def test_the_assertion_reaches_the_user(backend):
    """It leaves CUDA unusable, so it needs a process of its own."""
    pytest.importorskip(backend)
    script = f"""if True:
        import torch, gpu_nn2d
        x, labels = torch.zeros(1, 3, 4, 4, device="cuda"), torch.full((1, 4, 4), 3, device="cuda")
        with gpu_nn2d.use_backend({backend!r}):
            gpu_nn2d.functional.cross_entropy(x, labels).item()
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode
    assert "device-side assert" in result.stderr
    assert "is not ignore_index" in result.stdout + result.stderr


BAD_CALLS = {
    "other pixels": lambda labels, weight: {"target": labels[:, :3]},
    "other images": lambda labels, weight: {"target": labels[:1]},
    "labels with a channel": lambda labels, weight: {"target": labels[:, None]},
    "int32 labels": lambda labels, weight: {"target": labels.int()},
    "float labels": lambda labels, weight: {"target": labels.float()},
    "labels in a list": lambda labels, weight: {"target": labels.tolist()},
    "too few weights": lambda labels, weight: {"weight": weight[:4]},
    "float64 weight": lambda labels, weight: {"weight": weight.double()},
    "weight in a list": lambda labels, weight: {"weight": weight.tolist()},
    "weight that requires grad": lambda labels, weight: {"weight": weight.clone().requires_grad_()},
    "unknown reduction": lambda labels, weight: {"reduction": "max"},
    "too much smoothing": lambda labels, weight: {"label_smoothing": 1.5},
    "no smoothing at all": lambda labels, weight: {"label_smoothing": None},
    "float ignore_index": lambda labels, weight: {"ignore_index": 255.0},
    "huge ignore_index": lambda labels, weight: {"ignore_index": 2**63},
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_a_bad_call_raises_stocks_error_even_after_a_good_one(target, name):
    x, labels, weight = FULL.tensors(target.device)
    good = {"input": x, "target": labels, "weight": weight, **FULL.options}
    functional.cross_entropy(**good)
    target.launches.clear()
    bad = good | BAD_CALLS[name](labels, weight)
    with pytest.raises((RuntimeError, TypeError, ValueError)) as stock:
        F.cross_entropy(**bad)
    with pytest.raises(stock.type):
        functional.cross_entropy(**bad)
    assert not target.launches


def test_a_weight_may_require_grad_where_none_is_taken(target):
    x, labels, weight = FULL.tensors(target.device)
    with torch.no_grad():
        losses = [
            m.cross_entropy(x, labels, weight.requires_grad_(), **FULL.options) for m in (functional, F)
        ]
    torch.testing.assert_close(*losses)
    target.assert_ran("cross_entropy")


@pytest.mark.parametrize(
    ("shape", "probabilities", "reason"),
    [(SHAPE, True, "probabilities"), ((9, 5), False, "2D"), ((2, 5, 3, 2, 4), False, "5D")],
)
def test_other_forms_run_on_torch_ops(kernel_target, shape, probabilities, reason):
    device = kernel_target.device
    x, weight = random(shape, device=device), random([5], device=device).abs()
    labels = random(shape, device=device).softmax(1) if probabilities else random_labels(shape, device)
    torch.testing.assert_close(
        *(module.cross_entropy(x, labels, weight, label_smoothing=0.1) for module in (functional, F))
    )
    ((op, backend, logged),) = kernel_target.calls
    assert (op, backend, reason in logged) == ("cross_entropy", "torch", True)


def test_backward_keeps_the_calls_own_tensors_and_one_scalar(kernel_target):
    tensors = FULL.tensors(kernel_target.device)
    _, (*given, divisor) = saved_by(lambda: functional.cross_entropy(*tensors, **FULL.options))
    assert [tensor.data_ptr() for tensor in given] == [tensor.data_ptr() for tensor in tensors]
    assert divisor.shape == ()


@pytest.mark.parametrize(("reduction", "count"), [("none", 2), ("sum", 3), ("mean", 3)])
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("backend", targets.KERNEL_NAMES)
def test_no_hidden_copy_cast_or_fill(backend, autocast, layout, reduction, count):
    case = Case(SHAPE, BF16, layout, reduction, True, 0.1, map_layout="slice", autocast=autocast)
    x, labels, weight = case.tensors(targets.DEVICE)
    grad_output = random(labels.shape if reduction == "none" else (), case.loss_dtype, x.device, "expanded")
    with launches.collecting(backend) as launched, _DataOps() as ops:
        with torch.autocast(x.device.type, BF16, enabled=autocast):
            loss = functional.cross_entropy(x, labels, weight, **case.options)
        torch.autograd.grad(loss, x, grad_output)
    assert (len(launched), ops.seen) == (count, [])
