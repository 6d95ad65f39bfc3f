"""Chooses the launches of a batch norm pass.

In training, each pass has to reduce over every channel before it can write its output: forward for the mean
and variance, and backward for two sums. No block waits for another, so that takes up to three launches:

| Case | Launches |
|---|---|
| Nothing to reduce, as in evaluation | NO_REDUCTION |
| A single-launch layer, in which one block takes entire channels | SINGLE_LAUNCH |
| Few partials for each channel | REDUCE, MERGE_AND_APPLY |
| Many partials, or statistics that span processes | REDUCE, a merge, APPLY |
| Backward, where only the parameters' gradients need the sums | REDUCE, a merge |

The stages in capitals are all launches of one kernel, `batch_norm_forward` or `batch_norm_backward`. The
merge is a small kernel of its own, `batch_norm_statistics` or `batch_norm_sums`.
"""

import enum
from typing import NamedTuple

from ..._gpu import Gpu
from ..._plan_tools import cdiv, next_power_of_two
from ..._schedule import Buffer
from ..planning import MAX_THREADS, Divisor, ImageBatch, Launch
from ..source import instantiate
from .structs import (
    BackwardIntegers,
    BackwardLayerIntegers,
    ForwardIntegers,
    ForwardLayerIntegers,
    MergeLaunchIntegers,
    MergePlan,
)
from .tiling import Tiling, block_reduction, shared_bytes, single_launch, split

# In the order of `Activation` in kernels/activation.cuh.
ACTIVATIONS = (None, "relu", "relu6", "leaky_relu", "hardswish", "silu", "gelu_tanh", "gelu")

# A single launch loops over its tile twice. It waits for memory after every four iterations in forward, and
# after every two in backward. With more iterations than these, two launches are faster.
_MAX_SINGLE_FORWARD_ITERATIONS, _MAX_SINGLE_BACKWARD_ITERATIONS = 8, 6


class Stage(enum.IntEnum):
    """The job of one launch, in the order of `Stage` in kernels/layer.cuh."""

    REDUCE = 0  # Reduces each tile, and writes partials.
    APPLY = 1  # Writes the output, from per-channel results that a merge has left.
    MERGE_AND_APPLY = 2  # Each block merges the partials of its own channels, and then writes the output.
    SINGLE_LAUNCH = 3  # Each block reduces entire channels, and then writes their output.
    NO_REDUCTION = 4  # Writes the output, which needs no reduction.

    @property
    def reduces(self) -> bool:
        return self in (Stage.REDUCE, Stage.SINGLE_LAUNCH)

    @property
    def follows_reduce(self) -> bool:
        """Such a launch takes its tiles in reverse, to start with those that REDUCE has left in L2."""
        return self in (Stage.APPLY, Stage.MERGE_AND_APPLY)


class BatchNormPlan(NamedTuple):
    """One row of the table above."""

    first: Launch
    merge: Launch | None = None
    last: Launch | None = None
    partials_shape: tuple[int, ...] = ()  # empty unless `first` is REDUCE
    can_write_mask: bool = False  # Forward writes the ReLU mask only in a vectorized launch.


class _Kernels(NamedTuple):
    """The two kernels of one pass."""

    file: str
    tile_kernel: str
    merge_kernel: str
    partial_values: int  # the fields of `Moments` or `Sums`

    def tile_launch(
        self, dense: ImageBatch, tiling: Tiling, integers: ForwardIntegers | BackwardIntegers
    ) -> Launch:
        traversal = tiling.traversal
        reduced_values = (
            traversal.thread_channels * self.partial_values if Stage(integers.stage).reduces else 0
        )
        return Launch.of(
            instantiate(
                self.file, self.tile_kernel, dense.dtype, traversal.vector_size, traversal.by_columns
            ),
            grid=tiling.grid,
            block=tiling.block,
            shared_bytes=shared_bytes(dense, tiling.block, reduced_values),
            integers=integers,
        )

    def merge_launch(
        self, dense: ImageBatch, partial_count: int, layer: ForwardLayerIntegers | BackwardLayerIntegers
    ) -> Launch:
        """A channel gets a thread for every two partials, up to a whole block."""
        rows = min(MAX_THREADS, next_power_of_two(cdiv(partial_count, 2)))
        block_channels = MAX_THREADS // rows
        merge = MergePlan(
            channels=dense.channels,
            partial_count=partial_count,
            block_channels=Divisor.of(block_channels),
            reduction=block_reduction(segments=block_channels, rows=rows, width=1, block=MAX_THREADS),
        )
        return Launch.of(
            instantiate(self.file, self.merge_kernel, dense.dtype),
            grid=cdiv(dense.channels, block_channels),
            shared_bytes=shared_bytes(dense, MAX_THREADS, reduced_values=self.partial_values),
            integers=MergeLaunchIntegers(layer, merge),
        )


_FORWARD = _Kernels(
    file="batch_norm/kernels/forward.cu",
    tile_kernel="batch_norm_forward",
    merge_kernel="batch_norm_statistics",
    partial_values=4,
)
_BACKWARD = _Kernels(
    file="batch_norm/kernels/backward.cu",
    tile_kernel="batch_norm_backward",
    merge_kernel="batch_norm_sums",
    partial_values=2,
)


def forward(
    x: Buffer,
    residual: Buffer | None,
    *,
    training: bool,
    activation: str | None,
    has_image_dtype: bool,
    cumulative: bool,
    distributed: bool,
    gpu: Gpu,
) -> BatchNormPlan:
    """Plan the forward pass.

    `has_image_dtype`: the per-channel tensors have x's dtype, and not its accumulator's.
    `cumulative`: the momentum is one over the count of batches.
    `distributed`: the statistics span processes, so an all-gather has to come between two launches.
    """
    dense = ImageBatch.of(x)
    tensors = dense, ImageBatch.of(residual or x)
    layer = ForwardLayerIntegers(dense.channels, has_image_dtype, cumulative)

    def launch(tiling: Tiling, stage: Stage, partial_count: int = 0) -> Launch:
        _, residual_strides = tiling.traversal.strides
        integers = ForwardIntegers(
            layer=layer,
            stage=stage,
            activation=ACTIVATIONS.index(activation),
            walk=tiling.walk_plan(reverse=stage.follows_reduce, partial_count=partial_count),
            residual_strides=residual_strides,
        )
        return _FORWARD.tile_launch(dense, tiling, integers)

    applying = split(tensors, gpu)
    if not training:
        return BatchNormPlan(
            launch(applying, Stage.NO_REDUCTION), can_write_mask=applying.traversal.vectorized
        )

    # For a cumulative average all blocks read the counter, so an earlier launch must have incremented it.
    if not cumulative and not distributed:
        single = single_launch(
            tensors, gpu, tensors_moved=2 + bool(residual), max_iterations=_MAX_SINGLE_FORWARD_ITERATIONS
        )
        if single:
            return BatchNormPlan(
                launch(single, Stage.SINGLE_LAUNCH), can_write_mask=single.traversal.vectorized
            )

    max_merged = 0 if distributed else applying.max_merged_partials
    # REDUCE reads only x, so the residual's strides do not restrict its walk.
    reducing = split(
        (dense, dense), gpu, partial_values=_FORWARD.partial_values, max_merged_partials=max_merged
    )
    partial_count = reducing.partial_count
    if partial_count <= max_merged:
        merge, last = None, launch(applying, Stage.MERGE_AND_APPLY, partial_count)
    else:
        merge, last = _FORWARD.merge_launch(dense, partial_count, layer), launch(applying, Stage.APPLY)
    return BatchNormPlan(
        first=launch(reducing, Stage.REDUCE),
        merge=merge,
        last=last,
        partials_shape=(partial_count, dense.channels, _FORWARD.partial_values),
        can_write_mask=applying.traversal.vectorized,
    )


def merge_processes(x: Buffer, processes: int, *, has_image_dtype: bool, cumulative: bool) -> Launch:
    """Plan the launch that merges the gathered statistics of all processes."""
    dense = ImageBatch.of(x)
    layer = ForwardLayerIntegers(dense.channels, has_image_dtype, cumulative)
    return _FORWARD.merge_launch(dense, partial_count=processes, layer=layer)


def backward(
    like_x: Buffer,
    grad_output: Buffer,
    extra: Buffer | None,
    *,
    training: bool,
    activation: str | None,
    extra_is_output: bool,
    has_image_dtype: bool,
    needs_sums: bool,
    grad_input_needs_sums: bool,
    stores_dz: bool,
    distributed: bool,
    gpu: Gpu,
) -> BatchNormPlan:
    """Plan the backward pass. kernels/backward.cu has the formulas, in which dz is the gradient of z.

    `like_x`: any of the dense tensors, which all have x's layout.
    `extra`: ReLU's output if `extra_is_output`, and otherwise the residual.
    `needs_sums`: some result depends on the channels' sums.
    `stores_dz`: the first launch writes dz, as the residual's gradient. The last launch then reads that
    instead of grad_output, and has no activation left to differentiate.
    """
    dense = ImageBatch.of(like_x)
    tensors = dense, ImageBatch.of(grad_output), ImageBatch.of(extra or like_x)
    layer = BackwardLayerIntegers(dense.channels, has_image_dtype)

    def launch(tiling: Tiling, stage: Stage, partial_count: int = 0) -> Launch:
        _, grad_strides, extra_strides = tiling.traversal.strides
        reads_dz = stores_dz and stage.follows_reduce
        integers = BackwardIntegers(
            layer=layer,
            stage=stage,
            activation=ACTIVATIONS.index(None if reads_dz else activation),
            extra_is_output=extra_is_output,
            training=training,
            walk=tiling.walk_plan(reverse=stage.follows_reduce, partial_count=partial_count),
            grad_strides=grad_strides,
            extra_strides=extra_strides,
        )
        return _BACKWARD.tile_launch(dense, tiling, integers)

    if not needs_sums:
        return BatchNormPlan(launch(split(tensors, gpu), Stage.NO_REDUCTION))

    if not distributed:
        single = single_launch(
            tensors,
            gpu,
            tensors_moved=3 + bool(extra) + stores_dz,
            max_iterations=_MAX_SINGLE_BACKWARD_ITERATIONS,
        )
        if single:
            return BatchNormPlan(launch(single, Stage.SINGLE_LAUNCH))

    applying = split((dense, dense, dense) if stores_dz else tensors, gpu)
    max_merged = applying.max_merged_partials if grad_input_needs_sums and not distributed else 0
    reducing = split(tensors, gpu, partial_values=_BACKWARD.partial_values, max_merged_partials=max_merged)
    partial_count = reducing.partial_count
    if partial_count <= max_merged:
        merge, last = None, launch(applying, Stage.MERGE_AND_APPLY, partial_count)
    else:
        merge, last = _BACKWARD.merge_launch(dense, partial_count, layer), launch(applying, Stage.APPLY)
    return BatchNormPlan(
        first=launch(reducing, Stage.REDUCE),
        merge=merge,
        last=last if grad_input_needs_sums else None,
        partials_shape=(partial_count, dense.channels, _BACKWARD.partial_values),
    )
