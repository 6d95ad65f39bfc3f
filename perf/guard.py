"""Times what `fuse` costs the host: its look-ahead and stand-ins, on every call of a ResNet block.

    python -m perf.guard

It needs no GPU. The convolutions are left out, Triton's launches are dropped and the tensors are tiny, so
that only the host code above the launch is timed.
"""

import argparse
import copy
import platform
import timeit

import torch
from torch import Tensor, nn

import gpu_nn2d

from .emulator.launches import stubbed


class Block(nn.Module):
    """A bottleneck's three batch norms, as torchvision calls them."""

    def __init__(self) -> None:
        super().__init__()
        self.bn1, self.bn2, self.bn3 = (nn.BatchNorm2d(2) for _ in range(3))
        self.relu = nn.ReLU(inplace=True)
        self.downsample: nn.Module | None = None

    def forward(self, x: Tensor) -> Tensor:
        identity = x
        out = self.bn1(x)
        out = self.relu(out)
        out = self.bn2(out)
        out = self.relu(out)
        out = self.bn3(out)
        if self.downsample is not None:
            identity = self.downsample(x)
        out += identity
        return self.relu(out)


class FusedByHand(Block):
    """The same kernel calls, with nothing to find out."""

    def forward(self, x: Tensor) -> Tensor:
        out = self.bn2(self.bn1(x, activation="relu"), activation="relu")
        return self.bn3(out, residual=x, activation="relu")


def measure(rounds: int, calls: int = 10) -> dict[str, float]:
    """Return each variant's microseconds for a training forward pass, in its fastest round."""
    x, stock = torch.ones(2, 2, 1, 1, requires_grad=True), Block()
    blocks = {
        "convert": gpu_nn2d.convert(copy.deepcopy(stock)),
        "fuse": gpu_nn2d.fuse(copy.deepcopy(stock)),
        "fused by hand": gpu_nn2d.convert(FusedByHand()),
    }
    best = dict.fromkeys(blocks, float("inf"))
    with stubbed("triton", lambda *launch: None):
        if not all(row.fused for row in gpu_nn2d.explain(blocks["fuse"], x)):
            raise RuntimeError("the block did not fuse, so there is nothing to time")
        timers = {
            name: timeit.Timer("block(x)", globals={"block": block, "x": x}) for name, block in blocks.items()
        }
        for _ in range(rounds):
            for name, timer in timers.items():
                best[name] = min(best[name], timer.timeit(calls) / calls * 1e6)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=1000)
    times = measure(parser.parse_args().rounds)
    print(f"Host time of a forward pass; Python {platform.python_version()}, torch {torch.__version__}")
    for name, microseconds in times.items():
        print(f"{name:16}{microseconds:7.1f} us")
    for base in ("convert", "fused by hand"):
        print(f"fuse against {base}: {times['fuse'] - times[base]:+.1f} us")


if __name__ == "__main__":
    main()
