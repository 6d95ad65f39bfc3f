"""Chooses the launches of a group norm pass.

In training, each pass has to reduce over every group before it can write its output: forward for the mean and
variance, and backward for two sums. No block waits for another, so that takes up to three launches:

| Case | Launches |
|---|---|
| Nothing to reduce, as with running statistics in evaluation | NO_REDUCTION |
| Entire groups fit in a block's shared memory | SINGLE_LAUNCH |
| Few partials for each group | REDUCE, MERGE_AND_APPLY |
| Many partials | REDUCE, a merge, APPLY |
| Backward, where only the parameters' gradients need sums | REDUCE |

The stages in capitals are all launches of one kernel, `group_norm_forward` or `group_norm_backward`. The merge
is a small kernel of its own, `group_norm_statistics` or `group_norm_sums`.

Two results are sums over the images. The running statistics take one more launch of the small kernel, at the
end. The parameters' gradients are left to extra blocks in the second launch, whichever that is. So they add a
launch only where there would be just one, and not even there if a block sees all of its channels' values.

Only the dtypes are template arguments: x's, and y's, which differs where half input gives float32 output.
"""

from typing import NamedTuple

from ..._gpu import Gpu
from ..._norm_arguments import Epilogue
from ..._schedule import Buffer
from ..common.norm_plan import Stage, activation_code, vector_stride
from ..common.reduction_plan import MergePlan, block_reduction
from ..planning import MAX_THREADS, Launch
from ..source import instantiate
from .operands import Operands
from .structs import (
    BackwardImages,
    BackwardIntegers,
    EpiloguePlan,
    ForwardImages,
    ForwardIntegers,
    LayerIntegers,
    StatisticsIntegers,
    SumsIntegers,
)
from .tiling import Tiling, single_launch, split

_FORWARD_FILE, _BACKWARD_FILE = "group_norm/kernels/forward.cu", "group_norm/kernels/backward.cu"
_FORWARD_BLOCKS, _BACKWARD_BLOCKS = 3, 2  # as each kernel's `KERNEL(...)` has them


class Stages(NamedTuple):
    """One row of the table above."""

    reducing: Tiling | None  # of REDUCE, if another sweep follows it
    last: Tiling  # of the launch that follows it, or of the only one
    last_stage: Stage

    @classmethod
    def of_two_sweeps(cls, reducing: Tiling, applying: Tiling) -> "Stages":
        few_partials = reducing.partial_count <= applying.mergeable_partials
        return cls(reducing, applying, Stage.MERGE_AND_APPLY if few_partials else Stage.APPLY)

    @property
    def partial_count(self) -> int:
        return self.reducing.partial_count if self.reducing else 0


class ForwardPlan(NamedTuple):
    """Makes the launches of a forward pass."""

    images: ForwardImages
    stages: Stages
    layer: LayerIntegers

    @classmethod
    def of(
        cls, images: ForwardImages, groups: int, *, training: bool, has_image_dtype: bool, gpu: Gpu
    ) -> "ForwardPlan":
        x, threads = images.x, _resident_threads(images.x, _FORWARD_BLOCKS)
        operands = Operands.of(x, (x, images.residual), (images.y,))
        if training and (single := single_launch(operands, groups, gpu, resident_threads=threads)):
            stages = Stages(None, single, Stage.SINGLE_LAUNCH)
        elif training:
            stages = Stages.of_two_sweeps(
                reducing=split(Operands.of(x, (x, None), (None,)), groups, gpu, resident_threads=threads),
                applying=split(operands, groups, gpu, resident_threads=threads),
            )
        else:
            stages = Stages(None, split(operands, groups, gpu, resident_threads=threads), Stage.NO_REDUCTION)
        return cls(images, stages, LayerIntegers(x.shape[0] * groups, stages.partial_count, has_image_dtype))

    def sweep(
        self, tiling: Tiling, stage: Stage, epilogue: Epilogue[Buffer], *, has_mask: bool
    ) -> list[Launch]:
        assert self.images.y is not None
        kernel = instantiate(_FORWARD_FILE, "group_norm_forward", self.images.x.dtype, self.images.y.dtype)
        layout = tiling.layout(has_mask=has_mask)
        return [
            Launch.of(
                kernel,
                grid=sweep.blocks,
                block=tiling.block,
                shared_bytes=layout.shared_bytes,
                integers=ForwardIntegers(self.layer, stage, _epilogue_plan(epilogue), sweep, *layout.plans),
            )
            for sweep in tiling.sweep_plans(layout, reverse=stage.follows_reduce)
        ]

    def merge(self, columns: int, rows: int) -> Launch:
        """Plan a launch that sums down the columns of the partials, or of the images' statistics."""
        x, merge = self.images.x, MergePlan.of(columns, rows)
        return Launch.of(
            instantiate(_FORWARD_FILE, "group_norm_statistics", x.dtype),
            grid=merge.grid,
            shared_bytes=Operands.of(x, (), ()).reduction_bytes(MAX_THREADS),
            integers=StatisticsIntegers(self.layer, merge),
        )


class BackwardPlan(NamedTuple):
    """Makes the launches of a backward pass. kernels/backward.cu has the formulas."""

    images: BackwardImages
    stages: Stages
    layer: LayerIntegers
    training: bool
    extra_is_output: bool
    sums_channels: bool

    @classmethod
    def of(
        cls,
        images: BackwardImages,
        groups: int,
        *,
        training: bool,
        extra_is_output: bool,
        sums_channels: bool,
        has_image_dtype: bool,
        gpu: Gpu,
    ) -> "BackwardPlan":
        """`sums_channels`: some parameter's gradient is wanted."""
        threads = _resident_threads(images.x, _BACKWARD_BLOCKS)

        def split_sweep(images: BackwardImages) -> Tiling:
            return split(_backward_operands(images), groups, gpu, resident_threads=threads)

        if training and images.grad_input:
            # The second sweep reads the inputs again, so only its own output may overwrite one.
            operands = _backward_operands(images, overwriting_outputs=1)
            if single := single_launch(operands, groups, gpu, resident_threads=threads):
                stages = Stages(None, single, Stage.SINGLE_LAUNCH)
            else:
                stages = Stages.of_two_sweeps(*map(split_sweep, images_of_two_sweeps(images)))
        elif sums_channels:
            stages = Stages(None, split_sweep(images), Stage.REDUCE)
        else:
            stages = Stages(None, split_sweep(images), Stage.NO_REDUCTION)
        layer = LayerIntegers(images.x.shape[0] * groups, stages.partial_count, has_image_dtype)
        return cls(images, stages, layer, training, extra_is_output, sums_channels)

    @property
    def channel_partial_count(self) -> int:
        """The partials of each channel. With only one, the first launch could as well write the gradients."""
        first = self.stages.reducing or self.stages.last
        return self.images.x.shape[0] * first.splits if self.sums_channels else 0

    def sweep(
        self, tiling: Tiling, stage: Stage, epilogue: Epilogue[Buffer], *, merges_channels: bool = False
    ) -> list[Launch]:
        x, grad_output = self.images.x, self.images.grad_output
        kernel = instantiate(_BACKWARD_FILE, "group_norm_backward", x.dtype, grad_output.dtype)
        layout = tiling.layout(has_mask=self.images.mask is not None)
        channel_merge = MergePlan.of(x.shape[1], self.channel_partial_count, tiling.block)
        launches = []
        for sweep in tiling.sweep_plans(layout, reverse=stage.follows_reduce):
            integers = BackwardIntegers(
                self.layer,
                stage,
                _epilogue_plan(epilogue),
                self.extra_is_output,
                self.training,
                self.sums_channels,
                self.training and self.images.grad_input is not None,
                sweep,
                block_reduction(segments=tiling.channels, rows=tiling.rows, width=1, block=tiling.block),
                channel_merge,
                *layout.plans,
            )
            grid = sweep.blocks + (channel_merge.grid if merges_channels and not launches else 0)
            launches.append(
                Launch.of(
                    kernel, grid=grid, block=tiling.block, shared_bytes=layout.shared_bytes, integers=integers
                )
            )
        return launches

    def merge(self, *, merges_groups: bool, merges_channels: bool) -> Launch:
        x = self.images.x
        group_merge = MergePlan.of(self.layer.all_groups, self.stages.partial_count)
        channel_merge = MergePlan.of(x.shape[1], self.channel_partial_count)
        group_blocks = group_merge.grid if merges_groups else 0
        return Launch.of(
            instantiate(_BACKWARD_FILE, "group_norm_sums", x.dtype),
            grid=group_blocks + (channel_merge.grid if merges_channels else 0),
            shared_bytes=Operands.of(x, (), ()).reduction_bytes(MAX_THREADS),
            integers=SumsIntegers(self.layer, group_blocks, group_merge, channel_merge),
        )


def images_of_two_sweeps(images: BackwardImages) -> tuple[BackwardImages, BackwardImages]:
    """Return the tensors of REDUCE, and those of the launch that then writes grad_input.

    The residual's gradient is dz. Where the first launch writes it, the second does not compute it again.
    """
    first = images._replace(grad_input=None)
    if images.grad_residual is None:
        return first, images
    return first, BackwardImages(grad_output=images.grad_residual, x=images.x, grad_input=images.grad_input)


def _backward_operands(images: BackwardImages, overwriting_outputs: int | None = None) -> Operands:
    inputs, outputs = (images.grad_output, images.x, images.extra), (images.grad_input, images.grad_residual)
    return Operands.of(images.x, inputs, outputs, overwriting_outputs=overwriting_outputs)


def _epilogue_plan(epilogue: Epilogue[Buffer]) -> EpiloguePlan:
    return EpiloguePlan(activation_code(epilogue), epilogue.activation_first, vector_stride(epilogue.slopes))


def _resident_threads(x: Buffer, blocks: int) -> int:
    """Return the threads for which `KERNEL(blocks)` in common/numeric.cuh leaves registers on an SM."""
    return MAX_THREADS * (blocks // 2 if x.itemsize == 8 else blocks)
