"""The kernel that writes y."""

import triton
import triton.language as tl

from ... import tiles, unspecialized
from ...annotations import Fields, Float, Int, Pointer, Tiles
from ...batch_norm.kernels.activation import activate
from ...batch_norm.kernels.statistics import inverse_std, statistics_of
from ...planes import sums
from ...planes.arguments import ImageStrides, PlaneDivisors, PlaneSizes
from ...planes.bit_mask import store_bits
from ...planes.memory import finish_load, load_tile, per_element, start_load, store_strided_tile
from ...planes.moments import plane_moments
from ...planes.strip import Planes, locate_strip, locate_tile
from .factors import ANY_ALIGNMENT, Parameters, PlaneFactors, load_per_group, plane_factors
from .groups import GroupSizes, decode_grouping, statistics_of_group, store_stats
from .partials import groups_of_strip, merge_moments, per_plane


@triton.jit
def _load_running(running_mean: Pointer, running_var: Pointer, eps: Float, planes: Planes) -> Tiles:
    """Return the mean and the inverse standard deviation."""
    mean = tiles.to_accumulator(tl.load(running_mean + planes.channel))
    return mean, inverse_std(tiles.to_accumulator(tl.load(running_var + planes.channel)), eps)


@triton.jit(do_not_specialize_on_alignment=ANY_ALIGNMENT)
def group_normalize_kernel(
    x: Pointer,
    residual: Pointer,
    y: Pointer,
    relu_mask: Pointer,
    stats: Pointer,
    partials: Pointer,
    image_moments: Pointer,
    running_mean: Pointer,
    running_var: Pointer,
    weight: Pointer,
    bias: Pointer,
    slopes: Pointer,
    slope_stride: Int,
    y_strides: ImageStrides,
    residual_strides: ImageStrides,
    eps: tl.float64,
    slope: tl.float64,
    ACTIVATION: tl.constexpr,
    ACTIVATION_FIRST: tl.constexpr,
    group_sizes: GroupSizes,
    group_size: Fields,
    GROUPS: tl.constexpr,
    MERGE_TILE: tl.constexpr,
    members: Fields,
    sizes: PlaneSizes,
    divisors: PlaneDivisors,
    TILE: tl.constexpr,
) -> None:
    """A program reads and writes its strip once. It starts from the end, which is still in cache.

    Its statistics come from one of four places. With the first three, it also writes `stats`, if given.

    - With GROUPS, the strip holds whole groups, and the program first reads it once more to take them. An
      instance norm that updates its running averages also keeps them, in `image_moments[3, plane]`.
    - The `partials` of a first sweep, which every program merges for its own groups.
    - The running averages, in evaluation.
    - `stats`.
    """
    grouping = decode_grouping(group_sizes, group_size, TILE)
    strip = locate_strip(
        sizes, divisors, TILE, REVERSE=False, width=grouping.strip_planes if GROUPS else None
    )
    if GROUPS:
        moments = plane_moments(x, strip, TILE)
        mean, invstd = statistics_of_group(moments, eps, strip, grouping, TILE, GROUPS)
        next_mean, next_invstd = mean, invstd  # Such a strip is never padded.
    elif partials is not None:
        groups = groups_of_strip(strip, grouping, MERGE_TILE)
        decoded_members = unspecialized.decode_divisor(members, TILE.int64_offsets)
        merged = statistics_of(merge_moments(partials, groups, decoded_members, MERGE_TILE), eps)
        mean, invstd = per_plane((merged.mean, merged.invstd), strip, strip.planes, grouping)
        next_mean, next_invstd = per_plane((merged.mean, merged.invstd), strip, strip.next_planes, grouping)
    elif running_mean is not None:
        mean, invstd = _load_running(running_mean, running_var, eps, strip.planes)
        next_mean, next_invstd = _load_running(running_mean, running_var, eps, strip.next_planes)
    else:
        mean, invstd = load_per_group(stats, strip.planes, grouping)
        next_mean, next_invstd = load_per_group(stats, strip.next_planes, grouping)
    parameters = Parameters(weight, bias, slopes, slope_stride)
    own = plane_factors(parameters, strip.planes, mean, invstd)
    following = plane_factors(parameters, strip.next_planes, next_mean, next_invstd)

    for index in range(strip.tile_count - 1, -1, -1):
        at = locate_tile(strip, index, TILE)
        factors = PlaneFactors(*per_element(own, following, at, SELECT=TILE.padded))
        slope_of_tile = slope if slopes is None else factors.slope
        if residual is not None:
            addend = start_load(residual, residual_strides, strip, at, TILE)
        z = (load_tile(x, at, TILE) - factors.mean) * factors.scale + factors.shift
        v = activate(z, slope_of_tile, ACTIVATION) if ACTIVATION_FIRST else z
        if residual is not None:
            v += finish_load(addend, TILE)
        result = v if ACTIVATION_FIRST else activate(v, slope_of_tile, ACTIVATION)
        store_strided_tile(y, y_strides, strip, at, result, TILE)
        if relu_mask is not None:
            store_bits(relu_mask, strip, at, ~(v <= 0), TILE)  # Unlike `v > 0`, this lets NaN through.

    # With no store between the two sweeps, the compiler loads a strip of one tile only once.
    if stats is not None and (GROUPS > 0 or partials is not None or running_mean is not None):
        store_stats(stats, mean, invstd, strip, grouping)
    if image_moments is not None:
        sums.store_sums(image_moments, strip, moments)
