"""Finds the maximum of one window after ReLU, and its winner.

The winner is stock's. Taps are compared after ReLU and after rounding to the output's dtype. The first
maximum in row-major order wins, but a NaN beats every number, and the last NaN wins. Where the maximum is
zero, ReLU stops the gradient, and the winner is a byte that names no tap. So padding can count as zero.

Comparing values takes five instructions for each tap. A half output has too few bytes to pay for that, so it
compares *keys*, with one. A key is the rounded value as a float32, whose lowest byte is free to hold
`254 - place`. Floats that are not negative are ordered as their bits are. So the largest key, as an integer,
has the largest value and, among equal values, the earliest place.

An input's *place* is `row * size + column` within the patch. Places repeat in a patch, but within any one
window they are its taps plus a constant. So the windows that share an input can share its key:

    0  1  2  3  4        window 0 has places 0 to 8,
    3  4  5  6  7        and window 1 has 2 to 10
    6  7  8  9 10
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...annotations import Indices, Tile, Tiles

_NO_TAP = tl.constexpr(255)
_PLACE_0 = tl.constexpr(254)  # the lowest byte of a key at place 0
_STOPPED = tl.constexpr(255)  # the key of a zero at place -1, which beats every zero of the patch
# The bits of a NaN that lies well between infinity, 0x7F800000, and the NaNs of arithmetic, from 0x7FC00000.
_LOW_NAN = tl.constexpr(0x7FA00000)


class Pooled(NamedTuple):
    maximum: Tile
    winner: Tile  # Only its lowest byte counts.


@triton.jit
def _maximum(a: Tile, b: Tile) -> Tile:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def to_value(z: Tile, inside: Indices) -> Tile:
    """Return `z`, or zero outside the plane. `inside` is as in `LoadedRows`."""
    bits = z.to(tl.int64 if z.dtype == tl.float64 else tl.int32, bitcast=True)
    return (bits & inside).to(z.dtype, bitcast=True)


@triton.jit
def pool_values(values: Tiles, FIRST: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr) -> Pooled:
    """Pool the window that starts at `values[FIRST]`, in rows of WIDTH. Starting from zero applies ReLU."""
    best = tl.zeros_like(values[FIRST])
    winner = tl.full(best.shape, _NO_TAP, tl.int32)
    for tap in tl.static_range(SIZE * SIZE):
        value = values[FIRST + tap // SIZE * WIDTH + tap % SIZE]
        winner = tl.where((value > best) | (value != value), tap, winner)
        best = _maximum(best, value)
    return Pooled(best, winner)


@triton.jit
def to_key(z: Tile, inside: Indices, PLACE: tl.constexpr, DTYPE: tl.constexpr) -> Tile:
    """Apply ReLU, round to DTYPE, and return the key. Outside the plane it is zero."""
    bits = _maximum(z, 0.0).to(DTYPE).to(tl.float32).to(tl.uint32, bitcast=True)
    # Only a NaN exceeds this key. It then becomes this key, in whose second byte a later place counts more.
    NAN_KEY: tl.constexpr = _LOW_NAN + (PLACE << 8) + _PLACE_0 - PLACE
    return tl.minimum(bits + (_PLACE_0 - PLACE), (inside & NAN_KEY).to(tl.uint32))


@triton.jit
def pool_keys(keys: Tiles, FIRST: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr) -> Pooled:
    """As `pool_values`. It goes row by row, so that the window below can reuse the last row's maximum."""
    best = tl.full(keys[FIRST].shape, _STOPPED, tl.uint32)
    for row in tl.static_range(SIZE):
        of_row = keys[FIRST + row * WIDTH]
        for column in tl.static_range(1, SIZE):
            of_row = tl.maximum(of_row, keys[FIRST + row * WIDTH + column])
        best = tl.maximum(best, of_row)
    # For `_STOPPED` the tap is a small negative number, which as a byte is a large one.
    FIRST_PLACE: tl.constexpr = FIRST // WIDTH * SIZE + FIRST % WIDTH
    return Pooled(maximum=(best >> 8 << 8).to(tl.float32, bitcast=True), winner=_PLACE_0 - FIRST_PLACE - best)
