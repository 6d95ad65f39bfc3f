"""Stores and loads one bit for each element, in the order that `../batch_norm/kernels/bit_mask.py` draws."""

import triton
import triton.language as tl

from .. import coalescing
from ..annotations import Mask, Pointer, Tile
from .strip import PLANES_LAST, VECTOR, PlaneLocation, PlaneStrip, locate_bytes


@triton.jit
def _by_vector(tile: Tile, TILE: tl.constexpr) -> Tile:
    """Rearrange a tile so that a new last axis runs along each vector. No value leaves its thread."""
    if TILE.channels_last:
        vectors = tile.reshape(TILE.steps, TILE.planes // VECTOR, VECTOR, TILE.pixels).permute(0, 1, 3, 2)
    else:
        vectors = tile.reshape(TILE.steps, TILE.planes, TILE.pixels // VECTOR, VECTOR)
    return vectors


@triton.jit
def store_bits(bits: Pointer, strip: PlaneStrip, at: PlaneLocation, values: Mask, TILE: tl.constexpr) -> None:
    """Store a boolean tile, which must be made of whole vectors. Each becomes a byte."""
    bit = 1 << tl.arange(0, VECTOR)[None, None, None, :]
    bytes_ = tl.sum(tl.where(_by_vector(values, TILE), bit, 0), 3)
    location = locate_bytes(strip, at, TILE)
    coalescing.store(
        bits + location.offsets, bytes_, location.writable, PLANES_LAST if TILE.channels_last else None
    )


@triton.jit
def where_bits(bits: Pointer, strip: PlaneStrip, at: PlaneLocation, tile: Tile, TILE: tl.constexpr) -> Tile:
    """Return `tile` with zeros where the bits are clear."""
    if TILE.channel_vector == VECTOR or TILE.pixel_vector == VECTOR:
        location = locate_bytes(strip, at, TILE)
        SWAP: tl.constexpr = PLANES_LAST if TILE.channels_last else None
        bytes_ = coalescing.load(bits + location.offsets, location.readable, SWAP).to(tl.int32)
        is_set = bytes_[:, :, :, None] & (1 << tl.arange(0, VECTOR)[None, None, None, :]) != 0
        kept = tl.where(is_set, _by_vector(tile, TILE), 0.0)
        if TILE.channels_last:
            kept = kept.permute(0, 1, 3, 2)
        result = kept.reshape(TILE.steps, TILE.planes, TILE.pixels)
    else:  # The sweep that wrote the bits had whole vectors, and this one does not.
        bytes_ = tl.load(bits + (at.offsets >> 3), at.readable, other=0).to(tl.int32)
        result = tl.where((bytes_ >> (at.offsets & 7).to(tl.int32)) & 1 != 0, tile, 0.0)
    return result
