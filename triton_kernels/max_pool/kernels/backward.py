"""The kernel that reads the output's gradient.

`dz`, the gradient of the norm's own result, is a gather: each input adds up `grad_output` over the windows
that it has won, of which there are at most four. It is never stored. The rest is batch norm's backward, whose
formulas are in `../../batch_norm/kernels/backward.py`.
"""

import triton
import triton.language as tl

from ... import tiles
from ...annotations import Pointer, Tile, Tiles
from ...batch_norm.kernels.factors import load_factors
from ..arguments import Geometry, PatchDivisors, PatchSizes
from .memory import load_patch, locate_corner, store_patch
from .region import locate_patches, locate_region, spread, sum_by_channel


@triton.jit
def _gather(
    grads: Tiles, winners: Tiles, ROW: tl.constexpr, COLUMN: tl.constexpr, TILE: tl.constexpr
) -> Tile:
    """Return `dz` of the input at this position of the patch."""
    SIZE: tl.constexpr = TILE.size
    WIDTH: tl.constexpr = TILE.overhang + TILE.columns + TILE.padding
    # The input's distance from the first tap of the first window that was loaded.
    DOWN: tl.constexpr = ROW + TILE.padding + 2 * TILE.overhang
    ACROSS: tl.constexpr = COLUMN + TILE.padding + 2 * TILE.overhang
    dz = tl.zeros_like(grads[0])
    for tap_row in tl.static_range(DOWN % 2, SIZE, 2):
        for tap_column in tl.static_range(ACROSS % 2, SIZE, 2):
            winner = winners[(DOWN - tap_row) // 2 * WIDTH + (ACROSS - tap_column) // 2]
            grad = grads[(DOWN - tap_row) // 2 * WIDTH + (ACROSS - tap_column) // 2]
            term = tl.where(winner == tap_row * SIZE + tap_column, grad, 0.0)
            dz = term if tap_row < 2 and tap_column < 2 else dz + term
    return dz


@triton.jit(do_not_specialize_on_alignment=["weight"])
def gradient_kernel(
    grad_output: Pointer,
    winners: Pointer,
    x: Pointer,
    stats: Pointer,
    weight: Pointer,
    means: Pointer,
    grad_input: Pointer,
    partials: Pointer,
    sizes: PatchSizes,
    divisors: PatchDivisors,
    x_geometry: Geometry,
    y_geometry: Geometry,
    grad_geometry: Geometry,
    TILE: tl.constexpr,
    X: tl.constexpr,
    Y: tl.constexpr,
    GRAD: tl.constexpr,
) -> None:
    """A program reads its patches once, and their halos of windows from cache."""
    region = locate_region(sizes, divisors, TILE)
    channel, channel_count = region.channels.number, region.channel_count
    invstd = tl.load(stats + channel_count + channel)
    factors = load_factors(weight, None, channel, tl.load(stats + channel), invstd)
    mean, scale = spread(factors.mean, TILE), spread(factors.scale, TILE)
    if means is not None:
        mean_dz = spread(tl.load(means + channel), TILE)
        projection = spread(tl.load(means + channel_count + channel) * invstd, TILE)
    COLUMNS: tl.constexpr = 2 * TILE.columns
    INPUTS: tl.constexpr = 2 * TILE.rows * COLUMNS

    dz_total = tiles.zeros(stats, TILE.threads, TILE.channel_vector)
    dz_centred_total = dz_total
    for iteration in range(region.tile_count):
        patches = locate_patches(
            region, iteration if means is None else region.tile_count - 1 - iteration, TILE
        )
        corner = locate_corner(patches, x_geometry, 2, TILE, X)
        grads, _ = load_patch(
            grad_output,
            locate_corner(patches, grad_geometry, 1, TILE, GRAD),
            1,
            TILE.overhang,
            TILE.padding,
            TILE,
            GRAD,
        )
        won, _ = load_patch(
            winners, locate_corner(patches, y_geometry, 1, TILE, Y), 1, TILE.overhang, TILE.padding, TILE, Y
        )
        if x is not None:
            inputs, _ = load_patch(x, corner, 2, 0, 0, TILE, X)
        grads = [tiles.to_accumulator(grad) for grad in grads]

        results = ()
        for i in tl.static_range(INPUTS):
            dz = _gather(grads, won, i // COLUMNS, i % COLUMNS, TILE)
            if x is not None:
                centred = tiles.to_accumulator(inputs[i]) - mean
            if partials is not None:
                dz_total += dz
                dz_centred_total += dz * centred
            if means is not None:
                dz = dz - mean_dz - centred * projection
            results += (dz * scale,)
        if grad_input is not None:
            store_patch(grad_input, corner, results, 2, TILE, X)

    if partials is not None:
        own = partials + region.partial_index * channel_count + channel
        tl.store(own, sum_by_channel(dz_total, TILE), region.channels.mask)
        tl.store(
            own + region.partial_count * channel_count,
            sum_by_channel(dz_centred_total, TILE),
            region.channels.mask,
        )
