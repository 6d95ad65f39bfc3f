"""Which launches a batch norm makes."""

import enum
from typing import Any, NamedTuple

from .._plan_tools import cdiv, power_of_two
from .._schedule import Buffer, accumulator
from . import batch_norm_tiling as tilings
from .batch_norm_tiling import APPLYING_STEPS, REDUCING_STEPS, Tiling
from .plan import THREADS, Device, Launch, Operand, divisor
from .source import instantiate

# In the order of `Activation` in activation.cuh.
ACTIVATIONS = (None, "relu", "relu6", "leaky_relu", "hardswish", "silu", "gelu_tanh", "gelu")

_TABLE_VALUES = 5  # as in batch_norm_walk.cuh


class Stage(enum.IntEnum):
    """What one launch does. The kernels' comments describe each."""

    REDUCE = 0
    APPLY = 1
    WHOLE = 2
    FROZEN = 3


class Plan(NamedTuple):
    """Up to three launches, in order."""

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

    def shared_bytes(self, dense: Operand, lanes: int) -> int:
        values = THREADS * _TABLE_VALUES + lanes * (THREADS + 1) * self.total_values
        return values * accumulator(dense.dtype).itemsize

    def tiles(self, dense: Operand, tiling: Tiling, stage: Stage, layer: Any, *settings: int) -> Launch:
        walk = tiling.walk
        return Launch.of(
            instantiate(self.file, self.tile_kernel, dense.dtype, walk.pack, walk.columns),
            tiling.grid,
            self.shared_bytes(dense, walk.lanes if stage in (Stage.REDUCE, Stage.WHOLE) else 0),
            layer,
            stage,
            settings,
            tiling.fields(reverse=stage is Stage.APPLY),
        )

    def merge(self, dense: Operand, parts: int, layer: Any) -> Launch:
        rows = min(THREADS, power_of_two(cdiv(parts, 2)))
        slots = THREADS // rows
        return Launch.of(
            instantiate(self.file, self.merge_kernel, dense.dtype),
            cdiv(dense.channels, slots),
            self.shared_bytes(dense, 1),
            layer,
            (dense.channels, parts, divisor(slots), tilings.fold(slots, rows, 1)),
        )


_FORWARD = _Direction("batch_norm.cu", "batch_norm_forward", "batch_norm_statistics", 4)
_BACKWARD = _Direction("batch_norm_backward.cu", "batch_norm_backward", "batch_norm_sums", 2)


def forward(
    x: Buffer,
    residual: Buffer | None,
    *,
    training: bool,
    activation: str | None,
    as_image: bool,
    cumulative: bool,
    shared: bool,
    device: Device,
) -> Plan:
    """`as_image`: per-channel tensors have x's dtype. `shared`: statistics span processes."""
    dense = Operand.of(x)
    operands = dense, Operand.of(residual or x)
    layer = dense.channels, as_image, cumulative

    def launch(tiling: Tiling, stage: Stage) -> Launch:
        return _FORWARD.tiles(dense, tiling, stage, layer, ACTIVATIONS.index(activation))

    applying = tilings.split(operands, device, APPLYING_STEPS)
    if not training:
        return Plan(launch(applying, Stage.FROZEN), wide=applying.walk.pack > 1)
    # A cumulative average reads the counter, which an earlier launch must have raised.
    whole = None if cumulative or shared else tilings.whole(operands, device)
    if whole:
        return Plan(launch(whole, Stage.WHOLE), wide=whole.walk.pack > 1)
    reducing = tilings.split((dense, dense), device, REDUCING_STEPS)
    return Plan(
        launch(reducing, Stage.REDUCE),
        _FORWARD.merge(dense, reducing.parts, layer),
        launch(applying, Stage.APPLY),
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
    stores_dz: bool,
    shared: bool,
    device: Device,
) -> Plan:
    """`like` describes the dense tensors, and `extra` the residual or, if `gated`, ReLU's output.

    `sums`: some result needs them. `stores_dz`: the last launch reads grad_residual for grad_output.
    """
    dense = Operand.of(like)
    operands = dense, Operand.of(grad_output), Operand.of(extra or like)
    layer = dense.channels, as_image

    def launch(tiling: Tiling, stage: Stage, activation: str | None = activation) -> Launch:
        return _BACKWARD.tiles(dense, tiling, stage, layer, ACTIVATIONS.index(activation), gated, training)

    applying = tilings.split(operands, device, APPLYING_STEPS)
    if not sums:
        return Plan(launch(applying, Stage.FROZEN))
    whole = None if shared else tilings.whole(operands, device)
    if whole:
        return Plan(launch(whole, Stage.WHOLE))
    reducing = tilings.split(operands, device, REDUCING_STEPS)
    if stores_dz:
        last = launch(tilings.split((dense,) * 3, device, APPLYING_STEPS), Stage.APPLY, None)
    else:
        last = launch(applying, Stage.APPLY)
    return Plan(
        launch(reducing, Stage.REDUCE),
        _BACKWARD.merge(dense, reducing.parts, layer),
        last if training else None,
        (reducing.parts, dense.channels, _BACKWARD.total_values),
    )
