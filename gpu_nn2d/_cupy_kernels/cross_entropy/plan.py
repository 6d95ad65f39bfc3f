"""Plans cross-entropy, whose tiles `common/per_pixel_plan.py` chooses as for softmax.

A sum or a mean takes a second launch, of one block, which adds up a partial from each block of the first.
"""

import math
from typing import NamedTuple

from ..._backends.loss_protocol import Targets
from ..._gpu import Gpu
from ..._plan_tools import cdiv
from ..._schedule import Buffer, accumulator
from ..common.per_pixel_plan import PerPixelPlan, PixelTiling, plan_per_pixel
from ..common.reduction_plan import BlockReduction, block_reduction
from ..common.tile_plan import AlignedCopy, Staging, TileSize, aligned_copy
from ..planning import INT32_LIMIT, MAX_THREADS, WARP, Divisor, ImageBatch, Launch
from ..softmax.plan import MAX_THREAD_CHANNELS, MIN_THREAD_CHANNELS
from ..source import instantiate

_FILE = "cross_entropy/kernels.cu"
# A reduction has at most this many blocks for each SM, which is about ten waves. On an H100 the second launch
# then reads their partials in four round trips to memory.
_MAX_PARTIALS_PER_SM = 60
_NO_COPY = AlignedCopy(False, False, runs=0, run_threads=Divisor.of(1), shared_step=0, tensor_step=0)


class TargetsIntegers(NamedTuple):
    """Mirrors the end of `Targets` in cross_entropy/kernels.cu."""

    ignore_index: int
    loss_has_type_t: bool


class LabelledTiling(NamedTuple):
    """Mirrors `LabelledTiling` in cross_entropy/labelled_pixels.cuh."""

    tiling: PixelTiling
    tile_count: int
    block_tiles: int
    team_shift: int
    x_copy: AlignedCopy
    label_copy: AlignedCopy
    output_copy: AlignedCopy


class MapStrides(NamedTuple):
    """Mirrors `MapStrides` in cross_entropy/kernels.cu."""

    pixel: int
    image_gap: int
    plane_size: Divisor


class ForwardIntegers(NamedTuple):
    """Mirrors the end of `CrossEntropyForwardArgs` in cross_entropy/kernels.cu."""

    targets: TargetsIntegers
    tiles: LabelledTiling
    reduction: BlockReduction


class FinishIntegers(NamedTuple):
    """Mirrors the end of `CrossEntropyFinishArgs` in cross_entropy/kernels.cu."""

    loss_has_type_t: bool
    partial_count: int
    warp_partials: int
    reduction: BlockReduction


class BackwardIntegers(NamedTuple):
    """Mirrors the end of `CrossEntropyBackwardArgs` in cross_entropy/kernels.cu."""

    targets: TargetsIntegers
    tiles: LabelledTiling
    grad_varies: bool
    grad_strides: MapStrides


def forward(x: Buffer, targets: Targets, loss: Buffer, gpu: Gpu) -> Launch:
    plan = _plan_tiles(x, targets, None, gpu)
    max_blocks = INT32_LIMIT - 1 if loss.shape else _MAX_PARTIALS_PER_SM * gpu.sm_count
    tiles = _labelled_tiling(plan, max_blocks)
    return Launch.of(
        instantiate(_FILE, "cross_entropy_forward", x.dtype),
        grid=cdiv(tiles.tile_count, tiles.block_tiles),
        block=plan.block,
        shared_bytes=max(plan.shared_bytes, _reduction_bytes(x, plan.block)),  # It reuses the tiles' memory.
        integers=ForwardIntegers(
            targets=TargetsIntegers(targets.ignore_index, loss_has_type_t=loss.dtype is x.dtype),
            tiles=tiles,
            reduction=_whole_block(plan.block),
        ),
    )


def finish(x: Buffer, loss: Buffer, partial_count: int) -> Launch:
    return Launch.of(
        instantiate(_FILE, "cross_entropy_finish", x.dtype),
        grid=1,
        shared_bytes=_reduction_bytes(x, MAX_THREADS),
        integers=FinishIntegers(
            loss_has_type_t=loss.dtype is x.dtype,
            partial_count=partial_count,
            warp_partials=cdiv(partial_count, MAX_THREADS // WARP),
            reduction=_whole_block(MAX_THREADS),
        ),
    )


def backward(grad_output: Buffer, x: Buffer, targets: Targets, grad_input: Buffer, gpu: Gpu) -> Launch:
    plan = _plan_tiles(x, targets, grad_input, gpu)
    tiles = _labelled_tiling(plan, max_blocks=INT32_LIMIT - 1)
    grad = ImageBatch.of(grad_output if grad_output.shape else grad_output.view((1,) * 4, (0,) * 4))
    return Launch.of(
        instantiate(_FILE, "cross_entropy_backward", x.dtype),
        grid=cdiv(tiles.tile_count, tiles.block_tiles),
        block=plan.block,
        shared_bytes=plan.shared_bytes,
        integers=BackwardIntegers(
            targets=TargetsIntegers(targets.ignore_index, loss_has_type_t=grad.dtype is x.dtype),
            tiles=tiles,
            grad_varies=any(grad_output.strides),
            grad_strides=MapStrides(
                pixel=grad.pixel_stride,
                image_gap=grad.image_stride - grad.plane_size * grad.pixel_stride,
                plane_size=Divisor.of(grad.plane_size),
            ),
        ),
    )


def _plan_tiles(x: Buffer, targets: Targets, output: Buffer | None, gpu: Gpu) -> PerPixelPlan:
    return plan_per_pixel(
        (x, targets.labels),
        output,
        gpu,
        min_thread_channels=MIN_THREAD_CHANNELS,
        max_thread_channels=MAX_THREAD_CHANNELS,
        long_threads=True,
        table_bytes=x.shape[1] * accumulator(x.dtype).itemsize,  # the classes' weights
    )


def _labelled_tiling(plan: PerPixelPlan, max_blocks: int) -> LabelledTiling:
    tiling = plan.tiling
    x_copy, label_copy, output_copy = (
        _aligned_copy(tile, staging, plan.block) if tiling.staged else _NO_COPY
        for tile, staging in [
            (plan.tiles[0], tiling.first),
            (plan.tiles[1], tiling.second),
            (plan.tiles[-1], tiling.output),
        ]
    )
    return LabelledTiling(
        tiling=tiling,
        tile_count=plan.grid,
        block_tiles=cdiv(plan.grid, max_blocks),
        team_shift=tiling.team_size.bit_length() - 1,
        x_copy=x_copy,
        label_copy=label_copy,
        output_copy=output_copy,
    )


def _aligned_copy(tile: TileSize, staging: Staging, block: int) -> AlignedCopy:
    """Dense channels_last pixels move as a single run. That must be whole vectors, but a pixel need not."""
    copy, tensor = aligned_copy(tile, staging, block), tile.tensor
    if not (staging.single_run and tensor.channels_last):
        return copy
    multiple = math.gcd(math.gcd(tile.pixels, tensor.plane_size) * tensor.channels, tensor.image_stride)
    return copy._replace(applies=tensor.aligned and multiple % tensor.vector_size == 0)


def _whole_block(block: int) -> BlockReduction:
    return block_reduction(segments=1, rows=1, width=block, block=block)


def _reduction_bytes(x: Buffer, block: int) -> int:
    """Each thread brings two sums."""
    return block * 2 * accumulator(x.dtype).itemsize
