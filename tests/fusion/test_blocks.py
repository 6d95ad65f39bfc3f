"""Each way of writing a block gives stock's results, and fuses exactly where that is safe."""

import copy
import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gpu_nn2d
from tests.fusion.models import CHANNELS, assert_same_step, batch, conv, fusions, step, twins
from tests.support.targets import activate

CASES = {}


def fuses(*expected):
    """Register a `forward`, with what each of its batch norm calls fuses."""

    def register(forward):
        CASES[forward.__name__] = forward, list(expected)

    return register


def block(forward):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.bn, self.bn2 = conv(), nn.BatchNorm2d(CHANNELS), nn.BatchNorm2d(CHANNELS)
            self.relu, self.empty, self.drop = nn.ReLU(inplace=True), nn.Sequential(), nn.Dropout(0.0)
            self.layers = nn.ModuleList([conv(), nn.BatchNorm2d(CHANNELS), nn.Identity(), nn.GELU()])
            self.named = nn.ModuleDict({"norm": nn.BatchNorm2d(CHANNELS), "act": nn.ReLU6()})
            self.seen, self.calls, self.option = [], 0, None

        def helper(self, x):
            return self.bn(self.conv(x))

        @property
        def counted(self):
            self.calls += 1
            return self.relu

    Block.forward = forward
    return Block()


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


# fmt: off
@fuses("add+relu")
def statements(self, x):
    out = self.conv(x)
    out = self.bn(out)
    out += x
    out = self.relu(out)
    return out

@fuses("add+silu")
def one_expression(self, x):
    return F.silu(x + self.bn(self.conv(x)), inplace=True)

@fuses("add+leaky_relu")
def functions(self, x):
    return torch.nn.functional.leaky_relu(torch.add(self.bn(x), x), 0.3)

@fuses("add+relu")
def methods(self, x):
    out = self.bn(x)
    out.add_(x)
    return out.relu_()

@fuses("gelu_tanh", "hardswish")
def keywords(self, x):
    return F.hardswish(self.bn2(input=F.gelu(self.bn(x), approximate="tanh")))

@fuses("add")
def two_adds(self, x):
    return F.relu(self.bn(x) + x + x)

@fuses("relu")
def add_after_activation(self, x):
    return torch.relu(self.bn(x)) + x

@fuses("add+relu")
def through_a_method(self, x):
    return self.relu(self.helper(x) + x)

@fuses("add+relu")
def past_modules_that_do_nothing(self, x):
    out = self.drop(self.bn(x))
    out += self.empty(x)
    return self.relu(out)

@fuses("relu")
def past_conditions(self, x):
    out = self.bn(x)
    if self.option is not None or self.calls > 0 or not self.relu:
        out = out * 2
    return self.relu(out)

@fuses("gelu")
def in_a_loop(self, x):
    for layer in self.layers:
        x = layer(x)
    return x

@fuses("gelu")
def in_a_counted_loop(self, x):
    for index, layer in enumerate(self.layers):
        x = layer(x)
        if index == 0:
            x = x * 2
    return x

@fuses("gelu", "relu6")
def by_subscript(self, x):
    return self.named["act"](self.named["norm"](self.layers[-1](self.layers[1](x))))

@fuses("relu", "relu")
def one_layer_twice(self, x):
    for _ in range(2):
        x = self.relu(self.bn(self.conv(x)))
    return x

@fuses("relu")
def in_a_closure(self, x):
    return torch.cat([self.relu(self.bn(part)) for part in [x]])

@fuses("relu")
def inside_a_with_block(self, x):
    with torch.enable_grad():
        x = self.bn(x)
        x = self.relu(x)
    return x

@fuses("", "add+relu")
def two_branches(self, x):
    return self.relu(self.bn(x) + self.bn2(self.conv(x)))

@fuses("", "add+relu")
def two_branches_in_place(self, x):
    out = self.bn(x)
    out += self.bn2(self.conv(x))
    return self.relu(out)

@fuses("", "add")
def one_layer_on_both_branches(self, x):
    out = self.bn(x)
    shortcut = self.bn(self.conv(x))
    out += shortcut
    return out

@fuses("relu")
def python_random(self, x):
    scale = random.random()
    return self.relu(self.bn(x)) * scale

@fuses("")
def random_choice_of_activation(self, x):
    out = self.bn(x)
    return self.relu(out) if random.random() < 0.5 else out.tanh()

@fuses("")
def appended(self, x):
    out = self.bn(x)
    self.seen.append(out)
    return F.relu(out) + self.seen.pop()

@fuses("")
def instance_test(self, x):
    out = self.bn(x)
    return self.relu(out) if isinstance(out, torch.Tensor) and type(out) is torch.Tensor else x

@fuses("")
def grad_mode_test(self, x):
    out = self.bn(x)
    return self.relu(out) if torch.is_grad_enabled() else out

@fuses("")
def grad_mode_change(self, x):
    out = self.bn(x)
    with torch.no_grad():
        gate = F.relu(out)
    return gate * x

@fuses("")
def input_changed_before_the_add(self, x):
    with torch.no_grad():
        hidden = self.conv(x)
        out = self.bn(hidden)
        hidden.mul_(3)
        out += hidden
    return self.relu(out) * x

@fuses("")
def input_changed_by_the_shortcut(self, x):
    with torch.no_grad():
        hidden = self.conv(x)
        out = self.bn(hidden)
        out += self.relu(hidden)
    return out * x

@fuses("")
def statistics_read_before_the_add(self, x):
    out = self.bn(x)
    out += self.bn.running_mean.view(-1, 1, 1)
    return self.relu(out)

@fuses("")
def intermediate_used_twice(self, x):
    out = self.bn(x)
    return F.relu(out) * out

@fuses("add")
def sum_used_twice(self, x):
    out = self.bn(x) + x
    return F.relu(out) * out

@fuses("")
def intermediate_used_after_the_add(self, x):
    out = self.bn(x)
    return F.relu(out + x) * out

@fuses("")
def added_to_itself(self, x):
    out = self.bn(x)
    return F.relu(out + out)

@fuses("")
def alias_used_after_in_place(self, x):
    out = self.bn(x)
    alias = out
    out += x
    out = self.relu(out)
    return alias * 2

@fuses("", "")
def alias_used_after_two_branches(self, x):
    out = self.bn(x)
    alias = out
    out += self.bn2(x)
    return alias

@fuses("")
def result_of_in_place_dropped(self, x):
    out = self.bn(x)
    self.relu(out)
    return out

@fuses("")
def added_into_the_input(self, x):
    total = x * 2
    view = total[:]
    total += self.bn(x)
    return view

@fuses("", "")
def used_by_the_next_iteration(self, x):
    out = x
    for _ in range(2):
        x = x + out
        out = self.bn(x)
        x = F.relu(out)
    return x

@fuses("")
def used_by_a_handler(self, x):
    try:
        out = self.bn(x)
        return F.relu(out).view(7, 11)
    except RuntimeError:
        return out

@fuses("")
def used_by_a_handler_of_the_shortcut(self, x):
    try:
        out = self.bn(x)
        out += x.view(7, 11)
    except RuntimeError:
        return out

@fuses("")
def captured_by_a_closure(self, x):
    out = self.bn(x)
    return F.relu(out) * (lambda: out)()

@fuses("")
def read_through_locals(self, x):
    out = self.bn(x)
    return F.relu(out) * locals()["out"]

@fuses("")
def result_discarded(self, x):
    self.bn(x)
    return F.relu(x)

@fuses("")
def called_by_c_code(self, x):
    return F.relu(sum(map(self.bn, [x])))

@fuses("")
def called_through_partial(self, x):
    return F.relu(functools.partial(self.bn)(x))

@fuses("")
def custom_autograd_function(self, x):
    return Doubled.apply(self.bn(x))

@fuses("")
def property_with_an_effect(self, x):
    out = self.bn(x)
    return self.counted(out) * self.calls

@fuses("")
def another_clamp(self, x):
    return F.hardtanh(self.bn(x), -0.5, 0.5)

@fuses("")
def scaled_add(self, x):
    return F.relu(torch.add(self.bn(x), x, alpha=2))

@fuses("")
def scalar_add(self, x):
    return F.relu(self.bn(x) + 1)

@fuses("")
def broadcast_add(self, x):
    pooled = x.mean((2, 3), keepdim=True)
    out = self.bn(x)
    out.add_(pooled)
    return self.relu(out)

@fuses("")
def add_that_takes_the_other_layout(self, x):
    other = x.contiguous(memory_format=torch.channels_last)
    return self.relu(other + self.bn(x))

@fuses("add+relu")
def add_that_keeps_the_layout(self, x):
    other = x.contiguous(memory_format=torch.channels_last)
    return self.relu(self.bn(x) + other)
# fmt: on


@pytest.mark.parametrize("name", CASES)
def test_results_are_stocks(name):
    forward, expected = CASES[name]
    stock, fused = twins(block(forward))
    x = batch()
    with activate("torch"):
        assert fusions(fused, x) == expected
        for training in (True, True, False):
            assert_same_step(stock.train(training), fused.train(training), x)


@pytest.mark.parametrize("name", ["statements", "one_expression", "two_branches_in_place", "broadcast_add"])
def test_one_call_for_each_batch_norm_on_every_backend(target, name):
    forward, expected = CASES[name]
    stock, fused = twins(block(forward))
    x = batch()
    assert_same_step(stock, fused, x)
    backward = [] if target.name == "torch" else ["batch_norm_backward"]
    target.assert_ran(*["batch_norm"] * len(expected), *backward * len(expected))
    assert fusions(fused, x) == expected


def test_a_block_without_source_fuses():
    namespace = {"F": F}
    exec("def forward(self, x):\n out = self.bn(x)\n out += x\n return F.relu(out)", namespace)
    stock, fused = twins(block(namespace["forward"]))
    assert fusions(fused, batch()) == ["add+relu"]
    assert_same_step(stock, fused, batch())


def test_a_long_function_fuses():
    """Past 255 names, instructions take prefixes."""
    lines = "".join(f" v{i} = {i}.5\n" for i in range(300))
    body = (
        " out = self.bn(x)\n if self.option:\n"
        + lines.replace(" v", "  v")
        + " return F.relu(out, inplace=True)"
    )
    namespace = {"F": F}
    exec(f"def forward(self, x):\n{lines}{body}", namespace)
    stock, fused = twins(block(namespace["forward"]))
    assert fusions(fused, batch()) == ["relu"]
    assert_same_step(stock, fused, batch())


def test_a_mutable_attribute_is_read_at_every_call():
    def forward(self, x):
        self.calls += 1
        self.seen.append(self.calls)
        out = self.bn(x)
        if self.calls > 1:
            out = out.sin()
        return self.relu(out)

    stock, fused = twins(block(forward))
    for expected in ("relu", ""):
        assert fusions(fused, batch()) == [expected]
        assert_same_step(stock, fused, batch())
    assert fused.seen == [1, 2]


@pytest.mark.parametrize(("name", "dtype"), [("in_place", torch.bfloat16), ("new", torch.float32)])
def test_an_add_of_two_dtypes_keeps_its_own_rule(name, dtype):
    def in_place(self, x):
        out = self.bn(x.bfloat16())
        out += x
        return self.relu(out)

    def new(self, x):
        return self.relu(self.bn(x.bfloat16()) + x)

    stock, fused = twins(block({"in_place": in_place, "new": new}[name]), torch.float32)
    x = batch(dtype=torch.float32)
    with activate("torch"):
        assert fused(x).dtype == dtype
        assert torch.equal(fused(x), stock(x))


def test_a_layer_that_occurs_twice_in_a_sequential_is_left_alone():
    norm = nn.BatchNorm2d(CHANNELS)
    stock, fused = twins(nn.Sequential(norm, nn.ReLU(), norm, nn.Tanh()))
    assert fusions(fused, batch()) == ["", ""]
    assert_same_step(stock, fused, batch())


def test_an_active_dropout_is_not_skipped():
    stock, fused = twins(nn.Sequential(nn.BatchNorm2d(CHANNELS), nn.Dropout2d(0.5), nn.ReLU()))
    assert fusions(fused, batch()) == [""]
    assert_same_step(stock, fused, batch())
    assert fusions(fused.eval(), batch()) == ["relu"]
    assert_same_step(stock.eval(), fused, batch())


def test_a_subclass_of_an_activation_is_not_taken_for_it():
    class Shifted(nn.ReLU):
        def forward(self, x):
            return super().forward(x) - 1 if isinstance(x, torch.Tensor) else None

    stock, fused = twins(nn.Sequential(nn.BatchNorm2d(CHANNELS), Shifted()))
    assert fusions(fused, batch()) == [""]
    assert_same_step(stock, fused, batch())


def test_an_activation_replaced_after_it_was_looked_up_still_gets_a_tensor():
    """The one change that the look-ahead cannot see, since the old callee is already on the stack."""

    def forward(self, x):
        return self.option(self.bn(self.swap(x)))

    def swap(self, x):
        self.option = F.relu
        return x

    stock = block(forward)
    type(stock).swap, stock.option = swap, torch.tanh
    assert_same_step(*twins(stock), batch())


def test_a_torch_function_mode_sees_only_tensors():
    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is F.relu:
                seen.append(type(args[0]))
            return function(*args, **(kwargs or {}))

    seen = []
    _, fused = twins(block(CASES["statements"][0]))
    with activate("torch"), Spy():
        fused(batch())
    assert seen == [torch.Tensor]
    with torch.device(batch().device):
        assert fusions(fused, batch()) == ["add+relu"]


def test_a_bad_input_raises_as_in_stock_and_changes_nothing():
    stock, fused = twins(block(CASES["functions"][0]))
    before = copy.deepcopy(fused.state_dict())
    with pytest.raises(RuntimeError, match="should contain 5 elements"):
        fused(batch((2, 5, 3, 3)))
    with pytest.raises(ValueError, match="expected 4D input"):
        fused(batch((2, CHANNELS, 3)))
    torch.testing.assert_close(fused.state_dict(), before)
    assert_same_step(stock, fused, batch())


def test_no_tensor_outlives_its_variable():
    def forward(self, x):
        x = self.conv(x)
        self.seen.append(torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage()))
        dead = self.bn(x)
        x = self.relu(dead)
        return self.seen.pop().expired()

    _, fused = twins(block(forward))
    with activate("torch"), torch.no_grad():
        assert fusions(fused, batch()) == ["relu"]
        assert fused(batch()) is True


def test_overwriting_a_residual_that_backward_needs_raises(kernel_target):
    def forward(self, x):
        shortcut = x * 2
        out = F.silu(self.bn(x) + shortcut)
        return out + shortcut.mul_(2)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        step(gpu_nn2d.fuse(block(forward).to(kernel_target.device)), batch(dtype=torch.float32))
