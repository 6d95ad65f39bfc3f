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

from typing import NamedTuple

import torch

from ..._gpu import Gpu
from ..._norm_arguments import Epilogue
from ..._schedule import Buffer
from ..common.norm_plan import Stage
from ..planning import ImageBatch, Launch
from .structs import BackwardIntegers, BackwardLayerIntegers, ForwardIntegers, ForwardLayerIntegers
from .tiling import Tiling, single_launch, split
from .variants import Kernels

# A single launch loops over its tile twice. It waits for memory after every four iterations in forward, and
# after every two in backward. With more iterations than these, two launches are faster.
_MAX_SINGLE_FORWARD_ITERATIONS, _MAX_SINGLE_BACKWARD_ITERATIONS = 8, 6


class BatchNormPlan(NamedTuple):
    """One row of the table above."""

    first: Launch
    merge: Launch | None = None
    last: Launch | None = None
    partials_shape: tuple[int, ...] = ()  # empty unless `first` is REDUCE
    can_write_mask: bool = False  # Forward writes the ReLU mask only in a vectorized launch.


def forward(
    x: Buffer,
    epilogue: Epilogue[Buffer],
    *,
    output_dtype: torch.dtype,
    training: bool,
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
    dense, residual = ImageBatch.of(x), epilogue.residual
    tensors = dense, ImageBatch.of(residual or x)
    kernels = Kernels.forward(dense, output_dtype, epilogue)
    layer = ForwardLayerIntegers(dense.channels, has_image_dtype, cumulative)

    def launch(tiling: Tiling, stage: Stage, partial_count: int = 0) -> Launch:
        _, residual_strides = tiling.traversal.strides
        integers = ForwardIntegers(
            layer=layer,
            stage=stage,
            epilogue=kernels.epilogue_plan(tiling, stage, Epilogue() if stage is Stage.REDUCE else epilogue),
            walk=tiling.walk_plan(reverse=stage.follows_reduce, partial_count=partial_count),
            residual_strides=residual_strides,
        )
        return kernels.tile_launch(tiling, integers)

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
        (dense, dense), gpu, partial_values=kernels.partial_values, max_merged_partials=max_merged
    )
    partial_count = reducing.partial_count
    if partial_count <= max_merged:
        merge, last = None, launch(applying, Stage.MERGE_AND_APPLY, partial_count)
    else:
        merge, last = kernels.merge_launch(partial_count, layer), launch(applying, Stage.APPLY)
    return BatchNormPlan(
        first=launch(reducing, Stage.REDUCE),
        merge=merge,
        last=last,
        partials_shape=(partial_count, dense.channels, kernels.partial_values),
        can_write_mask=applying.traversal.vectorized,
    )


def merge_processes(x: Buffer, processes: int, *, has_image_dtype: bool, cumulative: bool) -> Launch:
    """Plan the launch that merges the gathered statistics of all processes."""
    dense = ImageBatch.of(x)
    layer = ForwardLayerIntegers(dense.channels, has_image_dtype, cumulative)
    return Kernels.forward(dense, x.dtype, Epilogue()).merge_launch(partial_count=processes, layer=layer)


def backward(
    like_x: Buffer,
    grad_output: Buffer,
    extra: Buffer | None,
    epilogue: Epilogue[Buffer],
    *,
    training: bool,
    extra_is_output: bool,
    has_image_dtype: bool,
    needs_sums: bool,
    grad_input_needs_sums: bool,
    stores_dv: bool,
    distributed: bool,
    gpu: Gpu,
) -> BatchNormPlan:
    """Plan the backward pass. kernels/backward.cu has the formulas, and says what dv is.

    `like_x`: x or grad_input or, if there is neither, grad_residual. They all have x's layout.
    `extra`: ReLU's output if `extra_is_output`, and otherwise the residual.
    `needs_sums`: some result depends on the channels' sums.
    `stores_dv`: the first launch writes dv, as the residual's gradient. The last launch then reads that
    instead of grad_output, and all that is left of the epilogue is the image scale.
    """
    dense = ImageBatch.of(like_x)
    tensors = dense, ImageBatch.of(grad_output), ImageBatch.of(extra or like_x)
    layer = BackwardLayerIntegers(dense.channels, has_image_dtype)
    kernels = Kernels.backward(dense, grad_output.dtype, epilogue)

    def launch(tiling: Tiling, stage: Stage, partial_count: int = 0) -> Launch:
        _, grad_strides, extra_strides = tiling.traversal.strides
        reads_dv = stores_dv and stage.follows_reduce
        remaining = Epilogue(image_scale=epilogue.image_scale) if reads_dv else epilogue
        integers = BackwardIntegers(
            layer=layer,
            stage=stage,
            epilogue=kernels.epilogue_plan(tiling, stage, remaining),
            extra_is_output=extra_is_output,
            training=training,
            walk=tiling.walk_plan(reverse=stage.follows_reduce, partial_count=partial_count),
            grad_strides=grad_strides,
            extra_strides=extra_strides,
        )
        return kernels.tile_launch(tiling, integers)

    if not needs_sums:
        return BatchNormPlan(launch(split(tensors, gpu), Stage.NO_REDUCTION))

    if not distributed:
        single = single_launch(
            tensors,
            gpu,
            tensors_moved=3 + bool(extra) + stores_dv,
            max_iterations=_MAX_SINGLE_BACKWARD_ITERATIONS,
        )
        if single:
            return BatchNormPlan(launch(single, Stage.SINGLE_LAUNCH))

    applying = split((dense, dense, dense) if stores_dv else tensors, gpu)
    max_merged = applying.max_merged_partials if grad_input_needs_sums and not distributed else 0
    reducing = split(tensors, gpu, partial_values=kernels.partial_values, max_merged_partials=max_merged)
    partial_count = reducing.partial_count
    if partial_count <= max_merged:
        merge, last = None, launch(applying, Stage.MERGE_AND_APPLY, partial_count)
    else:
        merge, last = kernels.merge_launch(partial_count, layer), launch(applying, Stage.APPLY)
    return BatchNormPlan(
        first=launch(reducing, Stage.REDUCE),
        merge=merge,
        last=last if grad_input_needs_sums else None,
        partials_shape=(partial_count, dense.channels, kernels.partial_values),
    )
