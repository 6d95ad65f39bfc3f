"""The layouts that stock's CUDA ops work in. A meta tensor shows neither those, nor the copies into them.

For example, group norm has only NCHW kernels. In a channels_last model it copies its input to NCHW, and the
next convolution copies the result back. Backward makes such copies again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by rank

# The ops whose results are always NCHW, and the positions of the arguments that they make contiguous.
_NCHW_ONLY = {
    **dict.fromkeys(("native_group_norm", "_softmax", "_log_softmax", "nll_loss2d_forward"), (0,)),
    **dict.fromkeys(("reflection_pad2d", "reflection_pad2d_backward"), (0,)),
    **dict.fromkeys(("_softmax_backward_data", "_log_softmax_backward_data"), (0, 1)),
    "native_group_norm_backward": (0, 1),
    **dict.fromkeys(("nll_loss2d_backward", "replication_pad2d", "replication_pad2d_backward"), ()),
}
_OUTPUT_MASK = 10  # the position of the argument that says which gradients a convolution's backward computes


class Demand(NamedTuple):
    """The layout of an op's results, and the arguments that it needs to be dense in that layout."""

    layout: str
    arguments: Sequence[Tensor]

    def copied(self) -> list[Tensor]:
        """Return the arguments that the op has to copy first."""
        return [
            tensor
            for tensor in self.arguments
            if not tensor.is_contiguous(memory_format=memory_format(self.layout, tensor.dim()))
        ]

    def result(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous(memory_format=memory_format(self.layout, tensor.dim()))


def memory_format(layout: str, rank: int) -> torch.memory_format:
    return _CHANNELS_LAST[rank] if layout == "nhwc" and rank in _CHANNELS_LAST else torch.contiguous_format


def demand(name: str, args: Sequence[Any], model_layout: str) -> Demand | None:
    """Return what the op of this name asks of its arguments, or None if it takes any strides."""
    if name in _NCHW_ONLY:
        return Demand("nchw", [args[position] for position in _NCHW_ONLY[name]])
    if name == "convolution":
        x, images = args[0], args[:1]
    elif name == "convolution_backward":  # Only the weight's gradient needs the input.
        x, images = args[1], args[: 2 if args[_OUTPUT_MASK][1] else 1]
    else:
        return None
    # cuDNN works in channels_last if either the weight or the input has that layout.
    return Demand(model_layout if suggest_memory_format(x) == torch.contiguous_format else "nhwc", images)
