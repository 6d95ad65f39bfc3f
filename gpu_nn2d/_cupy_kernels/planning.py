"""The types that all launch plans are made of. A plan is a pure function of some tensors and a `Gpu`.

A kernel has one argument, a struct of 8-byte fields: first pointers, then doubles, then integers. An op's
`launch.py` supplies the pointers and doubles, and its plan supplies the integers. A NamedTuple whose
docstring says that it "mirrors" a struct has the names and the order of that struct's fields, which a test
checks. The fields are explained in the CUDA source.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .._gpu import RESERVED_SHARED_BYTES, Gpu
from .._plan_tools import cdiv, magic_number
from .._schedule import Buffer
from .source import Kernel

MAX_THREADS = 256  # in a block, as in common/numeric.cuh
TARGET_THREADS_PER_SM = 1024  # With four vectors each, this many threads keep 64 KB of loads in flight.
WARP = 32
VECTOR_BYTES = 16  # the largest access
INT32_LIMIT = 2**31


class Launch(NamedTuple):
    """One launch of a kernel, with a 1D grid of 1D blocks."""

    kernel: Kernel
    grid: int  # blocks
    block: int  # threads
    shared_bytes: int
    integers: bytes  # the end of the kernel's struct

    @classmethod
    def of(
        cls,
        kernel: Kernel,
        *,
        grid: int,
        block: int = MAX_THREADS,
        shared_bytes: int = 0,
        integers: tuple[Any, ...],
    ) -> "Launch":
        """`integers` mirrors the integer fields of the kernel's struct, with a tuple for a nested struct."""
        flat = list(_flatten(integers))
        return cls(kernel, grid, block, shared_bytes, integers=struct.pack(f"{len(flat)}q", *flat))


def _flatten(values: tuple[Any, ...]) -> Iterator[int]:
    for value in values:
        yield from _flatten(value) if isinstance(value, tuple) else (value,)


class Divisor(NamedTuple):
    """Mirrors `Divisor` in common/numeric.cuh, which divides by a multiplication and a shift."""

    value: int
    multiplier: int
    shift: int

    @classmethod
    def of(cls, value: int) -> "Divisor":
        """Return constants that are exact for all dividends below 2^31."""
        if value >= INT32_LIMIT:  # Every such quotient is zero.
            return cls(value, multiplier=0, shift=31)
        multiplier, shift = magic_number(value, bits=32)
        return cls(value, multiplier=multiplier - 2**32, shift=shift)


class Strides(NamedTuple):
    """Mirrors `Strides` in common/numeric.cuh."""

    image: int
    channel: int
    pixel: int
    span: int  # the offset just past the last element


class ImageBatch(NamedTuple):
    """A 4D tensor seen as `[images, channels, plane]`, where a "pixel" is an index into the flat H x W plane.

    The Triton backend's `PixelMatrix` describes the same tensors as `[channels, pixels]`, with pixels that
    run over all images, so its tiles may cross from one image into the next. Here the images are an axis of
    their own, and a pixel's index starts again in each. A plan that wants tiles to span images says so, by
    merging the image axis into another where the strides allow it.
    """

    images: int
    channels: int
    height: int
    width: int
    image_stride: int
    channel_stride: int
    pixel_stride: int
    dtype: torch.dtype
    aligned: bool  # whether it starts at a multiple of 16 bytes

    @classmethod
    def of(cls, tensor: Buffer) -> "ImageBatch":
        """Torch allows any stride on an axis of size one. Here it becomes what a dense tensor would have."""
        images, channels, height, width = tensor.shape
        image_stride, channel_stride, row_stride, column_stride = tensor.strides
        plane_size = height * width
        pixel_stride = column_stride if width > 1 else row_stride
        if channels == 1:
            pixel_stride = pixel_stride if plane_size > 1 else 1
            channel_stride = plane_size * pixel_stride
        elif plane_size == 1:
            pixel_stride = channels * channel_stride
        if images == 1:
            image_stride = max(channels * channel_stride, plane_size * pixel_stride)
        return cls(
            images=images,
            channels=channels,
            height=height,
            width=width,
            image_stride=image_stride,
            channel_stride=channel_stride,
            pixel_stride=pixel_stride,
            dtype=tensor.dtype,
            aligned=tensor.aligned,
        )

    @property
    def plane_size(self) -> int:
        return self.height * self.width

    @property
    def pixel_count(self) -> int:
        return self.images * self.plane_size

    @property
    def numel(self) -> int:
        return self.channels * self.pixel_count

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.numel * self.itemsize

    @property
    def vector_size(self) -> int:
        """The elements in a 16-byte access."""
        return VECTOR_BYTES // self.itemsize

    @property
    def channels_last(self) -> bool:
        """Whether a pixel's channels lie closer together than a channel's pixels. It need not be dense."""
        return self.pixel_stride != 1 and (
            self.channel_stride == 1 or self.channel_stride < self.pixel_stride
        )

    @property
    def strides(self) -> Strides:
        last_offset = (
            (self.images - 1) * self.image_stride
            + (self.channels - 1) * self.channel_stride
            + (self.plane_size - 1) * self.pixel_stride
        )
        return Strides(self.image_stride, self.channel_stride, self.pixel_stride, span=last_offset + 1)


def blocks_per_sm(gpu: Gpu, shared_bytes: int) -> int:
    """Return how many blocks fit in an SM's shared memory if each takes `shared_bytes`."""
    bytes_per_sm = 2 * (gpu.block_shared_bytes + RESERVED_SHARED_BYTES)
    return max(1, bytes_per_sm // (shared_bytes + RESERVED_SHARED_BYTES))


def three_block_bytes(gpu: Gpu) -> int:
    """Return the shared memory with which three blocks fit on an SM: one each to load, compute and store.

    On an SM with 64 KB, a third is too little for a tile. There the result is 31 KB, and two blocks fit.
    """
    one_third = 2 * gpu.block_shared_bytes // 3 - 512
    return max(one_third, min(gpu.block_shared_bytes, 31 * 1024))


def clamp(value: int, low: int, high: int) -> int:
    """If the limits cross, `low` wins."""
    return max(low, min(value, high))


def even_piece_size(total: int, max_size: int) -> int:
    """Cut `total` into as few pieces of at most `max_size` as possible, and return their evened-out size.

    100 in pieces of at most 64 gives 50, where 64 would leave a last piece of 36.
    """
    return cdiv(total, cdiv(total, max(max_size, 1)))
