"""Loads and stores a tile, and spreads *factors*, the per-plane values in an element's formula, over it."""

import triton
import triton.language as tl

from .. import coalescing, tiles, unspecialized
from ..annotations import Pointer, Tile, Tiles
from .arguments import ImageStrides
from .strip import PLANES_FIRST, PLANES_LAST, VECTOR, PlaneLocation, PlaneStrip, over_tile


@triton.constexpr_function
def _swap(
    channels_last: bool, channel_vector: int, transposed_vector: int, strided: bool
) -> "tuple[int, ...] | None":
    """Return the swap of axes that coalesces an access to x, or to a tensor with strides of its own.

    It takes the `PlaneTile`'s fields, because Triton 3.6's interpreter would pass that as a plain tuple.
    """
    if not strided:
        return PLANES_LAST.value if channels_last and channel_vector == 1 else None
    if channels_last:
        # A warp of an NCHW tensor takes the steps before the planes, since those are adjacent pixels.
        return PLANES_FIRST.value if transposed_vector > 0 else None
    return PLANES_LAST.value if transposed_vector == 1 else None


@triton.jit
def _load(pointer: Pointer, at: PlaneLocation, TILE: tl.constexpr, STRIDED: tl.constexpr) -> Tile:
    SWAP: tl.constexpr = _swap(TILE.channels_last, TILE.channel_vector, TILE.transposed_vector, STRIDED)
    return coalescing.load(pointer + at.offsets, at.readable, SWAP)


@triton.jit
def _store(
    pointer: Pointer, at: PlaneLocation, tile: Tile, TILE: tl.constexpr, STRIDED: tl.constexpr
) -> None:
    SWAP: tl.constexpr = _swap(TILE.channels_last, TILE.channel_vector, TILE.transposed_vector, STRIDED)
    coalescing.store(pointer + at.offsets, tile, at.writable, SWAP)


@triton.jit
def load_tile(pointer: Pointer, at: PlaneLocation, TILE: tl.constexpr) -> Tile:
    """Load from a tensor that has x's strides: in the accumulator type, with zeros where not readable."""
    return tiles.to_accumulator(_load(pointer, at, TILE, STRIDED=False))


@triton.jit
def store_tile(pointer: Pointer, at: PlaneLocation, tile: Tile, TILE: tl.constexpr) -> None:
    """Store to a tensor that has x's strides."""
    _store(pointer, at, tile, TILE, STRIDED=False)


@triton.jit
def _relocate(
    strides: ImageStrides, strip: PlaneStrip, at: PlaneLocation, TILE: tl.constexpr
) -> PlaneLocation:
    """Locate the tile in a tensor with these strides. None stands for x's. Only then may planes be padded.

    A transposed tensor is accessed in vectors along its own contiguous axis, and the compiler passes the tile
    through shared memory. Any other is accessed element by element.
    """
    if strides is not None:
        decoded = ImageStrides(*unspecialized.decode_ints(strides, TILE.int64_offsets))
        start = strip.planes.image * decoded.image + strip.planes.channel * decoded.channel
        offsets = over_tile(start) + at.pixel * decoded.pixel
        mask = at.readable
        V: tl.constexpr = TILE.transposed_vector
        if V > 0:
            # As in `locate_tile`, these hints give the vectors, and rank the axes as `_swap` orders them.
            ADJACENT: tl.constexpr = VECTOR if coalescing.RANK_BY_HINTS else V
            TIE_WINNER: tl.constexpr = coalescing.TIE_WINNER
            mask = over_tile(strip.planes.exists) & (at.pixel < strip.plane_size)
            if TILE.channels_last:
                offsets = tl.max_contiguous(tl.multiple_of(offsets, (1, 1, V)), (TIE_WINNER, 1, ADJACENT))
                mask = tl.max_constancy(mask, (1, 1, V))
            else:
                offsets = tl.max_contiguous(tl.multiple_of(offsets, (1, V, 1)), (1, ADJACENT, TIE_WINNER))
                mask = tl.max_constancy(mask, (1, V, 1))
        result = PlaneLocation(at.first_pixel, at.pixel, offsets, mask, mask, mask, mask)
    else:
        result = at
    return result


@triton.jit
def start_load(
    pointer: Pointer, strides: ImageStrides, strip: PlaneStrip, at: PlaneLocation, TILE: tl.constexpr
) -> Tile:
    """Load from an input that may have strides of its own. Then load x, and then call `finish_load`.

    The order matters for a transposed input. Triton computes in the layout of the tile that was loaded last,
    and only in x's does a thread keep to its own planes. It transposes the other tile right after the last
    operation on that alone. That takes a barrier, and a load behind one starts a round trip of its own.
    """
    return _load(pointer, _relocate(strides, strip, at, TILE), TILE, STRIDED=strides is not None)


@triton.jit
def finish_load(loaded: Tile, TILE: tl.constexpr) -> Tile:
    """Return `start_load`'s tile in the accumulator type."""
    tile = tiles.to_accumulator(loaded)
    if TILE.transposed_vector > 0 and tile.dtype == loaded.dtype:
        tile += 0.0  # With nothing to convert, this is the operation that holds the transpose back.
    return tile


@triton.jit
def load_strided_tile(
    pointer: Pointer, strides: ImageStrides, strip: PlaneStrip, at: PlaneLocation, TILE: tl.constexpr
) -> Tile:
    """`load_tile` for an input that may have strides of its own, but is seldom transposed."""
    return tiles.to_accumulator(start_load(pointer, strides, strip, at, TILE))


@triton.jit
def store_strided_tile(
    pointer: Pointer,
    strides: ImageStrides,
    strip: PlaneStrip,
    at: PlaneLocation,
    tile: Tile,
    TILE: tl.constexpr,
) -> None:
    """`store_tile` for an output that may have strides of its own."""
    _store(pointer, _relocate(strides, strip, at, TILE), tile, TILE, STRIDED=strides is not None)


@triton.jit
def per_element(factors: Tiles, next_factors: Tiles, at: PlaneLocation, SELECT: tl.constexpr) -> Tiles:
    """Return each of the planes' factors in a shape that broadcasts over the tile.

    A 7x7 plane ends partway through a 16-byte vector, and the rest of that vector belongs to the next plane.
    With SELECT it takes `next_factors`, those of `PlaneStrip.next_planes`. A sweep needs that if its planes
    are padded and it writes them. Otherwise the compiler drops `next_factors`, and the loads behind them.
    """
    spread = ()
    for i in tl.static_range(len(factors)):
        factor = over_tile(factors[i])
        if SELECT:
            factor = tl.where(at.before_next_plane, factor, over_tile(next_factors[i]))
        spread += (factor,)
    return spread
