"""Addresses `[channels, pixels]` tiles of a tensor with any strides.

Triton widens an access only as far as it can prove alignment, and `n // V * V` is how a kernel tells it
that `n` is a multiple of V. Pixels are the last axis because that is where Triton lays its lanes when
neither axis is provably contiguous.
"""

from typing import TYPE_CHECKING, Any

import triton
import triton.language as tl

from . import planning

PIXELS = tl.constexpr(planning.PIXELS)
CHANNELS = tl.constexpr(planning.CHANNELS)

# The annotation of run-time values: tensors, pointers, None and tuples of them. Triton evaluates
# annotations, and accepts only names from its own language.
if TYPE_CHECKING:
    Value = Any
else:
    Value = tl.tensor


@triton.jit
def reveal(values: Value, WIDE: tl.constexpr) -> Value:
    """Decode `planning.opaque`, to the type of offsets."""
    return [(value >> 2).to(tl.int64 if WIDE else tl.int32) for value in values]


@triton.jit
def widen(x: Value) -> Value:
    """Convert to the accumulator type."""
    return x.to(tl.float64 if x.dtype == tl.float64 else tl.float32)


@triton.jit
def zeros(pointer: Value, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Value:
    """An accumulator for the values behind `pointer`."""
    return tl.zeros((ROWS, COLUMNS), tl.float64 if pointer.dtype.element_ty == tl.float64 else tl.float32)


@triton.jit
def channels_at(first: Value, count: Value, TILE: tl.constexpr) -> Value:
    """Return the indices and the mask of a tile's channels."""
    channel = first + tl.arange(0, TILE.channels)
    return channel, (channel >= 0) & (channel < count // TILE.channel_vector * TILE.channel_vector)


@triton.jit
def pixels_at(block: Value, count: Value, plane: Value, TILE: tl.constexpr) -> Value:
    """Return the indices, the images and the mask of the `block`th tile's pixels."""
    pixel = block.to(count.dtype) * TILE.pixels + tl.arange(0, TILE.pixels)
    image = pixel // (plane // TILE.plane_vector * TILE.plane_vector)
    return pixel, image, pixel < count // TILE.pixel_vector * TILE.pixel_vector


@triton.jit
def offsets(strides: Value, channel: Value, pixel: Value, image: Value, ACCESS: tl.constexpr) -> Value:
    channel_stride, pixel_stride, skip = strides
    V: tl.constexpr = ACCESS.vector
    across = channel if ACCESS.unit == CHANNELS else channel * (channel_stride // V * V)
    along = pixel if ACCESS.unit == PIXELS else pixel * (pixel_stride // V * V)
    if not ACCESS.linear:
        along += image * (skip // V * V)
    return across[:, None] + along[None, :]


@triton.jit
def load_raw(pointer: Value, strides: Value, channels: Value, pixels: Value, ACCESS: tl.constexpr) -> Value:
    """Load a tile, with zeros outside the masks."""
    where = offsets(strides, channels[0], pixels[0], pixels[1], ACCESS)
    return tl.load(pointer + where, channels[1][:, None] & pixels[2][None, :], other=0.0)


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
def share_of(sizes: Value, TILE: tl.constexpr) -> Value:
    """Return a program's tile of pixels, its range of channels, the channel count and the plane's size.

    `sizes` are the channels, the pixels, the plane, and how many tiles of channels a program takes.
    """
    channel_count, pixel_count, plane, steps = reveal(sizes, TILE.wide)
    blocks = (pixel_count + TILE.pixels - 1) // TILE.pixels
    pixels = pixels_at(tl.program_id(0) % blocks, pixel_count, plane, TILE)
    start = tl.program_id(0) // blocks * steps * TILE.channels
    stop = start + tl.minimum(steps * TILE.channels, channel_count - start)
    return pixels, start, stop, channel_count, plane // TILE.plane_vector * TILE.plane_vector
