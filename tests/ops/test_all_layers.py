"""What every layer promises."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from perf.emulator import launches
from tests.support import layers, targets
from tests.support.checks import GIVES_NCHW, LayerCase
from tests.support.layers import KEEP_DTYPE, NAMES, SHAPE, backward_launches
from tests.support.tensors import LAYOUTS, random

CALLS = [
    ("local_response_norm", (4, 0.8)),
    ("cross_map_lrn2d", (5, 0.8)),
    ("softmax2d", ()),
    ("replication_pad2d", ((1, 2, 0, 1),)),
    ("reflection_pad2d", ((1, 2, 0, 1),)),
    ("adaptive_avg_pool2d", (1,)),
    ("adaptive_avg_pool2d", ((3, 4),)),
]
# Each layout occurs for the input and for grad_output, and the dense ones meet in every mix.
LAYOUT_PAIRS = [
    ("nchw", "nhwc"),
    ("nhwc", "nchw"),
    ("nhwc", "nhwc"),
    ("nhwc", "expanded"),
    ("expanded", "expanded"),
    *zip(LAYOUTS[2:], (*LAYOUTS[4:], *LAYOUTS[2:4]), strict=True),
]


@pytest.mark.parametrize(("layout", "grad_layout"), LAYOUT_PAIRS)
@pytest.mark.parametrize(("function", "args"), CALLS, ids=str)
def test_any_strides(target, function, args, layout, grad_layout):
    keep = function in GIVES_NCHW and grad_layout.startswith("nhwc")
    LayerCase(function, (2, 8, 4, 6), args, torch.float32, layout, grad_layout, keep).check(target)


@pytest.mark.parametrize("name", NAMES)
def test_inputs_are_never_written_and_runs_are_identical(target, name):
    layer = layers.ours(name, target.device)
    x = random(SHAPE, device=target.device).requires_grad_()
    grad_output = torch.randn_like(layer(x))
    copies = x.clone(), grad_output.clone()
    torch.use_deterministic_algorithms(True)
    try:
        runs = [(y := layer(x), *torch.autograd.grad(y, x, grad_output)) for _ in range(2)]
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(runs[0], runs[1], rtol=0, atol=0)
    torch.testing.assert_close((x, grad_output), copies, rtol=0, atol=0)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "Softmax2d"])  # stock's keeps its output
@pytest.mark.parametrize("dims", [3, 4])
def test_the_output_may_be_changed_in_place(target, name, dims):
    layer = layers.ours(name, target.device)
    needs_batch = name in ("BatchNorm2d", "CrossMapLRN2d", "GroupNorm")
    x = random(SHAPE if needs_batch else SHAPE[-dims:], device=target.device).requires_grad_()
    (expected,) = torch.autograd.grad(layer(x).relu().square().sum(), x)
    (actual,) = torch.autograd.grad(layer(x).relu_().square().sum(), x)
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("name", NAMES)
def test_autocast_dtypes_take_one_launch_and_round_once(kernel_target, name):
    layer = layers.ours(name, kernel_target.device)
    x = random(SHAPE, torch.bfloat16, kernel_target.device).requires_grad_()
    with kernel_target.autocast():
        y = layer(x)
    assert len(kernel_target.launches) == 1
    assert y.dtype == (torch.float32 if name in KEEP_DTYPE else torch.bfloat16)
    exact = layer(x.float())
    torch.testing.assert_close(y, exact.to(y.dtype))
    grad_output = torch.randn_like(y)
    torch.testing.assert_close(
        *(torch.autograd.grad(out, x, grad_output.to(out.dtype)) for out in (y, exact))
    )


class _DataOps(TorchDispatchMode):
    """Collects the torch ops that read or write a tensor's values."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not (op.is_view or "empty" in op.__name__ or op.__name__.startswith("set_")):
            self.seen.append(op)
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("grad_layout", ["nchw", "nhwc", "expanded", "nhwc_slice"])
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("backend", targets.KERNEL_NAMES)
def test_no_hidden_copy_cast_or_fill(backend, name, layout, grad_layout):
    layer = layers.ours(name, targets.DEVICE)
    x = random(SHAPE, torch.bfloat16, targets.DEVICE, layout).requires_grad_()
    with launches.collecting(backend) as launched:
        with _DataOps() as forward:
            y = layer(x)
        grad_output = random(y.shape, y.dtype, y.device, grad_layout)
        with _DataOps() as backward:
            torch.autograd.grad(y, x, grad_output)
    assert len(launched) == 1 + backward_launches(name)
    assert forward.seen == backward.seen == []


@pytest.mark.parametrize("name", NAMES)
def test_gradcheck(target, name):
    layer = layers.ours(name, target.device, torch.float64)
    x = random(SHAPE, torch.float64, target.device).requires_grad_()
    assert torch.autograd.gradcheck(layer, x, fast_mode=True, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(layer, x, fast_mode=True)
    assert target.calls[0].backend == target.name


@pytest.mark.parametrize("name", NAMES)
def test_transforms_agree_with_autograd(target, name):
    layer = layers.ours(name, target.device, torch.float64).eval()
    x, tangent = (random(SHAPE, torch.float64, target.device, "nhwc") for _ in range(2))
    leaf = x.clone().requires_grad_()
    (expected,) = torch.autograd.grad(layer(leaf).sin().sum(), leaf)
    target.launches.clear()

    def loss(x):
        return layer(x).sin().sum()

    torch.testing.assert_close(torch.func.grad(loss)(x), expected)
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(loss))(x[:, None])[:, 0], expected)
    torch.testing.assert_close(torch.func.jvp(loss, (x,), (tangent,))[1], (expected * tangent).sum())
    with forward_ad.dual_level():
        derivative = forward_ad.unpack_dual(loss(forward_ad.make_dual(x, tangent))).tangent
    torch.testing.assert_close(derivative, (expected * tangent).sum())
    assert not target.launches


@pytest.mark.parametrize("name", NAMES)
def test_subclasses_and_lazy_negation_run_on_torch_ops(kernel_target, name):
    class Tagged(torch.Tensor):
        pass

    layer = layers.ours(name, kernel_target.device)
    x = random(SHAPE, device=kernel_target.device)
    tagged, negated = layer(x.as_subclass(Tagged)), layer(torch._neg_view(-x))
    assert not kernel_target.launches
    assert type(tagged) is Tagged
    torch.testing.assert_close([tagged.as_subclass(torch.Tensor), negated], [layer(x)] * 2)


@pytest.mark.parametrize("name", NAMES)
def test_input_must_be_a_tensor(name):
    with pytest.raises(TypeError, match="input must be a Tensor, not ndarray"):
        layers.ours(name)(random(SHAPE).numpy())
