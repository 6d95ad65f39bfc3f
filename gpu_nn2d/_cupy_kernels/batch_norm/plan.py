"""Which launches a batch norm makes."""

import enum
from typing import Any, NamedTuple

from ..._gpu import Gpu
from ..._plan_tools import cdiv, next_power_of_two
from ..._schedule import Buffer
from ..planning import THREADS, Launch, Operand, divisor
from ..source import instantiate
from . import tiling as tilings
from .tiling import BACKWARD_WHOLE_STEPS, FORWARD_WHOLE_STEPS, Tiling

# In the order of `Activation` in activation.cuh.
ACTIVATIONS = (None, "relu", "relu6", "leaky_relu", "hardswish", "silu", "gelu_tanh", "gelu")


class Stage(enum.IntEnum):
    """What one launch does. The kernels' comments describe each."""

    REDUCE = 0
    APPLY = 1
    MERGE_AND_APPLY = 2
    WHOLE = 3
    FROZEN = 4


class Plan(NamedTuple):
    """Up to three launches, in order. With few partials, the last merges them itself."""

    first: Launch
    merge: Launch | None = None
    last: Launch | None = None
    partials: tuple[int, ...] = ()  # their shape
    wide: bool = False  # Only launches that move whole packs can write the ReLU mask.


class _Direction(NamedTuple):
    file: str
    tile_kernel: str
    merge_kernel: str
    total_values: int  # in a `Moments` or a `Sums`

    def tiles(
        self, dense: Operand, tiling: Tiling, stage: Stage, layer: Any, settings: tuple[int, ...], parts: int
    ) -> Launch:
        walk = tiling.walk
        folded = walk.lanes * self.total_values if stage in (Stage.REDUCE, Stage.WHOLE) else 0
        return Launch.of(
            instantiate(self.file, self.tile_kernel, dense.dtype, walk.pack, walk.columns),
            tiling.grid,
            tilings.shared_bytes(dense, tiling.block, folded),
            layer,
            stage,
            settings,
            tiling.fields(reverse=stage in (Stage.APPLY, Stage.MERGE_AND_APPLY), parts=parts),
            block=tiling.block,
        )

    def merge(self, dense: Operand, parts: int, layer: Any) -> Launch:
        rows = min(THREADS, next_power_of_two(cdiv(parts, 2)))
        slots = THREADS // rows
        return Launch.of(
            instantiate(self.file, self.merge_kernel, dense.dtype),
            cdiv(dense.channels, slots),
            tilings.shared_bytes(dense, THREADS, self.total_values),
            layer,
            (dense.channels, parts, divisor(slots), tilings.fold(slots, rows, 1, THREADS)),
        )


_FORWARD = _Direction("batch_norm/kernels/forward.cu", "batch_norm_forward", "batch_norm_statistics", 4)
_BACKWARD = _Direction("batch_norm/kernels/backward.cu", "batch_norm_backward", "batch_norm_sums", 2)


def forward(
    x: Buffer,
    residual: Buffer | None,
    *,
    training: bool,
    activation: str | None,
    as_image: bool,
    cumulative: bool,
    shared: bool,
    gpu: Gpu,
) -> Plan:
    """`as_image`: per-channel tensors have x's dtype. `shared`: statistics span processes."""
    dense = Operand.of(x)
    operands = dense, Operand.of(residual or x)
    layer = dense.channels, as_image, cumulative

    def launch(tiling: Tiling, stage: Stage, parts: int = 0) -> Launch:
        return _FORWARD.tiles(dense, tiling, stage, layer, (ACTIVATIONS.index(activation),), parts)

    applying = tilings.split(operands, gpu)
    if not training:
        return Plan(launch(applying, Stage.FROZEN), wide=applying.walk.pack > 1)
    # A cumulative average reads the counter, which an earlier launch must have raised.
    whole = (
        None
        if cumulative or shared
        else tilings.whole(operands, 2 + bool(residual), FORWARD_WHOLE_STEPS, gpu)
    )
    if whole:
        return Plan(launch(whole, Stage.WHOLE), wide=whole.walk.pack > 1)
    merged_parts = 0 if shared else applying.merged_parts
    reducing = tilings.split((dense, dense), gpu, _FORWARD.total_values, merged_parts)
    few = reducing.parts <= merged_parts
    return Plan(
        launch(reducing, Stage.REDUCE),
        None if few else _FORWARD.merge(dense, reducing.parts, layer),
        launch(applying, Stage.MERGE_AND_APPLY, reducing.parts) if few else launch(applying, Stage.APPLY),
        (reducing.parts, dense.channels, _FORWARD.total_values),
        applying.walk.pack > 1,
    )


def merge_processes(x: Buffer, processes: int, as_image: bool, cumulative: bool) -> Launch:
    dense = Operand.of(x)
    return _FORWARD.merge(dense, processes, (dense.channels, as_image, cumulative))


def backward(
    like: Buffer,
    grad_output: Buffer,
    extra: Buffer | None,
    *,
    training: bool,
    activation: str | None,
    gated: bool,
    as_image: bool,
    sums: bool,
    two_passes: bool,
    stores_dz: bool,
    shared: bool,
    gpu: Gpu,
) -> Plan:
    """`like` describes the dense tensors, and `extra` the residual or, if `gated`, ReLU's output.

    `sums`: some result needs them. `two_passes`: grad_input does.
    `stores_dz`: the last launch reads grad_residual for grad_output.
    """
    dense = Operand.of(like)
    operands = dense, Operand.of(grad_output), Operand.of(extra or like)
    layer = dense.channels, as_image

    def launch(tiling: Tiling, stage: Stage, activation: str | None = activation, parts: int = 0) -> Launch:
        settings = ACTIVATIONS.index(activation), gated, training
        return _BACKWARD.tiles(dense, tiling, stage, layer, settings, parts)

    if not sums:
        return Plan(launch(tilings.split(operands, gpu), Stage.FROZEN))
    whole = (
        None if shared else tilings.whole(operands, 3 + bool(extra) + stores_dz, BACKWARD_WHOLE_STEPS, gpu)
    )
    if whole:
        return Plan(launch(whole, Stage.WHOLE))
    applying = tilings.split((dense,) * 3 if stores_dz else operands, gpu)
    merged_parts = applying.merged_parts if two_passes and not shared else 0
    reducing = tilings.split(operands, gpu, _BACKWARD.total_values, merged_parts)
    few = reducing.parts <= merged_parts
    stage = Stage.MERGE_AND_APPLY if few else Stage.APPLY
    last = launch(applying, stage, None if stores_dz else activation, reducing.parts if few else 0)
    return Plan(
        launch(reducing, Stage.REDUCE),
        None if few else _BACKWARD.merge(dense, reducing.parts, layer),
        last if two_passes else None,
        (reducing.parts, dense.channels, _BACKWARD.total_values),
    )
