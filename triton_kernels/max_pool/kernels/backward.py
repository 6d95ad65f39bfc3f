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
from .addressing import locate_corner
from .memory import load_rows, store_rows
from .region import Patches, locate_patches, locate_region, spread, sum_by_channel


@triton.jit
def _load_windows(
    pointer: Pointer, patches: Patches, geometry: Geometry, TILE: tl.constexpr, ACCESS: tl.constexpr
) -> Tiles:
    """Load a value for each window that covers an input of the patch."""
    corner = locate_corner(patches, geometry, ACCESS)
    STOP: tl.constexpr = ACCESS.rows + ACCESS.halo_after
    return load_rows(pointer, corner, FIRST=-ACCESS.halo_before, STOP=STOP, TILE=TILE, ACCESS=ACCESS).elements


@triton.jit
def _gather(grads: Tiles, won: Tiles, ROW: tl.constexpr, COLUMN: tl.constexpr, TILE: tl.constexpr) -> Tile:
    """Return `dz` of the input at this position of the patch. `won` has the windows' winners."""
    SIZE: tl.constexpr = TILE.size
    WIDTH: tl.constexpr = TILE.overhang + TILE.columns + TILE.padding
    # The input's distance from the first tap of the first window that was loaded.
    DOWN: tl.constexpr = ROW + TILE.padding + 2 * TILE.overhang
    ACROSS: tl.constexpr = COLUMN + TILE.padding + 2 * TILE.overhang
    dz = tl.zeros_like(grads[0])
    for tap_row in tl.static_range(DOWN % 2, SIZE, 2):
        for tap_column in tl.static_range(ACROSS % 2, SIZE, 2):
            winner = won[(DOWN - tap_row) // 2 * WIDTH + (ACROSS - tap_column) // 2]
            grad = grads[(DOWN - tap_row) // 2 * WIDTH + (ACROSS - tap_column) // 2]
            term = tl.where(winner == tap_row * SIZE + tap_column, grad, 0.0)
            # The compiler may not drop an addition of zero, so the first term replaces the zero.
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
    X_ACCESS: tl.constexpr,
    Y_ACCESS: tl.constexpr,
    GRAD_ACCESS: tl.constexpr,
) -> None:
    """A program reads its patches once, and their halos from cache. It writes `grad_input`, if that is given.

    `x` comes with one of these two, and is None without them:

    - `partials`, in a first sweep. The program writes one for each of its channels, in the layout that batch
      norm's `merge_sums_kernel` reads.
    - `means`, in training's second sweep. They are `mean(dz)` and `mean(dz * xhat)`, as `[2, C]`. The loop
      then starts from the last tile, which the first sweep has left in L2.
    """
    region = locate_region(sizes, divisors, TILE)
    channel, channel_count = region.channels.number, region.channel_count
    invstd = tl.load(stats + channel_count + channel)
    factors = load_factors(weight, None, channel, mean=tl.load(stats + channel), invstd=invstd)
    mean, scale = spread(factors.mean, TILE), spread(factors.scale, TILE)
    if means is not None:
        mean_dz = spread(tl.load(means + channel), TILE)
        projection = spread(tl.load(means + channel_count + channel) * invstd, TILE)
    HEIGHT: tl.constexpr = X_ACCESS.rows
    WIDTH: tl.constexpr = X_ACCESS.columns

    dz_total = tiles.zeros(stats, TILE.threads, TILE.channel_vector)
    dz_centred_total = dz_total
    for iteration in range(region.tile_count):
        tile_index = iteration if means is None else region.tile_count - 1 - iteration
        patches = locate_patches(region, tile_index, TILE)
        grads = _load_windows(grad_output, patches, grad_geometry, TILE, GRAD_ACCESS)
        won = _load_windows(winners, patches, y_geometry, TILE, Y_ACCESS)
        in_x = locate_corner(patches, x_geometry, X_ACCESS)
        if x is not None:
            inputs = load_rows(x, in_x, FIRST=0, STOP=HEIGHT, TILE=TILE, ACCESS=X_ACCESS).elements
        grads = [tiles.to_accumulator(grad) for grad in grads]

        results = ()
        for i in tl.static_range(HEIGHT * WIDTH):
            dz = _gather(grads, won, ROW=i // WIDTH, COLUMN=i % WIDTH, TILE=TILE)
            if x is not None:
                centred = tiles.to_accumulator(inputs[i]) - mean
            if partials is not None:  # Nothing outside the plane has won a window, so its dz is zero.
                dz_total += dz
                dz_centred_total += dz * centred
            if means is not None:
                dz = dz - mean_dz - centred * projection
            results += (dz * scale,)
        if grad_input is not None:
            store_rows(grad_input, in_x, results, FIRST=0, TILE=TILE, ACCESS=X_ACCESS)

    if partials is not None:
        own, mask = partials + region.partial_index * channel_count + channel, region.channels.mask
        tl.store(own, sum_by_channel(dz_total, TILE), mask)
        tl.store(own + region.partial_count * channel_count, sum_by_channel(dz_centred_total, TILE), mask)
