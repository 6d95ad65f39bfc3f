"""Addresses `[channels, pixels]` tiles of a tensor with any strides.

Triton widens an access only as far as it can prove alignment, and `n // V * V` is how a kernel tells it
that `n` is a multiple of V.
"""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import triton
import triton.language as tl

from . import planning

PIXELS = tl.constexpr(planning.PIXELS)
CHANNELS = tl.constexpr(planning.CHANNELS)
# `tl.exp2` is one instruction. `tl.exp` takes four more, to scale and to keep results below 1e-38.
LOG2_E = tl.constexpr(math.log2(math.e))

# The annotation of run-time values: tensors, pointers, None and tuples of them. Triton evaluates
# annotations, and accepts only names from its own language.
if TYPE_CHECKING:
    Value = Any
else:
    Value = tl.tensor


@triton.jit
def reveal(values: Value, WIDE: tl.constexpr) -> Value:
    """Decode `planning.opaque`, to the type of offsets."""
    # The mask compiles to nothing. Without it, the interpreter takes values from 2^31 to 2^32 as negative.
    return [((value & -4) >> 2).to(tl.int64 if WIDE else tl.int32) for value in values]


class Divisor(NamedTuple):
    size: Value
    multiplier: Value
    shift: Value


@triton.jit
def reveal_divisors(values: Value, WIDE: tl.constexpr) -> Value:
    """Decode `planning.divisors`."""
    return [
        Divisor(reveal(pair, WIDE)[0], (pair[1] >> 8).to(tl.uint32), (pair[1] >> 2 & 63).to(tl.uint32))
        for pair in values
    ]


@triton.jit
def divide(n: Value, divisor: Value) -> Value:
    """Return the quotient and remainder of `n >= 0`. Triton learns nothing of their alignment."""
    n = tl.cast(n, divisor.size.dtype)
    if n.dtype == tl.int64:
        quotient = n // divisor.size
    else:
        quotient = (tl.umulhi(n.to(tl.uint32) << 1, divisor.multiplier) >> divisor.shift).to(tl.int32)
    return quotient, n - quotient * divisor.size


@triton.jit
def divide_runs(index: Value, divisor: Value, V: tl.constexpr) -> Value:
    """`divide` for consecutive indices and a multiple of V, in a form that keeps runs of V provable."""
    if V > 1:
        quotient = index // (divisor.size // V * V)
        result = quotient, index - quotient * (divisor.size // V * V)
    else:
        result = divide(index, divisor)
    return result


@triton.jit
def widen(x: Value) -> Value:
    """Convert to the accumulator type."""
    return x.to(tl.float64 if x.dtype == tl.float64 else tl.float32)


@triton.jit
def zeros_of(DTYPE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Value:
    """Triton 3.6 cannot pass `tl.zeros` a shape made of a constant tuple's fields, such as `TILE.pixels`."""
    return tl.zeros((ROWS, COLUMNS), DTYPE)


@triton.jit
def zeros(pointer: Value, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Value:
    """An accumulator for the values behind `pointer`."""
    return zeros_of(tl.float64 if pointer.dtype.element_ty == tl.float64 else tl.float32, ROWS, COLUMNS)


@triton.jit
def channels_at(first: Value, count: Value, TILE: tl.constexpr) -> Value:
    """Return the indices and the mask of a tile's channels."""
    channel = first + tl.arange(0, TILE.channels)
    return channel, (channel >= 0) & (channel < count // TILE.channel_vector * TILE.channel_vector)


@triton.jit
def readable_channels(channels: Value, count: Value, ACCESS: tl.constexpr) -> Value:
    """For loads whose surplus is never stored. Reading the last channel again spares each element a mask."""
    if ACCESS.unit != CHANNELS:
        channels = tl.minimum(channels[0], count - 1), tl.full(channels[0].shape, True, tl.int1)
    return channels


@triton.jit
def offsets(strides: Value, channel: Value, pixel: Value, image: Value, ACCESS: tl.constexpr) -> Value:
    channel_stride, pixel_stride, skip = strides
    V: tl.constexpr = ACCESS.vector
    across = channel if ACCESS.unit == CHANNELS else channel * (channel_stride // V * V)
    along = pixel if ACCESS.unit == PIXELS else pixel * (pixel_stride // V * V)
    if not ACCESS.linear:
        along += image * (skip // V * V)
    where = across[:, None] + along[None, :]
    if ACCESS.unit != CHANNELS and V == 1 and pixel.shape[0] > 1:
        # Triton lays lanes along the more contiguous axis, and cannot prove these pixels adjacent. With
        # no alignment claimed, the hint widens no access.
        where = tl.max_contiguous(tl.multiple_of(where, (1, 1)), (1, 2))
    return where


@triton.jit
def load_raw(
    pointer: Value, strides: Value, channels: Value, pixels: Value, ACCESS: tl.constexpr, other: Value = 0.0
) -> Value:
    """Load a tile, with `other` outside the masks."""
    where = offsets(strides, channels[0], pixels[0], pixels[1], ACCESS)
    mask = channels[1][:, None] & pixels[2][None, :]
    if ACCESS.unit != CHANNELS and ACCESS.vector == 1:
        # Triton lays out all accesses of one shape alike. Beside a 16-byte store, each thread would then
        # load 8 adjacent elements one by one, and a warp would look up 8 times the lines. A flat load has
        # another shape, so its lanes take adjacent elements.
        flat = tl.load(
            pointer + where.reshape(1, 1, where.numel), mask.reshape(1, 1, where.numel), other=other
        )
        tile = flat.reshape(where.shape)
    else:
        tile = tl.load(pointer + where, mask, other=other)
    return tile


@triton.jit
def load(pointer: Value, strides: Value, channels: Value, pixels: Value, ACCESS: tl.constexpr) -> Value:
    """Load a tile in the accumulator type."""
    return widen(load_raw(pointer, strides, channels, pixels, ACCESS))


@triton.jit
def store(
    pointer: Value, strides: Value, channels: Value, pixels: Value, tile: Value, ACCESS: tl.constexpr
) -> None:
    where = offsets(strides, channels[0], pixels[0], pixels[1], ACCESS)
    tl.store(pointer + where, tile.to(pointer.dtype.element_ty), channels[1][:, None] & pixels[2][None, :])


@triton.jit
def pixels_at(block: Value, count: Value, plane: Value, TILE: tl.constexpr) -> Value:
    """Return the indices, images and mask of a tile's pixels, and each one's place in its plane."""
    pixel = block * TILE.pixels + tl.arange(0, TILE.pixels)
    image, within = divide_runs(pixel, plane, TILE.plane_vector)
    return (pixel, image, pixel < count // TILE.pixel_vector * TILE.pixel_vector), within


@triton.jit
def share_of(sizes: Value, divisors: Value, TILE: tl.constexpr) -> Value:
    """Return a program's part of `planning.shares`: a tile of pixels, and a range of channels.

    The pixels come as indices, images and mask. After them and the range come the channel count, and each
    pixel's place in its plane.
    """
    channel_count, pixel_count, steps = reveal(sizes, TILE.wide)
    blocks, plane = reveal_divisors(divisors, TILE.wide)
    part, block = divide(tl.program_id(0), blocks)
    pixels, within = pixels_at(block, pixel_count, plane, TILE)
    start = part * steps * TILE.channels
    return (
        pixels,
        start,
        start + tl.minimum(steps * TILE.channels, channel_count - start),
        channel_count,
        within,
    )


@triton.jit
def load_to_end(pointers: Value, vectors: Value, elements: Value, at_end: Value) -> Value:
    """Load whole `vectors`, but only single `elements` in a tile `at_end` of a tensor of odd length."""
    if at_end:
        # Without some difference such as this policy, the compiler merges both branches into the narrow one.
        tile = tl.load(pointers, vectors & elements, other=0.0, eviction_policy="evict_first")
    else:
        tile = tl.load(pointers, vectors, other=0.0)
    return tile


@triton.jit
def store_to_end(pointers: Value, tile: Value, vectors: Value, elements: Value, at_end: Value) -> None:
    if at_end:
        tl.store(pointers, tile, vectors & elements, eviction_policy="evict_first")
    else:
        tl.store(pointers, tile, vectors)


@triton.jit
def split_pixels(within: Value, inner: Value, WIDE: tl.constexpr) -> Value:
    """Split places in a plane of `inner` values per pixel into pixel and lane, and return `inner` too."""
    if inner is None:
        result = within, 0, 1
    else:
        (divisor,) = reveal_divisors(inner, WIDE)
        pixel, lane = divide(within, divisor)
        result = pixel, lane, divisor.size
    return result
