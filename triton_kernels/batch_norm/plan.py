"""Chooses the launches of forward and backward. The table leaves `_kernel` off the kernels' names.

    forward
      evaluation                      normalize
      training, single-launch layer   single_launch_forward
      training                        moments, [merge_moments], normalize
      training, across processes      moments, [merge_moments], all-gather, finish_moments, normalize

    backward
      no sums needed                  gradient
      single-launch layer             single_launch_backward
      training                        gradient (sums), [merge_sums], gradient (grad_input)
      training, across processes      gradient (sums), merge_sums, all-reduce, gradient (grad_input)
      training, without grad_input    gradient (sums), merge_sums, and across processes an all-reduce
      evaluation                      gradient (sums and grad_input), merge_sums

"Across processes" is SyncBatchNorm. Training reads its input twice: a first sweep sums each channel, and a
second applies the result. The first leaves several partials of each channel (see `tiling.py`). If they are
few, every program of the second sweep merges those of its own channels. Otherwise the launch in brackets runs
first, and reduces them to few. "Few" is the second sweep's `StripTile.max_partials`, from 8 to 128. For
bfloat16 `[64, 64, 56, 56]` on an H100:

    NCHW            moments leaves 7 partials, and normalize can take 128: two launches
    channels_last   moments leaves 523, and normalize can take 32: merge_moments leaves 5, so three launches

`single_launch_tiling` decides which layers are single-launch. It is not asked across processes, nor in
forward with a cumulative average (`momentum=None`). Backward needs sums for the parameters' gradients and, in
training, for `grad_input`.
"""

from typing import Any, NamedTuple

from ..._gpu import Gpu
from ..._plan_tools import cdiv, round_up
from .. import unspecialized
from ..division import Divisor
from ..matrix import PIXELS, VECTOR, Access, PixelMatrix
from ..planning import Launch, needs_int64, register_limit
from . import kernels
from .arguments import MergeSizes, MergeTile, StripDivisors, StripSizes
from .tiling import (
    GRADIENT_LOOP,
    GRADIENT_SUMS_LOOP,
    MOMENTS_LOOP,
    NORMALIZE_LOOP,
    Tiling,
    single_launch_tiling,
    split_tiling,
)
from .views import PADDED_COLUMN_MAJOR, PADDED_ROW_MAJOR, ROW_MAJOR, Layouts

# The tile that merges partials: a 32-byte sector of channels, and eight partials for each thread.
_MERGE_CHANNELS, _MERGE_PARTIALS_PER_WARP, _MERGE_WARPS = 8, 32, 4
# For a program that alone merges all that a sweep left. That can be over 1,000, and it waits for each tile.
FINISH_WARPS = 8


class Merge(NamedTuple):
    launch: Launch
    merged_count: int  # the partials of each channel that it leaves


class Reduction(NamedTuple):
    """A sweep that writes partials, and the launch that merges them if they are too many."""

    launch: Launch
    partial_count: int  # of each channel
    merge: Merge | None = None

    @property
    def final_count(self) -> int:
        return self.merge.merged_count if self.merge else self.partial_count


class ForwardPlan(NamedTuple):
    """Either `single_launch`, or `normalize` with any `moments` before it."""

    can_write_mask: bool  # If not, backward has to keep the output in place of the ReLU mask.
    single_launch: Launch | None = None
    moments: Reduction | None = None
    normalize: Launch | None = None


class BackwardPlan(NamedTuple):
    """Either `single_launch`, or those of the others that are given, in this order."""

    single_launch: Launch | None = None
    sums: Reduction | None = None
    finish_sums: Launch | None = None  # merges all the partials, where `gradient` cannot do so
    gradient: Launch | None = None


def plan_forward(
    layouts: Layouts,
    gpu: Gpu,
    *,
    tensor_count: int,
    training: bool,
    cumulative_average: bool,
    across_processes: bool,
) -> ForwardPlan:
    """`tensor_count` is how many tensors of x's size forward reads or writes."""
    # A cumulative average reads the batch counter in many programs, so an earlier launch must increment it.
    if training and not cumulative_average and not across_processes:
        if tiling := single_launch_tiling(layouts, gpu, tensor_count=tensor_count):
            launch = _strip_launch(kernels.single_launch_forward_kernel, tiling)
            return ForwardPlan(can_write_mask=tiling.vectorized, single_launch=launch)

    output = split_tiling(layouts, NORMALIZE_LOOP, gpu)
    if not training or across_processes:  # The statistics are ready by then.
        return ForwardPlan(
            can_write_mask=output.vectorized, normalize=_strip_launch(kernels.normalize_kernel, output)
        )

    moments = plan_moments(layouts, gpu, max_partials=output.tile.max_partials)
    normalize = _strip_launch(kernels.normalize_kernel, output, partial_count=moments.final_count)
    return ForwardPlan(can_write_mask=output.vectorized, moments=moments, normalize=normalize)


def plan_moments(layouts: Layouts, gpu: Gpu, *, max_partials: int | None) -> Reduction:
    """Plan forward's first sweep, so that it leaves at most `max_partials` of each channel, or any number."""
    summing = split_tiling(layouts.only_x(), MOMENTS_LOOP, gpu)
    return Reduction(
        _strip_launch(kernels.moments_kernel, summing, partial_count=summing.partial_count),
        summing.partial_count,
        _merge_if_needed(kernels.merge_moments_kernel, summing, max_partials) if max_partials else None,
    )


def plan_backward(
    layouts: Layouts,
    gpu: Gpu,
    *,
    tensor_count: int,
    training: bool,
    needs_sums: bool,
    sums_slopes: bool,
    two_sweeps: bool,
    reads_residual: bool,
    writes_grad_residual: bool,
    across_processes: bool,
) -> BackwardPlan:
    """`two_sweeps` says that `grad_input` is wanted and depends on the sums, as it does in training."""
    # A third input takes registers, and so does writing grad_input while summing, as evaluation does.
    more_registers = layouts.itemsize > 2 and (reads_residual or not training)
    gradient_kernel = kernels.gradient_kernel

    if not needs_sums:
        output = split_tiling(layouts, GRADIENT_LOOP, gpu)
        return BackwardPlan(gradient=_strip_launch(gradient_kernel, output, more_registers=more_registers))

    crowded = _sums_are_crowded(
        layouts, training=training, sums_slopes=sums_slopes, reads_residual=reads_residual
    )
    if not across_processes and (tiling := single_launch_tiling(layouts, gpu, tensor_count=tensor_count)):
        launch = _strip_launch(
            kernels.single_launch_backward_kernel, tiling, more_registers=more_registers or crowded
        )
        return BackwardPlan(single_launch=launch)

    summing = split_tiling(layouts, GRADIENT_SUMS_LOOP._replace(crowded=crowded), gpu)
    count = summing.partial_count
    first_sweep = _strip_launch(
        gradient_kernel, summing, partial_count=count, more_registers=more_registers or crowded
    )
    finish_sums = plan_merge(kernels.merge_sums_kernel, layouts.x.channels, count).launch
    if not two_sweeps:
        return BackwardPlan(sums=Reduction(first_sweep, count), finish_sums=finish_sums)

    if writes_grad_residual:  # The second sweep then reads only that and x, and both have x's strides.
        layouts, more_registers = layouts.only_x(), False
    output = split_tiling(layouts, GRADIENT_LOOP, gpu)
    if across_processes:
        second_sweep = _strip_launch(gradient_kernel, output, more_registers=more_registers)
        return BackwardPlan(
            sums=Reduction(first_sweep, count), finish_sums=finish_sums, gradient=second_sweep
        )

    sums = Reduction(
        first_sweep, count, _merge_if_needed(kernels.merge_sums_kernel, summing, output.tile.max_partials)
    )
    second_sweep = _strip_launch(
        gradient_kernel, output, partial_count=sums.final_count, more_registers=more_registers
    )
    return BackwardPlan(sums=sums, gradient=second_sweep)


def _sums_are_crowded(layouts: Layouts, *, training: bool, sums_slopes: bool, reads_residual: bool) -> bool:
    """Whether the epilogue may take backward's first sweep past 128 registers."""
    extra_inputs = layouts.scale_stride is not None or layouts.reads_skip_slices
    if sums_slopes:  # A third tile of sums leaves room for nothing else.
        return extra_inputs or reads_residual or not training or layouts.itemsize > 2
    return extra_inputs and not training  # Evaluation also writes grad_input in this sweep.


def _merge_if_needed(kernel: Any, summing: Tiling, max_partials: int) -> Merge | None:
    if summing.partial_count <= max_partials:
        return None
    return plan_merge(kernel, summing.layouts.x.channels, summing.partial_count, max_merged=max_partials)


def plan_merge(
    kernel: Any, channels: int, partial_count: int, *, max_merged: int = 1, warps: int = _MERGE_WARPS
) -> Merge:
    """Plan to merge each channel's partials into at most `max_merged`. A program takes whole tiles."""
    tile_partials = warps * _MERGE_PARTIALS_PER_WARP
    partials_per_program = round_up(cdiv(partial_count, max_merged), tile_partials)
    merged_count = cdiv(partial_count, partials_per_program)
    sizes = MergeSizes(channels, partial_count, merged_count, partials_per_program)
    int64_offsets = needs_int64(3 * channels * partial_count)  # Partials have up to three fields.
    launch = Launch.of(
        kernel,
        programs=merged_count * cdiv(channels, _MERGE_CHANNELS),
        warps=warps,
        arguments=dict(
            sizes=unspecialized.encode(sizes), TILE=MergeTile(_MERGE_CHANNELS, tile_partials, int64_offsets)
        ),
    )
    return Merge(launch, merged_count)


def _strip_launch(
    kernel: Any, tiling: Tiling, *, partial_count: int = 0, more_registers: bool = False
) -> Launch:
    """Plan one program for each strip.

    `partial_count` describes the partials that the kernel reads or writes, if any. `more_registers` says that
    this variant of the kernel might spill if it were held to 128 registers.
    """
    layouts, view, tile = tiling.layouts, tiling.view, tiling.tile
    x = layouts.x
    sizes = StripSizes(
        plane_size=x.plane_size,
        numel=layouts.numel,
        columns=view.columns,
        rows=view.rows,
        tiles_per_strip=tiling.tiles_per_strip,
        columns_per_channel=tiling.columns_per_channel,
        columns_per_strip=tiling.columns_per_strip,
    )
    channel_width = view.vectors_per_plane if view.kind == PADDED_ROW_MAJOR else view.channel_width
    divisors = StripDivisors(
        strips_across=Divisor.of(tiling.strips_across),
        channel_count=Divisor.of(x.channels),
        channel_width=Divisor.of(channel_width),
        rows_per_image=Divisor.of(
            view.rows // x.images if view.kind == PADDED_COLUMN_MAJOR else x.plane_size
        ),
    )
    grad_output, residual = view.others
    arguments = dict(
        partial_count=unspecialized.encode(partial_count),
        sizes=unspecialized.encode(sizes),
        divisors=unspecialized.encode(divisors),
        grad_strides=grad_output and grad_output.encoded_strides,
        residual_strides=residual and residual.encoded_strides,
        last_scale=None,
        image_size=None,
        TILE=tile,
        GRAD_ACCESS=grad_output and _coarse_access(grad_output),
        RESIDUAL_ACCESS=residual and _coarse_access(residual),
        IMAGES_PER_RUN=None,
    )
    if layouts.scale_stride is not None:
        arguments.update(
            last_scale=unspecialized.encode((x.images - 1) * layouts.scale_stride),
            image_size=unspecialized.encode(Divisor.of(x.channels * x.plane_size)),
            IMAGES_PER_RUN=_images_per_run(tiling),
        )
    # With no limit, ptxas may take a few more registers, and fewer programs than planned would fit on an SM.
    # So the simplest vectorized variants, which are known to fit in 128, are held to that.
    simple_slices = layouts.reads_skip_slices and layouts.itemsize == 2 and layouts.scale_stride is None
    simple_strides = simple_slices or not view.others.strided
    fits_128 = tiling.vectorized and simple_strides and not (tile.ragged or more_registers)
    return Launch.of(
        kernel,
        programs=tiling.programs,
        warps=tiling.warps,
        arguments={name: value for name, value in arguments.items() if name in kernel.arg_names},
        registers=register_limit(layouts.itemsize, int64_offsets=tile.int64_offsets, fits_128=fits_128),
    )


def _images_per_run(tiling: Tiling) -> int:
    """Bound the images that one run of a tile touches. `kernels/image_scale.py` defines runs."""
    x, view = tiling.layouts.x, tiling.view
    image_size = x.channels * x.plane_size
    if view.kind == PADDED_COLUMN_MAJOR:
        return 1 if image_size % VECTOR == 0 else 2
    if view.kind != ROW_MAJOR or image_size % view.columns == 0:
        return 1
    return 2 if image_size >= tiling.tile_columns else tiling.tile_columns


def _coarse_access(other: PixelMatrix) -> Access:
    """Claim less than is known: vectors of 2 and 4, and single images, would each be one more variant."""
    access = other.access
    if access.contiguous_axis == PIXELS:
        vectorized = access.vector == VECTOR and other.plane_size % VECTOR == 0
        return Access(PIXELS, vector=VECTOR if vectorized else 1, gapless=False)
    return access._replace(vector=VECTOR if access.vector == VECTOR else 1)
