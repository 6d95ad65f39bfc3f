"""Loads and stores tiles of the `[channels, pixels]` matrix that `matrix.py` describes.

Kernels are written once for all layouts. Each tensor comes with its run-time `Strides` and its compile-time
`Access`, and the branches on the latter vanish when the kernel is compiled.

Triton vectorizes an access only as far as it can prove alignment, and it knows nothing of a run-time `n`.
`n // V * V` appears throughout for that reason. The plan has made sure that V divides `n`, so the expression
changes nothing, but it tells the compiler. The few such expressions that really round are marked, by a
comment or by the name of their result.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from . import coalescing, matrix, unspecialized
from .annotations import Indices, Int, Mask, Pointer, Pointers, Tile
from .division import Divisor, divide_vectors
from .matrix import Strides

PIXELS = tl.constexpr(matrix.PIXELS)
CHANNELS = tl.constexpr(matrix.CHANNELS)
# `tl.exp2` is one instruction. `tl.exp` takes four more, to scale and to keep results below 1e-38.
LOG2_E = tl.constexpr(math.log2(math.e))
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # Triton's interpreter cannot run inline PTX.


class Channels(NamedTuple):
    """A tile's channels. Each field has one entry for each."""

    number: Indices
    mask: Mask


class Pixels(NamedTuple):
    """A tile's pixels. Each field has one entry for each. They need not be consecutive."""

    number: Indices  # counted through the whole batch
    image: Indices
    mask: Mask


@triton.jit
def decode_strides(strides: Strides, INT64: tl.constexpr) -> Strides:
    """Decode `PixelMatrix.encoded_strides`. The functions below take decoded strides."""
    return Strides(*unspecialized.decode_ints(strides, INT64))


@triton.jit
def channels_at(first: Int, channel_count: Int, TILE: tl.constexpr) -> Channels:
    """Return the tile of channels that starts at `first`, which may be negative."""
    channel = first + tl.arange(0, TILE.channels)
    mask = (channel >= 0) & (channel < channel_count // TILE.channel_vector * TILE.channel_vector)
    return Channels(channel, mask)


@triton.jit
def clamp_channels(channels: Channels, channel_count: Int, ACCESS: tl.constexpr) -> Channels:
    """Replace channels beyond the tensor by its last one, so that a load needs no mask along channels.

    It suits a load whose surplus channels are never stored. Where channels are contiguous the mask stays,
    since clamped indices would not vectorize.
    """
    if ACCESS.contiguous_axis != CHANNELS:
        clamped = tl.minimum(channels.number, channel_count - 1)
        channels = Channels(clamped, tl.full(channels.number.shape, True, tl.int1))
    return channels


@triton.jit
def pixels_at(
    tile_index: Int, pixel_count: Int, plane_size: Divisor, TILE: tl.constexpr
) -> "tuple[Pixels, Indices]":
    """Return a tile of consecutive pixels, and each one's position within its plane."""
    pixel = tile_index * TILE.pixels + tl.arange(0, TILE.pixels)
    image, in_plane = divide_vectors(pixel, plane_size, TILE.plane_vector)
    return Pixels(pixel, image, pixel < pixel_count // TILE.pixel_vector * TILE.pixel_vector), in_plane


@triton.jit
def to_accumulator(x: Tile) -> Tile:
    """Convert to the type in which kernels compute: float32, or float64 for float64."""
    return x.to(tl.float64 if x.dtype == tl.float64 else tl.float32)


@triton.jit
def zeros_of(DTYPE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Tile:
    """Triton 3.6 cannot pass `tl.zeros` a shape made of a constant tuple's fields, such as `TILE.pixels`."""
    return tl.zeros((ROWS, COLUMNS), DTYPE)


@triton.jit
def zeros(pointer: Pointer, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Tile:
    """Return an accumulator for the values behind `pointer`."""
    return zeros_of(tl.float64 if pointer.dtype.element_ty == tl.float64 else tl.float32, ROWS, COLUMNS)


@triton.jit
def offsets(
    strides: Strides, channel: Indices, pixel: Indices, image: Indices, ACCESS: tl.constexpr
) -> Indices:
    """Return the `[channels, pixels]` offsets of a tile. `image` is each pixel's image."""
    V: tl.constexpr = ACCESS.vector
    of_channel = channel if ACCESS.contiguous_axis == CHANNELS else channel * (strides.channel // V * V)
    of_pixel = pixel if ACCESS.contiguous_axis == PIXELS else pixel * (strides.pixel // V * V)
    if not ACCESS.gapless:
        of_pixel += image * (strides.image_gap // V * V)
    result = of_channel[:, None] + of_pixel[None, :]
    if ACCESS.contiguous_axis != CHANNELS and V == 1 and pixel.shape[0] > 1:
        # Lay a warp's lanes along the pixels. The hint claims no alignment, so it vectorizes nothing.
        result = tl.max_contiguous(tl.multiple_of(result, (1, 1)), (1, coalescing.TIE_WINNER))
    return result


@triton.jit
def load_raw(
    pointer: Pointer,
    strides: Strides,
    channels: Channels,
    pixels: Pixels,
    ACCESS: tl.constexpr,
    other: Tile = 0.0,
) -> Tile:
    """Load a tile in the tensor's own dtype, with `other` outside the masks."""
    where = offsets(strides, channels.number, pixels.number, pixels.image, ACCESS)
    mask = channels.mask[:, None] & pixels.mask[None, :]
    if ACCESS.contiguous_axis != CHANNELS and ACCESS.vector == 1:
        # Triton gives all accesses of one shape the same layout. In a kernel with a 16-byte store, each
        # thread would then load 8 adjacent elements one by one, and each of a warp's loads would touch 8
        # times as many cache lines. Under another shape this load gets its own layout, in which it coalesces.
        flat = tl.load(
            pointer + where.reshape(1, 1, where.numel), mask.reshape(1, 1, where.numel), other=other
        )
        tile = flat.reshape(where.shape)
    else:
        tile = tl.load(pointer + where, mask, other=other)
    return tile


@triton.jit
def load(
    pointer: Pointer, strides: Strides, channels: Channels, pixels: Pixels, ACCESS: tl.constexpr
) -> Tile:
    """Load a tile in the accumulator type, with zeros outside the masks."""
    return to_accumulator(load_raw(pointer, strides, channels, pixels, ACCESS))


@triton.jit
def store(
    pointer: Pointer, strides: Strides, channels: Channels, pixels: Pixels, tile: Tile, ACCESS: tl.constexpr
) -> None:
    where = offsets(strides, channels.number, pixels.number, pixels.image, ACCESS)
    tl.store(
        pointer + where, tile.to(pointer.dtype.element_ty), channels.mask[:, None] & pixels.mask[None, :]
    )


@triton.jit
def load_ragged(pointers: Pointers, vector_mask: Mask, in_tensor: Mask, is_last_tile: Mask) -> Tile:
    """Load from a ragged tensor: one that ends partway through a 16-byte vector.

    `vector_mask` is the same for all elements of a vector, so it allows vectorized loads. `in_tensor` masks
    single elements, which forces scalar loads, so only the tile at the tensor's end uses it.
    """
    if is_last_tile:
        # Without some difference such as this policy, the compiler merges both branches into the scalar one.
        tile = tl.load(pointers, vector_mask & in_tensor, other=0.0, eviction_policy="evict_first")
    else:
        tile = tl.load(pointers, vector_mask, other=0.0)
    return tile


@triton.jit
def store_ragged(
    pointers: Pointers, tile: Tile, vector_mask: Mask, in_tensor: Mask, is_last_tile: Mask
) -> None:
    """The counterpart of `load_ragged`."""
    if is_last_tile:
        tl.store(pointers, tile, vector_mask & in_tensor, eviction_policy="evict_first")
    else:
        tl.store(pointers, tile, vector_mask)
