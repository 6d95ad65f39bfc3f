"""Loads and stores a tile, and spreads *factors*, the per-plane values in an element's formula, over it."""

import triton
import triton.language as tl

from .. import tiles, unspecialized
from ..annotations import Pointer, Tile, Tiles
from .arguments import ImageStrides
from .strip import PlaneLocation, PlaneStrip, over_tile


@triton.jit
def load_tile(pointer: Pointer, at: PlaneLocation) -> Tile:
    """Load from a tensor that has x's strides: in the accumulator type, with zeros where not readable."""
    return tiles.to_accumulator(tl.load(pointer + at.offsets, at.readable, other=0.0))


@triton.jit
def load_strided_tile(
    pointer: Pointer, strides: ImageStrides, strip: PlaneStrip, at: PlaneLocation, TILE: tl.constexpr
) -> Tile:
    """`load_tile` for an input that may have strides of its own, and is then loaded element by element."""
    if strides is None:
        offsets = at.offsets
    else:
        decoded = ImageStrides(*unspecialized.decode_ints(strides, TILE.int64_offsets))
        start = strip.planes.image * decoded.image + strip.planes.channel * decoded.channel
        offsets = over_tile(start) + at.pixel * decoded.pixel
    return tiles.to_accumulator(tl.load(pointer + offsets, at.readable, other=0.0))


@triton.jit
def store_tile(pointer: Pointer, at: PlaneLocation, tile: Tile) -> None:
    """Store to a tensor that has x's strides, as every output does."""
    tl.store(pointer + at.offsets, tile.to(pointer.dtype.element_ty), at.writable)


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
