"""Finds the strip that a program owns, and where each of its tiles lies in x."""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import coalescing, matrix, unspecialized
from ..annotations import Indices, Int, Mask
from ..division import Divisor, divide, divide_vectors
from .arguments import PlaneDivisors, PlaneSizes

VECTOR = tl.constexpr(matrix.VECTOR)
# Permutations of a `[steps, planes, pixels]` tile, for `coalescing.py`.
PLANES_LAST = tl.constexpr((0, 2, 1))  # Threads go along the planes first.
PLANES_FIRST = tl.constexpr((1, 0, 2))  # Threads go along the pixels, then the steps, then the planes.


class Planes(NamedTuple):
    """Consecutive planes. Each field has one entry for each."""

    number: Indices  # `image * C + channel`
    image: Indices
    channel: Indices  # a valid channel even beyond the tensor, so that loads by channel need no mask
    exists: Mask
    start: Indices  # the offset in x of the first pixel


class PlaneStrip(NamedTuple):
    """A program's part of the tensor."""

    plane_count: Int
    plane_size: Int
    channel_count: Int
    split_count: Int
    split: Int
    first_plane: Int
    first_tile: Int  # Tiles and pixels count from the start of the padding, if the planes have any.
    tile_count: Int
    planes: Planes
    next_planes: Planes  # only where padded: the plane after each, which its last vector may run into
    vector_planes: Planes  # only for a bit mask: in channels_last the first of each vector, or else all


class PlaneLocation(NamedTuple):
    """Where a tile lies. The arrays broadcast to `[steps, planes, pixels]`."""

    first_pixel: Int
    pixel: Indices
    offsets: Indices  # in x, or in the bit mask
    # The three masks differ only where planes are padded.
    readable: Mask  # the same for all elements of a vector, so that loads vectorize
    writable: Mask  # the readable vectors, except one that starts in the previous plane
    summed: Mask  # the plane's own elements
    before_next_plane: Mask  # only where padded: false for the padding after a plane


@triton.jit
def _planes_at(
    number: Indices, stop: Int, sizes: PlaneSizes, channels: Divisor, TILE: tl.constexpr, V: tl.constexpr
) -> Planes:
    """Aligned groups of V of these planes are consecutive channels of one image. They exist below `stop`."""
    image, channel = divide_vectors(number, channels, V)
    if TILE.channels_last:
        start = image * (sizes.plane_size * (channels.size // V * V)) + channel
    elif TILE.padded:
        start = number * sizes.plane_size
    else:
        start = number * (sizes.plane_size // TILE.pixel_vector * TILE.pixel_vector)
    return Planes(number, image, channel, exists=number < stop // V * V, start=start)


@triton.jit
def locate_strip(
    sizes: PlaneSizes, divisors: PlaneDivisors, TILE: tl.constexpr, REVERSE: tl.constexpr, width: Int = None
) -> PlaneStrip:
    """Decode the kernel's arguments, and return this program's strip.

    With REVERSE, the first programs take the last strips, which the sweep before has left in L2.
    `width` is `PlaneTiling.strip_planes`, if that may be fewer than the tile's. The others then do not exist.
    """
    sizes = PlaneSizes(*unspecialized.decode_ints(sizes, TILE.int64_offsets))
    divisors = PlaneDivisors(*unspecialized.decode_divisors(divisors, TILE.int64_offsets))
    V: tl.constexpr = TILE.channel_vector
    strip_index = tl.num_programs(0) - 1 - tl.program_id(0) if REVERSE else tl.program_id(0)
    split, index_in_split = divide(strip_index, divisors.strips_across)
    first_tile = 0 if TILE.one_tile else split * sizes.tiles_per_strip

    if width is None:
        first = index_in_split * TILE.planes
        stop = sizes.plane_count
    else:
        first = index_in_split * (width // V * V)
        stop = tl.minimum(first + width, sizes.plane_count)
    number, vector_number = first + tl.arange(0, TILE.planes), first + tl.arange(0, TILE.planes // V) * V
    channels = divisors.channel_count
    return PlaneStrip(
        plane_count=sizes.plane_count // V * V,
        plane_size=sizes.plane_size,
        channel_count=channels.size // V * V,
        split_count=sizes.split_count,
        split=split,
        first_plane=first,
        first_tile=first_tile,
        tile_count=1
        if TILE.one_tile
        else tl.minimum(sizes.tiles_per_strip, sizes.tiles_per_plane - first_tile),
        planes=_planes_at(number, stop, sizes, channels, TILE, V),
        next_planes=_planes_at(number + 1, stop, sizes, channels, TILE, 1),
        vector_planes=_planes_at(vector_number, stop, sizes, channels, TILE, 1),
    )


@triton.jit
def over_tile(values: Indices) -> Indices:
    """Give an array with one entry for each plane the shape that broadcasts over a tile."""
    return values[None, :, None]


@triton.jit
def count_before(strip: PlaneStrip, tile_index: Int, TILE: tl.constexpr) -> Indices:
    """Return how many of each plane's own elements lie in the strip's tiles before this one."""
    padding = strip.planes.start & (VECTOR - 1) if TILE.padded else tl.zeros_like(strip.planes.start)
    TILE_LENGTH: tl.constexpr = TILE.steps * TILE.pixels
    start = strip.first_tile * TILE_LENGTH - padding
    stop = tl.minimum(start + tile_index * TILE_LENGTH, strip.plane_size)
    return tl.maximum(stop - tl.maximum(start, 0), 0)


@triton.jit
def locate_tile(strip: PlaneStrip, index: Int, TILE: tl.constexpr) -> PlaneLocation:
    """Locate the strip's tile number `index`."""
    first_pixel = (strip.first_tile + index) * (TILE.steps * TILE.pixels)
    return _locate(strip, strip.planes, first_pixel, TILE, BYTES=False)


@triton.jit
def locate_bytes(strip: PlaneStrip, at: PlaneLocation, TILE: tl.constexpr) -> PlaneLocation:
    """Locate the bytes of a tile's bit mask: one for each vector."""
    return _locate(strip, strip.vector_planes, at.first_pixel, TILE, BYTES=True)


@triton.jit
def _locate(
    strip: PlaneStrip, planes: Planes, first_pixel: Int, TILE: tl.constexpr, BYTES: tl.constexpr
) -> PlaneLocation:
    PIXEL_SPACING: tl.constexpr = TILE.pixel_vector if BYTES else 1
    step_start = first_pixel + tl.arange(0, TILE.steps) * TILE.pixels
    in_step = tl.arange(0, TILE.pixels // PIXEL_SPACING) * PIXEL_SPACING
    pixel = step_start[:, None, None] + in_step[None, None, :]
    start, exists = over_tile(planes.start), over_tile(planes.exists)

    if TILE.padded:
        # The 7x7 plane at offset 49 has one element of padding before it. Its own are pixels 1..49, it reads
        # pixels 0..55, and it writes 8..55. As much as possible is computed once for each vector. An element
        # then takes one comparison with a constant. A plane is longer than a vector, so each vector has at
        # most one `edge`: the first has the plane's own elements from there on, and the others before it.
        vector_start = step_start[:, None, None] + (in_step // VECTOR * VECTOR)[None, None, :]
        in_vector = (in_step % VECTOR)[None, None, :]
        padding = start & (VECTOR - 1)
        is_first = vector_start == 0
        remaining = tl.where(exists, padding + strip.plane_size, 0) - vector_start
        offsets = (start >> 3) * VECTOR + pixel
        readable = remaining > 0
        writable = readable & ~(is_first & (padding > 0))
        before_next_plane = in_vector < remaining
        edge = tl.where(is_first, padding, remaining)
        summed = (in_vector < edge) ^ is_first
    else:
        offsets = start + (pixel * strip.channel_count if TILE.channels_last else pixel)
        readable = exists & (pixel < strip.plane_size // TILE.pixel_vector * TILE.pixel_vector)
        writable, summed, before_next_plane = readable, readable, readable
    if BYTES:
        offsets >>= 3

    # Threads are spread over the steps last, so that one thread holds the same position in every step: see
    # `coalescing.py`. The hints claim no more alignment than there is, so they vectorize only real vectors.
    V: tl.constexpr = 1 if BYTES else TILE.channel_vector * TILE.pixel_vector
    ADJACENT: tl.constexpr = VECTOR if coalescing.RANK_BY_HINTS else V
    if TILE.channels_last:
        offsets = tl.max_contiguous(tl.multiple_of(offsets, (1, V, 1)), (1, ADJACENT, coalescing.TIE_WINNER))
    else:
        offsets = tl.max_contiguous(tl.multiple_of(offsets, (1, 1, V)), (1, coalescing.TIE_WINNER, ADJACENT))
    return PlaneLocation(first_pixel, pixel, offsets, readable, writable, summed, before_next_plane)
