"""Batch norm's backward, once the gradient of the means has arrived.

`excite_backward.py` has the formula for `dz`, and `../../batch_norm/kernels/backward.py` those that follow.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import tiles
from ...annotations import Pointer, Tile
from ...batch_norm.kernels.activation import backward_unless_flat, is_flat
from ...batch_norm.kernels.merge_sums import ParameterGradients, store_parameter_gradients
from ...planes import sums
from ...planes.arguments import ImageStrides, PlaneDivisors, PlaneSizes, TableSizes
from ...planes.memory import load_strided_tile, load_tile, per_element, store_tile
from ...planes.strip import Planes, PlaneStrip, locate_strip, locate_tile
from .excite_backward import PlaneSums
from .factors import ANY_ALIGNMENT, NormTensors, load_norm_factors, load_per_plane


@triton.jit
def channel_sums_kernel(
    plane_sums: Pointer,
    grad_means: Pointer,
    stats: Pointer,
    channel_means: Pointer,
    grad_weight: Pointer,
    grad_bias: Pointer,
    inverse_plane_size: tl.float64,
    sizes: TableSizes,
    TILE: tl.constexpr,
) -> None:
    """A program reads the plane sums of a few channels once, and adds them up over the images.

    It writes whichever are given of the parameters' gradients and `channel_means[2, C]`, which are the means
    of `dz` and of `dz * xhat`. Without `grad_means`, that gradient is zero.
    """
    channels = sums.locate_columns(sizes, TILE)
    channel, channel_count, exists = channels.number, channels.column_count, channels.exists
    invstd = tl.load(stats + channel_count + channel, exists, other=0.0)
    # This count covers all processes, so that their `channel_means` add up to those of the joined batch.
    count = tl.load(stats + 2 * channel_count + channel, exists, other=1.0)

    dz = tiles.zeros(plane_sums, TILE.columns, TILE.rows)
    dz_centred = dz
    for first_image in range(0, channels.row_count, TILE.rows):
        images = sums.locate_rows(channels, first_image, TILE)
        loaded = PlaneSums(*sums.load_rows(plane_sums, channels, images, FIELDS=4))
        dz += loaded.gated
        dz_centred += loaded.gated_centred
        if grad_means is not None:
            (dmeans,) = sums.load_rows(grad_means, channels, images, FIELDS=1)
            dmeans *= tl.full((), inverse_plane_size, dz.dtype)
            dz += dmeans * loaded.u
            dz_centred += dmeans * loaded.u_centred

    gradients = ParameterGradients(weight=tl.sum(dz_centred, 1) * invstd, bias=tl.sum(dz, 1))
    store_parameter_gradients(grad_weight, grad_bias, gradients, channel=channel, mask=exists)
    if channel_means is not None:
        tl.store(channel_means + channel, gradients.bias / count, exists)
        tl.store(channel_means + channel_count + channel, gradients.weight / count, exists)


class _GradientTensors(NamedTuple):
    plane_factors: Pointer
    grad_means: Pointer
    channel_means: Pointer


class _GradientFactors(NamedTuple):
    """With u as in `excite_backward.py`:

    grad_input = (dv * of_dv + from_means) * u + (centred * of_centred + constant)
    """

    mean: Tile
    scale: Tile
    shift: Tile
    of_dv: Tile
    from_means: Tile
    of_centred: Tile
    constant: Tile


@triton.jit
def _load_gradient_factors(
    norm: NormTensors, tensors: _GradientTensors, strip: PlaneStrip, planes: Planes
) -> _GradientFactors:
    mean, scale, shift = load_norm_factors(norm, strip, planes)
    zeros = tl.zeros_like(mean)
    of_dv, from_means, of_centred, constant = zeros, zeros, zeros, zeros
    if tensors.plane_factors is not None:
        of_dv = load_per_plane(tensors.plane_factors, planes) * scale
    if tensors.grad_means is not None:
        from_means = (
            load_per_plane(tensors.grad_means, planes) * scale * (1 / strip.plane_size.to(mean.dtype))
        )
    if tensors.channel_means is not None:
        invstd = tl.load(norm.stats + strip.channel_count + planes.channel)
        constant = -tl.load(tensors.channel_means + planes.channel) * scale
        of_centred = -tl.load(tensors.channel_means + strip.channel_count + planes.channel) * invstd * scale
    return _GradientFactors(mean, scale, shift, of_dv, from_means, of_centred, constant)


@triton.jit(do_not_specialize_on_alignment=ANY_ALIGNMENT)
def gradient_kernel(
    grad_v: Pointer,
    x: Pointer,
    grad_input: Pointer,
    stats: Pointer,
    weight: Pointer,
    bias: Pointer,
    plane_factors: Pointer,
    grad_means: Pointer,
    channel_means: Pointer,
    grad_strides: ImageStrides,
    slope: tl.float64,
    ACTIVATION: tl.constexpr,
    sizes: PlaneSizes,
    divisors: PlaneDivisors,
    TILE: tl.constexpr,
) -> None:
    """A program reads its strip once, and writes `grad_input`. It starts from the end, which is in L2.

    An absent `grad_v` or `grad_means` is zero. `channel_means` is given in training, where the statistics
    depend on x. ACTIVATION is the one that comes first.
    """
    strip = locate_strip(sizes, divisors, TILE, REVERSE=True)
    norm, tensors = (
        NormTensors(stats, weight, bias),
        _GradientTensors(plane_factors, grad_means, channel_means),
    )
    own = _load_gradient_factors(norm, tensors, strip, strip.planes)
    following = _load_gradient_factors(norm, tensors, strip, strip.next_planes)

    for iteration in range(strip.tile_count):
        at = locate_tile(strip, strip.tile_count - 1 - iteration, TILE)
        factors = _GradientFactors(*per_element(own, following, at, SELECT=TILE.padded))
        centred = load_tile(x, at, TILE) - factors.mean
        if grad_v is None:
            grad = factors.from_means.broadcast_to(centred.shape)
        else:
            grad = (
                load_strided_tile(grad_v, grad_strides, strip, at, TILE) * factors.of_dv + factors.from_means
            )
        z = centred * factors.scale + factors.shift
        grad = tl.where(is_flat(z, ACTIVATION), 0.0, backward_unless_flat(grad, z, slope, ACTIVATION))
        if channel_means is not None:
            grad += centred * factors.of_centred + factors.constant
        store_tile(grad_input, at, grad, TILE)
