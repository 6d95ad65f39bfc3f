"""A batch norm's errors come from its own call, and the look-ahead's never reach the model."""

import io
import traceback

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gpu_nn2d
from gpu_nn2d._fusion import forward as fused_forward
from gpu_nn2d._fusion import lookahead
from gpu_nn2d._fusion.lookahead import callees
from gpu_nn2d._ops.norm import batch as batch_norm
from tests.fusion.blocks import block
from tests.fusion.models import CHANNELS, Residual, assert_same_step, batch, frozen, fusions, twins
from tests.support import torchscript
from tests.support.targets import activate


def falls_back(self, x):
    try:
        y = self.bn(x)
    except (ValueError, MemoryError):
        y = x
    return self.relu(y)


def falls_back_in_a_helper(self, x):
    def normalise():
        try:
            return self.bn(x)
        except (ValueError, MemoryError):
            return x

    return self.relu(normalise())


def notes_its_progress(self, x):
    passed = False
    try:
        y = self.bn(x)
        passed = True
        return self.relu(y)
    except ValueError:
        return x + passed


@pytest.mark.parametrize("forward", [falls_back, falls_back_in_a_helper, notes_its_progress])
def test_a_try_block_catches_one_value_per_channel(target, forward):
    stock, fused = twins(block(forward))
    x = batch((1, CHANNELS, 1, 1))
    torch.testing.assert_close(fused(x.clone()), stock(x.clone()))


@pytest.mark.parametrize("forward", [falls_back, falls_back_in_a_helper])
def test_a_try_block_catches_what_no_check_can_foresee(forward, monkeypatch):
    def run_out_of_memory(*_):
        raise MemoryError

    monkeypatch.setattr(batch_norm, "_run_on_torch", run_out_of_memory)
    _, fused = twins(block(forward))
    x = batch()
    with activate("torch"):
        assert torch.equal(fused(x.clone()), x.relu())


def two_statements(self, x):
    y = self.bn(x)
    return F.relu(y)


FAULTS = {
    "one value per channel": lambda model: batch((1, CHANNELS, 1, 1)),
    "channels": lambda model: batch((2, CHANNELS + 1, 3, 3)),
    "dtype": lambda model: batch(dtype=torch.float32),
    "integers": lambda model: batch().long(),
    "device": lambda model: batch().to("meta"),
    "eps": lambda model: setattr(model.bn, "eps", -1.0) or batch(),
    "frozen, device": lambda model: setattr(model, "bn", frozen()(CHANNELS).to("meta")) or batch().float(),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_traceback_shows_the_batch_norms_line(target, fault):
    _, fused = twins(block(two_statements))
    x = FAULTS[fault](fused)
    with pytest.raises((ValueError, RuntimeError)) as caught:
        gpu_nn2d.fuse(fused)(x)
    lines = [frame.line for frame in traceback.extract_tb(caught.tb) if frame.name == "two_statements"]
    assert lines == ["y = self.bn(x)"]


def loaded(module, x):
    scripted, file = torchscript.script(module), io.BytesIO()
    torch.jit.save(scripted, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("freeze", [torchscript.trace, loaded])
def test_a_torchscript_module_may_follow(freeze):
    stock, fused = twins(nn.Sequential(nn.BatchNorm2d(CHANNELS)))
    x = batch()
    for model in (stock, fused):
        model.append(freeze(nn.ReLU(), x))
    assert_same_step(stock, fused, x)
    assert fusions(fused, x) == [""]


def test_a_fault_in_the_look_ahead_leaves_the_site_unfused(monkeypatch):
    def fail(*_):
        raise ZeroDivisionError

    monkeypatch.setattr(fused_forward, "decide", lookahead.decide)  # conftest.py would report the fault
    stock, fused = twins(Residual())
    assert_same_step(stock, fused, batch())
    monkeypatch.setattr(callees, "_role_of_module", fail)  # which checks of remembered decisions call too
    assert_same_step(stock, fused, batch())
    assert "the look-ahead failed with ZeroDivisionError" in gpu_nn2d.explain(fused, batch())[0].reason
