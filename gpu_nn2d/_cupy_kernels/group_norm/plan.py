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

The stages in capitals are all launches of one kernel, `group_norm_forward` or `group_norm_backward`. The
merge is a small kernel of its own, `group_norm_statistics` or `group_norm_sums`.

Two results are sums over the images. The running statistics take one more launch of the small kernel, at the
end. The parameters' gradients are merged in the second launch, whichever that is. So they add a
launch only where there would be just one, and not even there if a block sees all of its channels' values.

Only the dtypes are template arguments: x's, and y's, which differs where half input gives float32 output.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..._gpu import Gpu
from ..._norm_arguments import Epilogue
from ..._schedule import Buffer
from ..common.norm_plan import Stage, activation_code, vector_stride
from ..common.reduction_plan import MergePlan, block_reduction
from ..planning import MAX_THREADS, ImageBatch, Launch
from ..source import Kernel, instantiate
from .operands import Operands, reduction_bytes
from .structs import (
    BackwardImages,
    BackwardIntegers,
    EpiloguePlan,
    ForwardImages,
    ForwardIntegers,
    LayerIntegers,
    OperandPlan,
    StatisticsIntegers,
    SumsIntegers,
    SweepPlan,
)
from .tiling import Room, Tiling, single_launch, split

_FORWARD_FILE, _BACKWARD_FILE = "group_norm/kernels/forward.cu", "group_norm/kernels/backward.cu"
_FORWARD_BLOCKS, _BACKWARD_BLOCKS = 3, 2  # as each kernel's `KERNEL(...)` has them


class Stages(NamedTuple):
    """One row of the table above."""

    last: Tiling  # of the last launch that sweeps over the images
    last_stage: Stage
    reducing: Tiling | None = None  # of a REDUCE before that

    @classmethod
    def of_two_sweeps(cls, reducing: Tiling, applying: Tiling) -> "Stages":
        few_partials = reducing.partial_count <= applying.mergeable_partials
        return cls(applying, Stage.MERGE_AND_APPLY if few_partials else Stage.APPLY, reducing)

    @property
    def x(self) -> ImageBatch:
        return self.last.operands.x

    @property
    def partial_count(self) -> int:
        """The partials of each group."""
        return self.reducing.partial_count if self.reducing else 0

    def tiling_of(self, stage: Stage) -> Tiling:
        return self.reducing if self.reducing and stage is Stage.REDUCE else self.last


class ForwardPlan(NamedTuple):
    stages: Stages
    layer: LayerIntegers
    kernel: Kernel
    merge_kernel: Kernel

    def sweep(self, stage: Stage, epilogue: Epilogue[Buffer], *, has_mask: bool = False) -> list[Launch]:
        def integers(sweep: SweepPlan, operands: tuple[OperandPlan, ...]) -> ForwardIntegers:
            return ForwardIntegers(self.layer, stage, _epilogue_plan(epilogue), sweep, *operands)

        return _sweep_launches(self.kernel, self.stages.tiling_of(stage), stage, integers, has_mask=has_mask)

    def merge(self, *, columns: int, rows: int) -> Launch:
        """Plan a launch that sums down the columns of the partials, or of the images' statistics."""
        merge = MergePlan.of(columns, rows)
        return Launch.of(
            self.merge_kernel,
            grid=merge.grid,
            shared_bytes=reduction_bytes(self.stages.x, MAX_THREADS),
            integers=StatisticsIntegers(self.layer, merge),
        )


def forward(
    images: ForwardImages, groups: int, *, training: bool, has_image_dtype: bool, gpu: Gpu
) -> ForwardPlan:
    x, y = images.x, images.y
    assert y is not None
    room = Room.of(gpu, x.itemsize, _FORWARD_BLOCKS)
    operands = Operands.of(x, inputs=(x, images.residual), outputs=(y,))
    if not training:
        stages = Stages(split(operands, groups, room), Stage.NO_REDUCTION)
    elif single := single_launch(operands, groups, room):
        stages = Stages(single, Stage.SINGLE_LAUNCH)
    else:
        only_x = Operands.of(x, inputs=(x, None), outputs=(None,))
        stages = Stages.of_two_sweeps(split(only_x, groups, room), split(operands, groups, room))
    return ForwardPlan(
        stages,
        LayerIntegers(x.shape[0] * groups, stages.partial_count, has_image_dtype),
        kernel=instantiate(_FORWARD_FILE, "group_norm_forward", x.dtype, y.dtype),
        merge_kernel=instantiate(_FORWARD_FILE, "group_norm_statistics", x.dtype),
    )


class WantedSums(NamedTuple):
    """Which sums some result of a backward pass needs. kernels/backward.cu has the formulas."""

    groups: bool  # for grad_input, in training
    channels: bool  # for any parameter's gradient
    slopes: bool


class BackwardPlan(NamedTuple):
    stages: Stages
    layer: LayerIntegers
    kernel: Kernel
    merge_kernel: Kernel
    sums: WantedSums
    training: bool
    extra_is_output: bool

    @property
    def channel_partial_count(self) -> int:
        """The partials of each channel. It is 0 if a block has all of a channel, and writes its gradients."""
        count = self.stages.x.images * self.stages.tiling_of(Stage.REDUCE).splits
        return count if self.sums.channels and count > 1 else 0

    def sweep(self, stage: Stage, epilogue: Epilogue[Buffer], *, has_mask: bool) -> list[Launch]:
        tiling = self.stages.tiling_of(stage)
        channel_merge = MergePlan.of(self.stages.x.channels, self.channel_partial_count, tiling.block)
        merges_channels = stage is Stage.MERGE_AND_APPLY and self.channel_partial_count

        def integers(sweep: SweepPlan, operands: tuple[OperandPlan, ...]) -> BackwardIntegers:
            grad_plan, x_plan, extra_plan, grad_input_plan, grad_residual_plan = operands
            return BackwardIntegers(
                layer=self.layer,
                stage=stage,
                epilogue=_epilogue_plan(epilogue),
                extra_is_output=self.extra_is_output,
                training=self.training,
                sums_groups=self.sums.groups,
                sums_channels=self.sums.channels,
                sums_slopes=self.sums.slopes and stage.reduces,
                channel_blocks=channel_merge.grid if merges_channels and sweep.first_image == 0 else 0,
                sweep=sweep,
                channel_reduction=block_reduction(
                    segments=tiling.channels, rows=tiling.rows, width=1, block=tiling.block
                ),
                channel_merge=channel_merge,
                grad_plan=grad_plan,
                x_plan=x_plan,
                extra_plan=extra_plan,
                grad_input_plan=grad_input_plan,
                grad_residual_plan=grad_residual_plan,
            )

        return _sweep_launches(self.kernel, tiling, stage, integers, has_mask=has_mask)

    def merge(self) -> Launch:
        """Plan the launch that merges whichever partials there are: the groups', the channels' or both."""
        group_merge = MergePlan.of(self.layer.all_groups, self.stages.partial_count)
        channel_merge = MergePlan.of(self.stages.x.channels, self.channel_partial_count)
        group_blocks = group_merge.grid if group_merge.partial_count else 0
        return Launch.of(
            self.merge_kernel,
            grid=group_blocks + (channel_merge.grid if channel_merge.partial_count else 0),
            shared_bytes=reduction_bytes(self.stages.x, MAX_THREADS),
            integers=SumsIntegers(self.layer, group_blocks, group_merge, channel_merge),
        )


def backward(
    images: BackwardImages,
    groups: int,
    sums: WantedSums,
    *,
    training: bool,
    extra_is_output: bool,
    has_image_dtype: bool,
    gpu: Gpu,
) -> BackwardPlan:
    x = images.x
    room = Room.of(gpu, x.itemsize, _BACKWARD_BLOCKS)
    if not sums.groups:
        stage = Stage.REDUCE if sums.channels else Stage.NO_REDUCTION
        stages = Stages(split(_backward_operands(images), groups, room), stage)
    # The second sweep reads the inputs again, so only its own output may overwrite one.
    elif single := single_launch(_backward_operands(images, overwriting_outputs=1), groups, room):
        stages = Stages(single, Stage.SINGLE_LAUNCH)
    else:
        reducing, applying = map(_backward_operands, images_of_two_sweeps(images))
        stages = Stages.of_two_sweeps(split(reducing, groups, room), split(applying, groups, room))
    return BackwardPlan(
        stages,
        LayerIntegers(x.shape[0] * groups, stages.partial_count, has_image_dtype),
        kernel=instantiate(_BACKWARD_FILE, "group_norm_backward", x.dtype, images.grad_output.dtype),
        merge_kernel=instantiate(_BACKWARD_FILE, "group_norm_sums", x.dtype),
        sums=sums,
        training=training,
        extra_is_output=extra_is_output,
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


def _sweep_launches(
    kernel: Kernel,
    tiling: Tiling,
    stage: Stage,
    integers: Callable[[SweepPlan, tuple[OperandPlan, ...]], tuple[Any, ...]],
    *,
    has_mask: bool,
) -> list[Launch]:
    """Return one launch, unless the batch needs more blocks than a grid can have."""
    layout = tiling.layout(has_mask=has_mask)
    launches = []
    for first_image, grid in tiling.grids():
        sweep = tiling.sweep_plan(layout, first_image=first_image, reverse=stage.follows_reduce)
        launches.append(
            Launch.of(
                kernel,
                grid=grid,
                block=tiling.block,
                shared_bytes=layout.shared_bytes,
                integers=integers(sweep, layout.plans),
            )
        )
    return launches


def _epilogue_plan(epilogue: Epilogue[Buffer]) -> EpiloguePlan:
    return EpiloguePlan(activation_code(epilogue), epilogue.activation_first, vector_stride(epilogue.slopes))
