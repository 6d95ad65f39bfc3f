"""The structs that batch norm's kernels take. Their fields are explained in `kernels/`.

`launch.py` fills in the pointers and doubles, and the plan fills in the integers. The struct for the layer
has both kinds, so it sits in the middle of each kernel's argument:

    batch_norm_forward      ForwardImages       ForwardLayer    ForwardIntegers
    batch_norm_statistics   StatisticsExchange  ForwardLayer    MergeLaunchIntegers
    batch_norm_backward     BackwardImages      BackwardLayer   BackwardIntegers
    batch_norm_sums                             BackwardLayer   MergeLaunchIntegers
"""

from typing import NamedTuple

from ..._schedule import Buffer, Variable
from ..common.reduction_plan import BlockReduction, MergePlan
from ..planning import Divisor, Strides


class ForwardImages(NamedTuple):
    """Mirrors the start of `ForwardArgs` in batch_norm/kernels/forward.cu."""

    x: Buffer
    residual: Buffer | None = None
    image_scale: Buffer | None = None
    y: Buffer | None = None
    mask: Buffer | None = None


class StatisticsExchange(NamedTuple):
    """Mirrors the start of `StatisticsArgs` in batch_norm/kernels/forward.cu."""

    gathered: Buffer | None = None
    local: Buffer | None = None


class ForwardLayer(NamedTuple):
    """Mirrors the start of `ForwardLayer` in batch_norm/kernels/forward.cu."""

    partials: Buffer | None = None
    stats: Buffer | None = None
    weight: Buffer | None = None
    bias: Buffer | None = None
    slopes: Buffer | None = None
    running_mean: Buffer | None = None
    running_var: Buffer | None = None
    counter: Buffer | None = None
    momentum: float | Variable = 0.0
    eps: float = 0.0
    slope: float = 0.0


class BackwardImages(NamedTuple):
    """Mirrors the start of `BackwardArgs` in batch_norm/kernels/backward.cu."""

    grad_output: Buffer
    x: Buffer | None = None
    extra: Buffer | None = None  # ReLU's output, or else the residual
    image_scale: Buffer | None = None
    mask: Buffer | None = None
    grad_input: Buffer | None = None
    grad_residual: Buffer | None = None


class BackwardLayer(NamedTuple):
    """Mirrors the start of `BackwardLayer` in batch_norm/kernels/backward.cu."""

    partials: Buffer | None = None
    means: Buffer | None = None
    stats: Buffer | None = None
    weight: Buffer | None = None
    bias: Buffer | None = None
    slopes: Buffer | None = None
    grad_weight: Buffer | None = None
    grad_bias: Buffer | None = None
    grad_slopes: Buffer | None = None
    slope: float = 0.0


class WalkPlan(NamedTuple):
    """Mirrors `WalkPlan` in batch_norm/kernels/walk.cuh."""

    channels: Divisor
    row_segments: int
    images: int
    plane_size: int
    block_images: int
    block_pixels: int
    column_tiles: Divisor
    plane_pieces: Divisor
    accesses_per_image: Divisor
    row_threads: Divisor
    partial_count: int
    reversed: bool
    reduction: BlockReduction
    dense_strides: Strides


class EpiloguePlan(NamedTuple):
    """Mirrors `EpiloguePlan` in batch_norm/kernels/epilogue.cuh."""

    activation: int
    activation_first: bool
    slope_stride: int
    scale_stride: int
    slopes_offset: int
    image_size: Divisor
    capped_image_size: Divisor


class ForwardLayerIntegers(NamedTuple):
    """Mirrors the end of `ForwardLayer` in batch_norm/kernels/forward.cu."""

    channels: int
    has_image_dtype: bool
    cumulative: bool


class ForwardIntegers(NamedTuple):
    """Mirrors the end of `ForwardArgs` in batch_norm/kernels/forward.cu."""

    layer: ForwardLayerIntegers
    stage: int
    epilogue: EpiloguePlan
    walk: WalkPlan
    residual_strides: Strides


class BackwardLayerIntegers(NamedTuple):
    """Mirrors the end of `BackwardLayer` in batch_norm/kernels/backward.cu."""

    channels: int
    has_image_dtype: bool


class BackwardIntegers(NamedTuple):
    """Mirrors the end of `BackwardArgs` in batch_norm/kernels/backward.cu."""

    layer: BackwardLayerIntegers
    stage: int
    epilogue: EpiloguePlan
    extra_is_output: bool
    training: bool
    walk: WalkPlan
    grad_strides: Strides
    extra_strides: Strides


class MergeLaunchIntegers(NamedTuple):
    """Mirrors the end of `StatisticsArgs` and `SumsArgs` in batch_norm/kernels/forward.cu and backward.cu."""

    layer: ForwardLayerIntegers | BackwardLayerIntegers
    merge: MergePlan
