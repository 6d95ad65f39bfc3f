"""The layer shapes that are benchmarked and audited, and the least that each must cost."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch

from ..common.errors import UsageError

LAYOUTS = {"nhwc": torch.channels_last, "nchw": torch.contiguous_format}
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
DIRECTIONS = ("forward", "backward")
BACKENDS = ("triton", "cupy")
LRN_LAYERS = ("LocalResponseNorm", "CrossMapLRN2d")

# From this input size up, bytes and access widths are held to their floors.
LARGE_BYTES = 8_000_000


@dataclass(frozen=True)
class Workload:
    id: str
    layer: str
    shape: tuple[int, ...]
    args: dict[str, Any]
    training: bool = False
    activation: str | None = None
    residual: bool = False

    @property
    def is_batch_norm(self) -> bool:
        return self.layer == "BatchNorm2d"

    @property
    def group(self) -> str:
        """The kind of work, by which results are averaged and targets are set."""
        if self.is_batch_norm:
            return "fused BN" if self.activation or self.residual else "plain BN"
        if self.layer == "AdaptiveAvgPool2d":
            return "global pooling" if self.output_shape[2:] == (1, 1) else "non-global pooling"
        return "LRN" if self.layer in LRN_LAYERS else "softmax" if self.layer == "Softmax2d" else "padding"

    @property
    def output_shape(self) -> tuple[int, ...]:
        images, channels, height, width = self.shape
        if "output_size" in self.args:
            return images, channels, *self.args["output_size"]
        left, right, top, bottom = self.args.get("padding", (0, 0, 0, 0))
        return images, channels, height + top + bottom, width + left + right

    def input_bytes(self, dtype: str) -> int:
        return math.prod(self.shape) * DTYPES[dtype].itemsize

    def floor_bytes(self, dtype: str, direction: str) -> int:
        """Return the bytes that must be read and written, if no pass finds its data in cache."""
        x, y = self.input_bytes(dtype), math.prod(self.output_shape) * DTYPES[dtype].itemsize
        backward = direction == "backward"
        if not self.is_batch_norm:
            rereads = backward and self.group in ("LRN", "softmax")
            return x + y + rereads * y
        masked = self.residual and self.activation == "relu"
        mask = masked * math.ceil(math.prod(self.shape) / 8)
        if not backward:
            return (2 + self.training + self.residual) * x + mask
        for_residual = 0 if not (self.residual and self.activation) else 1 if masked else 2
        return (3 + 2 * self.training + for_residual) * x + mask

    def most_launches(self, direction: str) -> int:
        if not self.is_batch_norm:
            return 2 if "output_size" in self.args else 1  # a split reduction
        return 3 if self.training else 2 if direction == "backward" else 1

    def shrunk(self) -> "Workload":
        """Return one that is small enough to execute on a CPU, with the same C and W modulo 8."""
        images, channels, height, width = self.shape
        channels, width = (min(size, 8 + size % 8) for size in (channels, width))
        plane = min(height, 3), width
        args = dict(self.args)
        if self.is_batch_norm:
            args["num_features"] = channels
        if "output_size" in args:
            sizes = zip(args["output_size"], self.shape[2:], plane, strict=True)
            args["output_size"] = [min(out, 2) if out < old else new + out - old for out, old, new in sizes]
        return replace(self, shape=(min(images, 4 if self.is_batch_norm else 2), channels, *plane), args=args)


def load() -> list[Workload]:
    entries = json.loads(Path(__file__).with_name("workloads.json").read_text(encoding="utf-8"))
    for entry in entries:
        del entry["source"], entry["origin"]
    return [Workload(**{**entry, "shape": tuple(entry["shape"])}) for entry in entries]


def matching(patterns: Sequence[str], names: Iterable[str]) -> list[str]:
    """Return the names that match any of the shell-style patterns, or all names if there are none."""
    names = list(names)
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise UsageError(f"no workload matches {pattern!r}; the names are {', '.join(names)}")
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns or ["*"])]
