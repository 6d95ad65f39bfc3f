"""Loads the workloads from `workloads.json`, and says what each must cost at the least.

A *workload* is one layer with one input shape. Its *floor* is the bytes that a pass has to read and write if
nothing stays in cache, which no kernel for a large tensor can beat.
"""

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

# The audit's rules on bytes and access widths apply from this input size up.
LARGE_BYTES = 8_000_000


@dataclass(frozen=True)
class Workload:
    id: str
    layer: str  # the name of the class, in both `torch.nn` and gpu_nn2d
    shape: tuple[int, ...]  # of the input: N, C, H, W
    args: dict[str, Any]  # for the class's constructor
    # The rest are for batch norm: its mode, and the activation and add that are fused with it.
    training: bool = False
    activation: str | None = None
    residual: bool = False

    @property
    def is_batch_norm(self) -> bool:
        return self.layer == "BatchNorm2d"

    @property
    def group(self) -> str:
        """The kind of work, by which results are averaged and targets are set. Result files store it."""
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
        """Return the bytes that a pass must read and write, if nothing stays in cache."""
        input_bytes = self.input_bytes(dtype)
        output_bytes = math.prod(self.output_shape) * DTYPES[dtype].itemsize
        is_backward = direction == "backward"
        if not self.is_batch_norm:
            # The backward passes of LRN and softmax also read the tensor that forward saved.
            reads_saved = is_backward and self.group in ("LRN", "softmax")
            return input_bytes + output_bytes + reads_saved * output_bytes

        # With an add and ReLU, forward writes a mask of one bit per element, and backward reads it.
        has_mask = self.residual and self.activation == "relu"
        mask_bytes = has_mask * math.ceil(math.prod(self.shape) / 8)
        if is_backward:
            # It reads the input and the output's gradient, and writes the input's gradient. In training it
            # reads both a second time, because their sums have to be complete first.
            tensors = 5 if self.training else 3
            if self.residual and self.activation:
                # It writes the residual's gradient. With no mask, it also reads the residual.
                tensors += 1 if has_mask else 2
        else:
            # It reads the input and any residual, and writes the output. Batch statistics take another read.
            tensors = 2 + self.residual + self.training
        return tensors * input_bytes + mask_bytes

    def max_launches(self, direction: str) -> int:
        if not self.is_batch_norm:
            return 2 if "output_size" in self.args else 1  # Pooling may split a reduction.
        return 3 if self.training else 2 if direction == "backward" else 1

    def shrunk(self) -> "Workload":
        """Return a workload like this one, but small enough for the emulator.

        C and W keep their remainders modulo 8, so pixels and rows keep their alignment to vectors.
        """
        images, channels, height, width = self.shape
        channels, width = (min(size, 8 + size % 8) for size in (channels, width))
        plane = min(height, 3), width
        args = dict(self.args)
        if self.is_batch_norm:
            args["num_features"] = channels
        if "output_size" in args:
            # Along each axis, a pooling that shrinks its input gives at most 2 outputs. Any other keeps the
            # difference between its output size and its input size.
            axes = zip(args["output_size"], self.shape[2:], plane, strict=True)
            args["output_size"] = [
                min(output, 2) if output < full else small + output - full for output, full, small in axes
            ]
        return replace(self, shape=(min(images, 4 if self.is_batch_norm else 2), channels, *plane), args=args)


def load() -> list[Workload]:
    entries = json.loads(Path(__file__).with_name("workloads.json").read_text(encoding="utf-8"))
    for entry in entries:
        del entry["source"], entry["origin"]  # These only tell the reader where a shape comes from.
    return [Workload(**{**entry, "shape": tuple(entry["shape"])}) for entry in entries]


def matching(patterns: Sequence[str], names: Iterable[str]) -> list[str]:
    """Return the names that match any of the shell-style patterns, or all names if there are none."""
    names = list(names)
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise UsageError(f"no workload matches {pattern!r}; the names are {', '.join(names)}")
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns or ["*"])]
