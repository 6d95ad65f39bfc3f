"""The kernel that writes `y = max_pool(relu((x - mean) * scale + shift))`, and the winners."""

import triton
import triton.language as tl

from ... import tiles
from ...annotations import Float, Pointer, Tiles
from ...batch_norm.kernels.factors import Factors, load_factors
from ...batch_norm.kernels.statistics import inverse_std
from ..arguments import Geometry, PatchDivisors, PatchSizes
from .addressing import locate_corner
from .memory import LoadedRows, load_rows, store_rows
from .region import Region, locate_patches, locate_region, spread
from .winners import pool_keys, pool_values, to_key, to_value

# These may be slices of one flat buffer. Their alignment gains nothing, so it must not select a variant.
_ANY_ALIGNMENT = ["weight", "bias", "running_mean", "running_var"]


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
    """Load the factors of the region's channels. `forward_kernel` says where the statistics come from."""
    channel, channel_count = region.channels.number, region.channel_count
    if running_mean is None:
        mean, invstd = tl.load(stats + channel), tl.load(stats + channel_count + channel)
    else:
        mean = tiles.to_accumulator(tl.load(running_mean + channel))
        invstd = inverse_std(tiles.to_accumulator(tl.load(running_var + channel)), eps)
    mean, scale, shift = load_factors(weight, bias, channel, mean, invstd)
    if running_mean is not None and stats is not None:
        if region.partial_index == 0:
            mask = region.channels.mask
            tl.store(stats + channel, mean, mask)
            tl.store(stats + channel_count + channel, invstd, mask)
            tl.store(stats + channel_count + channel_count + channel, tl.zeros_like(mean), mask)
    # Adding zero turns a bias of -0 into +0. Triton's interpreter might let -0 through ReLU, and into a key.
    return Factors(mean, scale, shift + 0.0)


@triton.jit
def _add_taps(
    taps: Tiles, x: LoadedRows, factors: Factors, KEY_DTYPE: tl.constexpr, TILE: tl.constexpr
) -> Tiles:
    """Normalise a patch's next rows, and append them to `taps`: as keys, or without KEY_DTYPE as values."""
    WIDTH: tl.constexpr = TILE.padding + 2 * TILE.columns + TILE.overhang
    for i in tl.static_range(len(x.elements)):
        z = (tiles.to_accumulator(x.elements[i]) - factors.mean) * factors.scale + factors.shift
        if KEY_DTYPE is None:
            taps += (to_value(z, x.inside[i]),)
        else:
            taps += (to_key(z, x.inside[i], len(taps) // WIDTH * TILE.size + len(taps) % WIDTH, KEY_DTYPE),)
    return taps


@triton.jit
def _pool_rows(taps: Tiles, FIRST: tl.constexpr, STOP: tl.constexpr, TILE: tl.constexpr) -> Tiles:
    """Return a tuple of the maxima of these rows of a patch's windows, and one of their winners."""
    WIDTH: tl.constexpr = TILE.padding + 2 * TILE.columns + TILE.overhang
    COLUMNS: tl.constexpr = TILE.columns
    maxima, winners = (), ()
    for row in tl.static_range(FIRST, STOP):
        for column in tl.static_range(COLUMNS):
            if taps[0].dtype.is_floating():
                pooled = pool_values(taps, FIRST=2 * (row * WIDTH + column), WIDTH=WIDTH, SIZE=TILE.size)
            else:
                pooled = pool_keys(taps, FIRST=2 * (row * WIDTH + column), WIDTH=WIDTH, SIZE=TILE.size)
            maxima += (pooled.maximum,)
            winners += (pooled.winner,)
    return maxima, winners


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
    X_ACCESS: tl.constexpr,
    Y_ACCESS: tl.constexpr,
) -> None:
    """A program reads its patches of x once, and their halos from cache. It writes y, and any `winners`.

    In training the statistics come from `stats`. In evaluation they are the running averages, and the first
    program of each channel copies them to `stats`, if backward will need them.
    """
    region = locate_region(sizes, divisors, TILE)
    per_channel = _channel_factors(stats, weight, bias, running_mean, running_var, eps, region)
    factors = Factors(*[spread(factor, TILE) for factor in per_channel])
    # Rounding keeps the order of values. So where no winner is needed, it is enough to round the maximum.
    ROUNDS_TAPS: tl.constexpr = winners is not None and y.dtype.element_ty.primitive_bitwidth == 16
    ROWS: tl.constexpr = TILE.rows
    STEP: tl.constexpr = TILE.rows_per_step

    for tile_index in range(region.tile_count):
        patches = locate_patches(region, tile_index, TILE)
        in_x = locate_corner(patches, x_geometry, X_ACCESS)
        in_y = locate_corner(patches, y_geometry, Y_ACCESS)
        # A large patch goes in steps. Given all its loads at once, ptxas would delay some to save registers.
        taps = ()
        for row in tl.static_range(0, ROWS, STEP):
            inputs = load_rows(
                x,
                in_x,
                FIRST=-TILE.padding if row == 0 else 2 * row + TILE.overhang,
                STOP=2 * (row + STEP) + TILE.overhang,
                TILE=TILE,
                ACCESS=X_ACCESS,
            )
            taps = _add_taps(taps, inputs, factors, y.dtype.element_ty if ROUNDS_TAPS else None, TILE)
            maxima, won = _pool_rows(taps, FIRST=row, STOP=row + STEP, TILE=TILE)
            store_rows(y, in_y, maxima, FIRST=row, TILE=TILE, ACCESS=Y_ACCESS)
            if winners is not None:
                store_rows(winners, in_y, won, FIRST=row, TILE=TILE, ACCESS=Y_ACCESS)
