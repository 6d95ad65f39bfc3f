"""The kernel that writes `max_pool(relu((x - mean) * scale + shift))`, and the winners.

The winner is stock's. Taps are compared after ReLU and after rounding to the output's dtype. The first
maximum in row-major order wins, but a NaN beats every number, and the last NaN wins. Where the maximum is
zero, ReLU stops the gradient, and the winner is `NO_WINNER`. Padding counts as zero, so it never wins.
"""

import triton
import triton.language as tl

from ... import tiles
from ...annotations import Float, Mask, Pointer, Tile, Tiles
from ...batch_norm.kernels.factors import Factors, load_factors
from ...batch_norm.kernels.statistics import inverse_std
from ..arguments import Geometry, PatchDivisors, PatchSizes
from .memory import load_patch, locate_corner, store_patch
from .region import Region, locate_patches, locate_region, spread

NO_WINNER = tl.constexpr(255)

# These may be slices of one flat buffer. Their alignment gains nothing, so it must not select a variant.
_ANY_ALIGNMENT = ["weight", "bias", "running_mean", "running_var"]


@triton.jit
def _maximum(a: Tile, b: Tile) -> Tile:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _pool_values(z: Tiles, FIRST: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr) -> Tiles:
    """Return the maximum and the winner of the window that starts at `z[FIRST]`, in rows of WIDTH."""
    best = tl.zeros_like(z[FIRST])
    winner = tl.full(best.shape, NO_WINNER, tl.int32)
    for tap in tl.static_range(SIZE * SIZE):
        value = z[FIRST + tap // SIZE * WIDTH + tap % SIZE]
        winner = tl.where((value > best) | (value != value), tap, winner)
        best = _maximum(best, value)
    return best, winner


@triton.jit
def _to_key(z: Tile, inside: Mask, PLACE: tl.constexpr, DTYPE: tl.constexpr) -> Tile:
    QUIET_NAN: tl.constexpr = 0x7FC0 if DTYPE.is_bf16() else 0x7E00
    bits = tl.abs(_maximum(z, 0.0)).to(DTYPE).to(tl.uint16, bitcast=True).to(tl.int32)
    nan_key = tl.where(inside, QUIET_NAN << 16 | PLACE << 8 | 255 - PLACE, 0)
    return tl.minimum(bits << 16 | 0xFF00 | 255 - PLACE, nan_key)


@triton.jit
def _pool_keys(
    keys: Tiles, FIRST: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, DTYPE: tl.constexpr
) -> Tiles:
    FIRST_PLACE: tl.constexpr = FIRST // WIDTH * SIZE + FIRST % WIDTH
    best = keys[FIRST]
    for tap in tl.static_range(1, SIZE * SIZE):
        best = tl.maximum(best, keys[FIRST + tap // SIZE * WIDTH + tap % SIZE])
    winner = tl.where(best < 1 << 16, NO_WINNER, 255 - FIRST_PLACE - best)
    return (best >> 16).to(tl.uint16).to(DTYPE, bitcast=True), winner


@triton.jit
def _channel_factors(
    stats: Pointer,
    weight: Pointer,
    bias: Pointer,
    running_mean: Pointer,
    running_var: Pointer,
    eps: Float,
    region: Region,
) -> Factors:
    channel, count = region.channels.number, region.channel_count
    if running_mean is None:
        mean, invstd = tl.load(stats + channel), tl.load(stats + count + channel)
    else:
        mean = tiles.to_accumulator(tl.load(running_mean + channel))
        invstd = inverse_std(tiles.to_accumulator(tl.load(running_var + channel)), eps)
    factors = load_factors(weight, bias, channel, mean, invstd)
    if running_mean is not None and stats is not None:
        if region.partial_index == 0:
            tl.store(stats + channel, mean, region.channels.mask)
            tl.store(stats + count + channel, invstd, region.channels.mask)
            tl.store(stats + count + count + channel, tl.zeros_like(mean), region.channels.mask)
    return factors


@triton.jit(do_not_specialize_on_alignment=_ANY_ALIGNMENT)
def forward_kernel(
    x: Pointer,
    y: Pointer,
    winners: Pointer,
    stats: Pointer,
    weight: Pointer,
    bias: Pointer,
    running_mean: Pointer,
    running_var: Pointer,
    eps: tl.float64,
    sizes: PatchSizes,
    divisors: PatchDivisors,
    x_geometry: Geometry,
    y_geometry: Geometry,
    TILE: tl.constexpr,
    X: tl.constexpr,
    Y: tl.constexpr,
) -> None:
    """A program reads its patches of x once, and their halos from cache. It writes y, and any `winners`.

    In training the statistics come from `stats`. In evaluation they are the running averages, and the first
    program of each channel copies them to `stats`, if backward will need them.
    """
    region = locate_region(sizes, divisors, TILE)
    factors = _channel_factors(stats, weight, bias, running_mean, running_var, eps, region)
    mean, scale, shift = [spread(factor, TILE) for factor in factors]
    DTYPE: tl.constexpr = y.dtype.element_ty
    USES_KEYS: tl.constexpr = winners is not None and DTYPE.primitive_bitwidth == 16
    WIDTH: tl.constexpr = TILE.padding + 2 * TILE.columns + TILE.overhang
    WINDOWS: tl.constexpr = TILE.rows * TILE.columns

    for tile_index in range(region.tile_count):
        patches = locate_patches(region, tile_index, TILE)
        values, inside = load_patch(
            x, locate_corner(patches, x_geometry, 2, TILE, X), 2, TILE.padding, TILE.overhang, TILE, X
        )
        taps = ()
        for i in tl.static_range(len(values)):
            z = (tiles.to_accumulator(values[i]) - mean) * scale + shift
            if USES_KEYS:
                taps += (_to_key(z, inside[i], i // WIDTH * TILE.size + i % WIDTH, DTYPE),)
            else:
                taps += (tl.where(inside[i], z, 0.0),)
        maxima, won = (), ()
        for i in tl.static_range(WINDOWS):
            if USES_KEYS:
                maximum, winner = _pool_keys(
                    taps, 2 * (i // TILE.columns * WIDTH + i % TILE.columns), WIDTH, TILE.size, DTYPE
                )
            else:
                maximum, winner = _pool_values(
                    taps, 2 * (i // TILE.columns * WIDTH + i % TILE.columns), WIDTH, TILE.size
                )
            maxima += (maximum,)
            won += (winner,)
        corner = locate_corner(patches, y_geometry, 1, TILE, Y)
        store_patch(y, corner, maxima, 1, TILE, Y)
        if winners is not None:
            store_patch(winners, corner, won, 1, TILE, Y)
