"""What all launch plans are made of. A plan is a pure function of operands and a `Gpu`."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .._gpu import RESERVED_SHARED_BYTES, Gpu
from .._plan_tools import cdiv, magic_number
from .._schedule import Buffer
from .source import Kernel

THREADS = 256  # the most in a block, as in numeric.cuh
THREADS_PER_PROCESSOR = 1024  # With four packs each, these keep 64 KB in flight.
WARP = 32
PACK_BYTES = 16  # the widest access
INT32_LIMIT = 2**31


def blocks_per_sm(gpu: Gpu, shared_bytes: int) -> int:
    """Return how many blocks with this much shared memory fit on an SM."""
    per_sm = 2 * (gpu.block_shared_bytes + RESERVED_SHARED_BYTES)
    return max(1, per_sm // (shared_bytes + RESERVED_SHARED_BYTES))


def three_block_bytes(gpu: Gpu) -> int:
    """Return the shared memory that lets three blocks share an SM: one each to load, compute and store.

    On a card with 64 KB that would be too little for a tile, so it makes do with two blocks.
    """
    return max(2 * gpu.block_shared_bytes // 3 - 512, min(gpu.block_shared_bytes, 31 * 1024))


class Launch(NamedTuple):
    """A kernel's one argument is a struct of pointers, then doubles, then these 64-bit integers."""

    kernel: Kernel
    grid: int
    block: int
    shared_bytes: int
    integers: bytes

    @classmethod
    def of(
        cls, kernel: Kernel, grid: int, shared_bytes: int, *integers: Any, block: int = THREADS
    ) -> "Launch":
        """`integers` are the last fields of the kernel's struct, nested as they are there."""
        flat = list(_flatten(integers))
        return cls(kernel, grid, block, shared_bytes, struct.pack(f"{len(flat)}q", *flat))


def _flatten(values: Sequence[Any]) -> Iterator[int]:
    for value in values:
        yield from _flatten(value) if isinstance(value, tuple) else (value,)


class Operand(NamedTuple):
    """An image tensor as `[images, channels, pixels]`."""

    images: int
    channels: int
    height: int
    width: int
    image_stride: int
    channel_stride: int
    pixel_stride: int
    dtype: torch.dtype
    aligned: bool

    @classmethod
    def of(cls, tensor: Buffer) -> "Operand":
        """Torch leaves the stride of a size of one arbitrary. Here it is what a dense tensor would have."""
        images, channels, height, width = tensor.shape
        image, channel, row, column = tensor.strides
        pixels, pixel = height * width, column if width > 1 else row
        if channels == 1:
            pixel = pixel if pixels > 1 else 1
            channel = pixels * pixel
        elif pixels == 1:
            pixel = channels * channel
        if images == 1:
            image = max(channels * channel, pixels * pixel)
        return cls(images, channels, height, width, image, channel, pixel, tensor.dtype, tensor.aligned)

    @property
    def pixels(self) -> int:
        return self.height * self.width

    @property
    def size(self) -> int:
        return self.images * self.channels * self.pixels

    @property
    def pack(self) -> int:
        """Elements in the widest access."""
        return PACK_BYTES // self.dtype.itemsize

    @property
    def by_pixel(self) -> bool:
        """Whether a pixel's channels lie closer together than a channel's pixels."""
        return self.pixel_stride != 1 and (
            self.channel_stride == 1 or self.channel_stride < self.pixel_stride
        )

    @property
    def strides(self) -> tuple[int, int, int, int]:
        """The fields of `Strides` in numeric.cuh."""
        strides = self.image_stride, self.channel_stride, self.pixel_stride
        sizes = self.images, self.channels, self.pixels
        return (*strides, 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True)))


def divisor(value: int) -> tuple[int, int, int]:
    """The fields of `Divisor` in numeric.cuh, exact for dividends below 2^31."""
    if value >= INT32_LIMIT:
        return value, 0, 31
    multiplier, shift = magic_number(value, bits=32)
    return value, multiplier - 2**32, shift


def clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))


def even_share(total: int, most: int) -> int:
    """The size of each part when `total` is cut evenly into as few parts of at most `most` as it can be."""
    return cdiv(total, cdiv(total, max(most, 1)))
