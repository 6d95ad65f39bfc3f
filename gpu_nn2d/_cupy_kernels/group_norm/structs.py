"""The structs that group norm's kernels take. Their fields are explained in `kernels/`.

`launch.py` fills in the pointers and doubles, and the plan fills in the integers. The struct for the layer
has both kinds, so it sits in the middle of each kernel's argument:

    group_norm_forward      ForwardImages    ForwardLayer    ForwardIntegers
    group_norm_statistics                    ForwardLayer    StatisticsIntegers
    group_norm_backward     BackwardImages   BackwardLayer   BackwardIntegers
    group_norm_sums                          BackwardLayer   SumsIntegers
"""

from typing import NamedTuple

from ..._schedule import Buffer, Variable
from ..common.reduction_plan import BlockReduction, MergePlan
from ..common.tile_plan import AlignedCopy, Staging
from ..planning import Divisor


class ForwardImages(NamedTuple):
    """Mirrors the start of `ForwardArgs` in group_norm/kernels/forward.cu."""

    x: Buffer
    residual: Buffer | None = None
    y: Buffer | None = None
    mask: Buffer | None = None


class ForwardLayer(NamedTuple):
    """Mirrors the start of `ForwardLayer` in group_norm/kernels/forward.cu."""

    partials: Buffer | None = None
    stats: Buffer | None = None
    variances: Buffer | None = None
    weight: Buffer | None = None
    bias: Buffer | None = None
    slopes: Buffer | None = None
    running_mean: Buffer | None = None
    running_var: Buffer | None = None
    momentum: float | Variable = 0.0
    eps: float = 0.0
    slope: float = 0.0


class BackwardImages(NamedTuple):
    """Mirrors the start of `BackwardArgs` in group_norm/kernels/backward.cu."""

    grad_output: Buffer
    x: Buffer
    extra: Buffer | None = None  # ReLU's output, or else the residual
    mask: Buffer | None = None
    grad_input: Buffer | None = None
    grad_residual: Buffer | None = None


class BackwardLayer(NamedTuple):
    """Mirrors the start of `BackwardLayer` in group_norm/kernels/backward.cu."""

    group_partials: Buffer | None = None
    group_sums: Buffer | None = None
    channel_partials: Buffer | None = None
    slope_partials: Buffer | None = None
    stats: Buffer | None = None
    weight: Buffer | None = None
    bias: Buffer | None = None
    slopes: Buffer | None = None
    grad_weight: Buffer | None = None
    grad_bias: Buffer | None = None
    grad_slopes: Buffer | None = None
    slope: float = 0.0


class LayerIntegers(NamedTuple):
    """Mirrors the end of both `ForwardLayer` and `BackwardLayer`."""

    all_groups: int
    partial_count: int
    has_image_dtype: bool


class SweepPlan(NamedTuple):
    """Mirrors `SweepPlan` in group_norm/kernels/sweep.cuh."""

    first_image: int
    plane_size: int
    channels: int
    groups: int
    group_size: int
    group_pieces: Divisor
    group_tiles: Divisor
    splits: Divisor
    tile_channels: Divisor
    chunks: int
    chunk_pixels: int
    row_pixels: int
    pixel_step: Divisor
    reversed: bool
    reduction: BlockReduction


class OperandPlan(NamedTuple):
    """Mirrors `OperandPlan` in group_norm/kernels/operand.cuh."""

    staging: Staging
    copy: AlignedCopy
    step_bytes: int
    vector_step: bool


class EpiloguePlan(NamedTuple):
    """Mirrors `EpiloguePlan` in group_norm/kernels/epilogue.cuh."""

    activation: int
    activation_first: bool
    slope_stride: int


class ForwardIntegers(NamedTuple):
    """Mirrors the end of `ForwardArgs` in group_norm/kernels/forward.cu."""

    layer: LayerIntegers
    stage: int
    epilogue: EpiloguePlan
    sweep: SweepPlan
    x_plan: OperandPlan
    residual_plan: OperandPlan
    y_plan: OperandPlan


class StatisticsIntegers(NamedTuple):
    """Mirrors the end of `StatisticsArgs` in group_norm/kernels/forward.cu."""

    layer: LayerIntegers
    merge: MergePlan


class BackwardIntegers(NamedTuple):
    """Mirrors the end of `BackwardArgs` in group_norm/kernels/backward.cu."""

    layer: LayerIntegers
    stage: int
    epilogue: EpiloguePlan
    extra_is_output: bool
    training: bool
    sums_groups: bool
    sums_channels: bool
    sums_slopes: bool
    channel_blocks: int
    sweep: SweepPlan
    channel_reduction: BlockReduction
    channel_merge: MergePlan
    grad_plan: OperandPlan
    x_plan: OperandPlan
    extra_plan: OperandPlan
    grad_input_plan: OperandPlan
    grad_residual_plan: OperandPlan


class SumsIntegers(NamedTuple):
    """Mirrors the end of `SumsArgs` in group_norm/kernels/backward.cu."""

    layer: LayerIntegers
    group_blocks: int
    group_merge: MergePlan
    channel_merge: MergePlan
