"""Each way of writing a block gives stock's results, and fuses exactly where that is safe."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.fusion.blocks import CASES, block
from tests.fusion.models import CHANNELS, assert_same_step, batch, fusions, twins
from tests.support.targets import activate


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
