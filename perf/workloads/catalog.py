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
# The groups of the norms that do the work of several stock ops.
FUSED_GROUPS = ("fused BN", "frozen BN", "squeeze-excite BN", "max-pool BN", "group norm", "instance norm")
# The layers whose name alone gives their group.
_GROUPS = {
    "GroupNorm": "group norm",
    "InstanceNorm2d": "instance norm",
    "CrossEntropyLoss": "cross-entropy",
    "Softmax2d": "softmax",
    **dict.fromkeys(LRN_LAYERS, "LRN"),
    **dict.fromkeys(("ReplicationPad2d", "ReflectionPad2d"), "padding"),
}

# The audit's rules on bytes and access widths apply from this input size up.
LARGE_BYTES = 8_000_000


@dataclass(frozen=True)
class Workload:
    id: str
    layer: str  # the name of the class, in both `torch.nn` and gpu_nn2d; or torchvision's "FrozenBatchNorm2d"
    shape: tuple[int, ...]  # of the input: N, C, and then H, W or whatever other axes the layer has
    args: dict[str, Any]  # for the class's constructor
    autocast: bool = False  # whether both sides run under autocast, which gives them a float32 output
    keep_dtype: bool = False  # This and the next are arguments of our layer. Stock's side is as without them.
    keep_layout: bool = False
    class_weights: bool = False  # whether a loss has a `weight`
    # The rest are for a norm: its mode, and what is fused with it. See `layers.stock` for the order.
    training: bool = False
    activation: str | None = None
    residual: bool = False
    activation_first: bool = False
    excite: bool = False  # whether a squeeze-excite gate multiplies the result
    drop_path: float = 0.0  # the probability of dropping an image
    pool: dict[str, int] | None = None  # the `kernel_size`, `stride` and `padding` of a max-pool

    @property
    def is_batch_norm(self) -> bool:
        return "BatchNorm" in self.layer

    @property
    def is_norm(self) -> bool:
        """Whether this is a batch, group or instance norm. They share their floors and what they can fuse."""
        return self.is_batch_norm or self.layer in ("GroupNorm", "InstanceNorm2d")

    @property
    def is_loss(self) -> bool:
        """Whether this is a mean over pixels, each with a label. Its input is the logits."""
        return self.layer == "CrossEntropyLoss"

    @property
    def is_frozen(self) -> bool:
        """Whether this is a batch norm with no parameters, which gives float32 for half input."""
        return self.layer == "FrozenBatchNorm2d"

    @property
    def kernel_backends(self) -> tuple[str, ...]:
        """The backends that have kernels for all of this workload.

        For squeeze-excite and max-pool, CuPy composes its other kernels and torch ops.
        """
        return ("triton",) if self.excite or self.pool else BACKENDS

    @property
    def group(self) -> str:
        """The kind of work, by which results are averaged and targets are set. Result files store it."""
        if self.excite:
            return "squeeze-excite BN"
        if self.pool:
            return "max-pool BN"
        if self.is_frozen:
            return "frozen BN"
        if self.is_batch_norm:
            return "fused BN" if self.activation or self.residual or self.drop_path else "plain BN"
        if self.layer == "AdaptiveAvgPool2d":
            return "global pooling" if self.output_shape[2:] == (1, 1) else "non-global pooling"
        return _GROUPS[self.layer]

    @property
    def output_shape(self) -> tuple[int, ...]:
        if self.is_loss:
            return ()
        images, channels, *plane = self.shape
        if self.pool:
            margin = 2 * self.pool["padding"] - self.pool["kernel_size"]
            plane = [(size + margin) // self.pool["stride"] + 1 for size in plane]
        elif "output_size" in self.args:
            plane = self.args["output_size"]
        elif "padding" in self.args:
            left, right, top, bottom = self.args["padding"]
            plane = [plane[0] + top + bottom, plane[1] + left + right]
        return images, channels, *plane

    def output_dtype(self, dtype: str) -> torch.dtype:
        """Return the dtype of our output and of the residual, given the name of the input's."""
        widens = (self.is_frozen or self.autocast) and not self.keep_dtype
        return torch.float32 if widens else DTYPES[dtype]

    def input_bytes(self, dtype: str) -> int:
        return math.prod(self.shape) * DTYPES[dtype].itemsize

    def floor_bytes(self, dtype: str, direction: str) -> int:
        """Return the bytes that a pass must read and write, if nothing stays in cache."""
        input_bytes = self.input_bytes(dtype)
        output_bytes = math.prod(self.output_shape) * self.output_dtype(dtype).itemsize
        is_backward = direction == "backward"
        if self.is_loss:  # Both passes read the logits and the labels, and backward writes the gradient.
            pixels = math.prod(self.shape) // self.shape[1]
            return (1 + is_backward) * input_bytes + torch.int64.itemsize * pixels
        if not self.is_norm:
            # The backward passes of LRN and softmax also read the tensor that forward saved.
            reads_saved = is_backward and self.group in ("LRN", "softmax")
            return input_bytes + output_bytes + reads_saved * output_bytes

        # With ReLU, forward writes a mask of one bit per element wherever backward cannot work it out from
        # the input alone. A max-pool has a byte for each output instead, to say where its maximum was.
        adds_before_activation = self.residual and bool(self.activation) and not self.activation_first
        has_mask = self.activation == "relu" and (adds_before_activation or self.is_frozen) and not self.pool
        mask_bytes = has_mask * math.ceil(math.prod(self.shape) / 8)
        index_bytes = math.prod(self.output_shape) if self.pool else 0
        if not is_backward:
            # Batch statistics take another read of the input. So do the means that a gate is made from,
            # unless no activation comes first, in which case they follow from the statistics of each plane.
            input_reads = 1 + self.training + (self.excite and (self.activation_first or not self.training))
            return input_reads * input_bytes + (1 + self.residual) * output_bytes + mask_bytes + index_bytes

        # A sweep reads the output's gradient, and the input unless the layer is frozen. Where sums have to be
        # complete before the input's gradient can be written, there are two sweeps.
        sweep_bytes = output_bytes + index_bytes + (0 if self.is_frozen else input_bytes)
        sweeps = 2 if self.training or self.excite else 1
        # The residual's gradient is the output's, unless the activation comes between them. Then backward
        # writes it and, with no mask, also reads the residual.
        residual_bytes = adds_before_activation * (1 if has_mask else 2) * output_bytes
        return sweeps * sweep_bytes + input_bytes + residual_bytes + mask_bytes

    def max_launches(self, direction: str) -> int:
        if self.is_loss:
            return 2 if direction == "forward" else 1  # A second launch adds up the programs' sums.
        if not self.is_norm:
            return 2 if "output_size" in self.args else 1  # Pooling may split a reduction.
        sums_gradients = direction == "backward" and not self.is_frozen
        # A gate needs a sum over each plane, which may be split as a channel's is.
        return (3 if self.training else 2 if sums_gradients else 1) + 2 * self.excite

    def shrunk(self) -> "Workload":
        """Return a workload like this one, but small enough for the emulator.

        C and W keep their remainders modulo 8, so pixels and rows keep their alignment to vectors. A
        group norm keeps the number of channels in a group.
        """
        images, channels, *outer_axes, width = self.shape
        channels, width = (min(size, 8 + size % 8) for size in (channels, width))
        args = dict(self.args)
        # A reflection needs more rows than it adds on a side.
        rows = max(3, max(args["padding"]) + 1) if self.layer == "ReflectionPad2d" else 3
        plane = *(min(size, rows) for size in outer_axes), width
        if self.layer == "GroupNorm":
            args["num_groups"] = min(args["num_groups"], 4)
            channels = args["num_channels"] = args["num_groups"] * self.shape[1] // self.args["num_groups"]
        elif self.is_norm:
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
