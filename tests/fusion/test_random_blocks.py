"""Seeded random programs, dense in aliases, in-place ops and jumps, give stock's results when fused."""

import copy
import random
from itertools import chain

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gpu_nn2d
from tests.fusion.models import fusions

NORMS = ["self.bn({v})", "self.bn2({v})", "self.tail({v})", "self.helper({v})", "self.layers[0]({v})"]
EXPRESSIONS = [
    *["{v}", "{norm}", "{e} + {e}"] * 4,
    *["self.relu({e})", "F.silu({e})", "{e}.relu_()", "self.skip({e})", "torch.add({e}, {e})"],
    *["self.drop({e})", "self.se({e})", "self.prelu({e})", "F.mish({e})"],
    *["self.drop(self.se({norm}))", "self.se(self.relu({norm}))", "self.grow(self.pool(self.relu({e})))"],
    *[
        "{e} * 0.5",
        "({e} if self.flag else {e})",
        "self.layers({e})",
        "({v} := {e})",
        "[{e} for _ in [0]][0]",
    ],
]
STATEMENTS = [
    *["{v} = {e}", "{v} = {norm}", "{v} += {e}", "{v} = self.relu({v})"] * 3,
    *["{v} = self.drop({v})", "{v} = self.se({v})"],
    *["{v}.add_({e})", "self.relu({v})", "{v}.mul_(0.5)", "{v} = {v} = {e}", "{v}, {v} = {e}, {e}"],
    *["self.kept.append({v})", "self.flag = not self.flag", "if self.flag: return {e}"],
]
BLOCKS = [
    "if self.flag:\n{body}",
    "if self.none is not None:\n{body}\nelse:\n{body}",
    "for layer in self.layers:\n {v} = layer({v})\n{body}",
    "for layer in self.layers:\n {v} = layer({v})\n if self.flag: break",
    "if hasattr(self, 'bn'):\n{body}",
    "a = {norm}\nb = self.grow(self.pool({v}))\nif self.flag:\n{body}\na += {norm}",
    "for _ in range(2):\n{body}",
    "try:\n{body}\n if self.flag: raise KeyError\nexcept KeyError:\n{body}",
    "try:\n{body}\nfinally:\n{body}",
    "with torch.no_grad():\n{body}",
]


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn, self.bn2 = nn.BatchNorm2d(2), nn.BatchNorm2d(2, eps=0.5)
        self.relu, self.skip = nn.ReLU(inplace=True), nn.Identity()
        self.tail = nn.Sequential(nn.Identity(), nn.BatchNorm2d(2, eps=2.0))
        self.layers = nn.Sequential(nn.BatchNorm2d(2), nn.LeakyReLU(0.5), nn.BatchNorm2d(2, eps=3.0))
        ops = pytest.importorskip("torchvision").ops
        self.drop, self.se = ops.StochasticDepth(0.3, "row"), ops.SqueezeExcitation(2, 2)
        self.prelu, self.pool, self.grow = nn.PReLU(2), nn.MaxPool2d(2), nn.Upsample(scale_factor=2)
        self.flag, self.none, self.kept = False, None, []

    def helper(self, x):
        return self.bn(x) + x if self.flag else self.bn2(x)


class Writer(random.Random):
    def fill(self, template, depth):
        head, brace, rest = template.partition("{")
        if not brace:
            return template
        slot, _, rest = rest.partition("}")
        if slot == "v" or (slot == "e" and depth > 3):
            text = self.choice("aabc")
        elif slot == "body":
            text = "\n".join(" " + line for line in self.lines(self.randint(1, 3), depth + 1))
        else:
            text = self.fill(self.choice(NORMS if slot == "norm" else EXPRESSIONS), depth + 1)
            text = f"({text})"
        return head + text + self.fill(rest, depth)

    def lines(self, count, depth):
        for _ in range(count):
            templates = BLOCKS if depth < 2 and self.random() < 0.2 else STATEMENTS
            yield from self.fill(self.choice(templates), depth).splitlines()

    def forward(self):
        """Return the source and the function."""
        while True:
            source = self.fill("def forward(self, a, b, c):\n{body}\n{body}\n return {e}", 0)
            namespace = {"torch": torch, "F": F}
            try:
                exec(source, namespace)
            except SyntaxError:  # := in a comprehension, in some places
                continue
            return source, namespace["forward"]


def check(seed):
    """Compare one program, and return what it fused."""
    source, forward = Writer(seed).forward()
    stock = type("Block", (Base,), {"forward": forward})().double()
    fused = gpu_nn2d.fuse(copy.deepcopy(stock))
    inputs = torch.randn(3, 2, 2, 2, 2, dtype=torch.float64)
    results = []
    for model in (stock, fused):
        for model.flag in (False, False, True, True):  # the second time, with remembered decisions
            changed = inputs.clone()
            torch.manual_seed(seed)
            output = model(*changed.unbind())
            results.append([output, changed, *model.kept, *model.buffers()])
    for expected, actual in zip(chain(*results[:4]), chain(*results[4:]), strict=True):
        assert type(actual) is torch.Tensor, source
        assert torch.equal(actual, expected), source
    return fusions(fused, *inputs)


@pytest.mark.filterwarnings("ignore::SyntaxWarning")  # `return` in `finally`
def test_random_blocks():
    with gpu_nn2d.use_backend("torch"), torch.no_grad():
        fused = [steps for seed in range(300) for steps in check(seed)]
    assert {"", "add", "relu", "silu", "leaky_relu", "add+relu", "relu+add", "prelu", "mish"} <= set(fused)
    assert {"relu+max_pool", "scale", "relu+squeeze_excite+add", "squeeze_excite+scale+add"} <= set(fused)
