"""A debugger shows stock's values, and a stand-in that is asked for anything becomes its tensor."""

import copy
import io
import pdb
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from gpu_nn2d._fusion.deferred import AwaitingShortcut, Deferred
from tests.fusion.blocks import block
from tests.fusion.models import batch, fusions, twins
from tests.support.targets import activate


def forward(self, x):
    out = self.bn(x)
    total = out + x
    y = F.silu(total)
    return y


def test_stepping_shows_what_it_would_in_stock():
    shown = "p tuple(out.shape), type(out).__name__, out.sum().item()"
    commands = [
        "next",
        shown,
        "next",
        shown,
        "p total.max().item()",
        "next",
        shown,
        "p y.sum().item()",
        "continue",
    ]
    x, logs = batch(), []
    stock, fused = twins(block(forward))
    with activate("torch"):
        for model in (stock, fused):
            log = io.StringIO()
            debugger = pdb.Pdb(
                stdin=io.StringIO("\n".join(commands)), stdout=log, nosigint=True, readrc=False
            )
            debugger.runcall(model.forward, x)
            logs.append(log.getvalue())
        assert fusions(fused, x) == ["add+silu"]
    assert logs[1] == logs[0]
    assert logs[0].count("'Tensor'") == 3


def test_a_function_with_a_breakpoint_is_not_fused(monkeypatch):
    def forward(self, x):
        out = self.bn(x)
        y = F.relu(out)
        breakpoint()
        return y

    seen = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: seen.append(sys._getframe(1).f_locals["out"]))
    x = batch()
    for model in twins(block(forward)):
        model(x)
    torch.testing.assert_close(seen[1], seen[0])


def inspect_lines(model, x, look, of=None):
    """Call `look(variables)` before each line of `forward`, from a tracer that is no known debugger."""

    def trace(frame, event, argument):
        if event == "line":
            look(dict(frame.f_locals))
        return trace if frame.f_code is (of or model).forward.__code__ else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        return model(x)
    finally:
        sys.settrace(previous)


def in_place(self, x):
    out = self.bn(x)
    out += x
    out = self.relu(out)
    return out


def two_branches(self, x):
    out = self.bn(x)
    out += self.bn2(x)
    return self.relu(out)


LOOKS = {
    "attribute": lambda out: tuple(out.shape),
    "method": lambda out: out.std().item(),
    "repr": repr,
    "str": str,
    "index": lambda out: out[0, 1].tolist(),
    "len": len,
    "operators": lambda out: (2 - out * -out / 3).tolist(),
    "comparison": lambda out: (out > 0).tolist(),
    "function": lambda out: torch.cat([out, out]).tolist(),
    "numpy": lambda out: np.asarray(out).tolist(),
    "deepcopy": lambda out: copy.deepcopy(out).tolist(),
}


@pytest.mark.parametrize("name", LOOKS)
@pytest.mark.parametrize(("forward", "kind"), [(in_place, Deferred), (two_branches, AwaitingShortcut)])
def test_a_stand_in_becomes_its_tensor(forward, kind, name):
    x, results = batch(device="cpu"), []
    for model in twins(block(forward), device="cpu"):
        seen, kinds = [], set()

        def look(variables, seen=seen, kinds=kinds):
            if "out" in variables:
                kinds.add(type(variables["out"]))
                seen.append(LOOKS[name](variables["out"]))

        with activate("torch"), torch.no_grad():
            results.append((inspect_lines(model, x, look).tolist(), seen, model.bn.running_mean.tolist()))
    assert kind in kinds
    assert results[1] == results[0]


def test_a_result_that_was_never_stored_says_so():
    _, fused = twins(block(forward))
    last = {}
    inspect_lines(fused, batch(), last.update)
    for name in ("out", "total"):
        assert "fused away" in repr(last[name])
        with pytest.raises(RuntimeError, match="fused into the op after it"):
            last[name].sum()
