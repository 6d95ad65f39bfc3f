"""What softmax's plan tells its kernels, besides the tile and each tensor's layout."""

from typing import NamedTuple

from ..annotations import Int


class SoftmaxAlgorithm(NamedTuple):
    """Which algorithm a kernel runs, and in what form. The kernel takes this at compile time."""

    # How many tiles it takes to hold all channels in registers. 0 if they do not fit, which means two sweeps.
    register_tiles: int
    # The channel count, if channels_last tensors take the flat path of `kernels/flat.py`. Otherwise 0.
    flat_channels: int = 0
    # Whether a program takes more than one tile of pixels.
    loops: bool = False
    # Whether the flat path spends instructions on avoiding bank conflicts. Softmax has none to spare.
    spreads_banks: bool = False


class SoftmaxSizes(NamedTuple):
    """The sizes that a kernel takes at run time."""

    channel_count: Int
    pixel_count: Int
    pixel_tiles: Int  # in the whole tensor
    iterations: Int  # the tiles of pixels that each program takes
