"""The ReLU mask: one bit for each element, set where ReLU let its input through.

Backward usually recomputes the activation from x. In two cases a mask spares keeping a whole tensor for that:

- After an add, where recomputing would need the residual as well.
- In a *frozen* layer, which uses its running statistics and needs no gradient for its weight or bias. Its
  backward has no other use for x.

The bits are in x's memory order, whatever the view: the element at offset `i` has bit `i % 8` of byte
`i // 8`. So a byte is one vector, and the program that writes a vector of y writes its byte too.

    offset in x    0 1 2 3 4 5 6 7 | 8 9 ...
    bit            0 1 2 3 4 5 6 7 | 0 1 ...
    byte           0               | 1

Forward writes a mask only in those two cases, and only if its tiles are made of whole vectors
(`Tiling.vectorized`). Otherwise two programs might have to write one byte, and backward reads y instead. For
example, in training on an H100, with an add and ReLU in bfloat16 NCHW:

    [8, 512, 7, 7]     no mask   It takes a single launch, whose `simple_view` cannot vectorize planes of 49.
    [128, 512, 7, 7]   a mask    It takes PADDED_ROW_MAJOR, which is made of whole vectors.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...annotations import Indices, Int, Mask, Pointer, Tile
from .addressing import TileLocation, locate_tile
from .strip import ROW_MAJOR, VECTOR, Strip


class _MaskBytes(NamedTuple):
    """One entry for each vector of a tile."""

    offsets: Indices
    readable: Mask
    writable: Mask


@triton.jit
def _locate_bytes(strip: Strip, first_row: Int, TILE: tl.constexpr) -> _MaskBytes:
    vectors = locate_tile(strip, first_row, TILE, SPACING=VECTOR)
    offsets = vectors.offsets >> 3
    if TILE.view == ROW_MAJOR:  # Tell the compiler that the bytes of a row are adjacent.
        offsets = tl.max_contiguous(offsets, (TILE.columns // 8, 1))
    return _MaskBytes(offsets, vectors.readable, vectors.writable)


@triton.jit
def store_relu_mask(
    relu_mask: Pointer, strip: Strip, at: TileLocation, passed: Mask, TILE: tl.constexpr
) -> None:
    """Store the boolean tile `passed`. Each vector becomes a byte, as the sum of its bits' values."""
    bit = 1 << tl.arange(0, 8)
    if TILE.contiguous_rows:
        bytes_ = tl.sum(tl.where(passed.reshape(TILE.columns // 8, 8, TILE.rows), bit[None, :, None], 0), 1)
    else:
        bytes_ = tl.sum(tl.where(passed.reshape(TILE.columns, TILE.rows // 8, 8), bit[None, None, :], 0), 2)
    location = _locate_bytes(strip, at.first_row, TILE)
    tl.store(relu_mask + location.offsets, bytes_.to(tl.uint8), location.writable)


@triton.jit
def apply_relu_mask(
    relu_mask: Pointer, strip: Strip, at: TileLocation, grad: Tile, TILE: tl.constexpr, MULTIPLY: tl.constexpr
) -> Tile:
    """Return `grad` with zeros where the mask's bits are clear.

    MULTIPLY is for float32 `grad` of which a thread holds whole vectors, each from two loads. Selecting those
    elements, ptxas would run out of predicates, and wait for one load before it issues the next.
    """
    if (TILE.vector_along_row if TILE.contiguous_rows else TILE.vector_down_column) == VECTOR:
        location = _locate_bytes(strip, at.first_row, TILE)
        bytes_ = tl.load(relu_mask + location.offsets, location.readable, other=0).to(tl.int32)
        if TILE.contiguous_rows:
            bytes_, position = bytes_[:, None, :], tl.arange(0, 8)[None, :, None]
            vectors = grad.reshape(TILE.columns // 8, 8, TILE.rows)
        else:
            bytes_, position = bytes_[:, :, None], tl.arange(0, 8)[None, None, :]
            vectors = grad.reshape(TILE.columns, TILE.rows // 8, 8)
        if MULTIPLY:
            # Multiply as integers, which clears NaN too. The compiler would turn a plain shift back into a
            # selection, so `umulhi` takes its place.
            is_set = tl.umulhi((bytes_ << (31 - position)).to(tl.uint32), 2)
            vectors = (vectors.to(tl.uint32, bitcast=True) * is_set).to(tl.float32, bitcast=True)
        else:
            vectors = tl.where(bytes_ & (1 << position) != 0, vectors, 0.0)
        grad = vectors.reshape(TILE.columns, TILE.rows)
    else:
        # Forward had a view with whole vectors, and this launch does not. Each element loads its own byte.
        bytes_ = tl.load(relu_mask + (at.offsets >> 3), at.readable, other=0).to(tl.int32)
        grad = tl.where((bytes_ >> (at.offsets & 7).to(tl.int32)) & 1 != 0, grad, 0.0)
    return grad
