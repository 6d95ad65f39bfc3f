"""Chooses the instantiation that a launch runs, and turns a tiling and a stage into that launch.

Most options are run-time values. Only these make the compiler run again:

| Template argument | Values |
|---|---|
| `T`, `Y` | x's dtype and y's. They differ only where half input gives float32 output |
| `V`, `BY_COLUMNS` | The walk: see `traversal.py` |
| `EXTENDED` | Whether the kernel has the rarer parts of the epilogue: see `kernels/epilogue.cuh` |
"""

from typing import NamedTuple

import torch

from ..._norm_arguments import Epilogue
from ..._schedule import Buffer
from ..common.norm_plan import Stage
from ..common.reduction_plan import MergePlan, shared_bytes
from ..planning import MAX_THREADS, ImageBatch, Launch
from ..source import Kernel, instantiate
from .epilogue import epilogue_plan, needs_extended_kernel, slopes_bytes
from .structs import (
    BackwardIntegers,
    BackwardLayerIntegers,
    EpiloguePlan,
    ForwardIntegers,
    ForwardLayerIntegers,
    MergeLaunchIntegers,
)
from .tiling import Tiling

_FORWARD_FILE, _BACKWARD_FILE = "batch_norm/kernels/forward.cu", "batch_norm/kernels/backward.cu"


class Kernels(NamedTuple):
    """The two kernels of one pass. Each launch's tiling completes the tile kernel's template arguments."""

    dense: ImageBatch
    output_dtype: torch.dtype
    extended: bool
    file: str
    tile_template: str
    merge_kernel: Kernel
    partial_values: int  # the fields of `Moments` or `Sums`

    @classmethod
    def forward(cls, dense: ImageBatch, output_dtype: torch.dtype, epilogue: Epilogue[Buffer]) -> "Kernels":
        return cls(
            dense,
            output_dtype,
            extended=output_dtype is not dense.dtype or needs_extended_kernel(epilogue),
            file=_FORWARD_FILE,
            tile_template="batch_norm_forward",
            merge_kernel=instantiate(_FORWARD_FILE, "batch_norm_statistics", dense.dtype),
            partial_values=4,
        )

    @classmethod
    def backward(cls, dense: ImageBatch, output_dtype: torch.dtype, epilogue: Epilogue[Buffer]) -> "Kernels":
        extended = output_dtype is not dense.dtype or needs_extended_kernel(epilogue)
        return cls(
            dense,
            output_dtype,
            extended=extended,
            file=_BACKWARD_FILE,
            tile_template="batch_norm_backward",
            merge_kernel=instantiate(_BACKWARD_FILE, "batch_norm_sums", dense.dtype, extended),
            partial_values=3 if extended else 2,
        )

    def epilogue_plan(self, tiling: Tiling, stage: Stage, epilogue: Epilogue[Buffer]) -> EpiloguePlan:
        """The slopes come last in shared memory, after the table and the reduction's scratch."""
        reduced_values = tiling.traversal.thread_channels * self.partial_values if stage.reduces else 0
        slopes_offset = shared_bytes(self.dense, tiling.block, reduced_values)
        return epilogue_plan(epilogue, self.dense, slopes_offset=slopes_offset)

    def tile_launch(self, tiling: Tiling, integers: ForwardIntegers | BackwardIntegers) -> Launch:
        dense, traversal, epilogue = self.dense, tiling.traversal, integers.epilogue
        assert integers.stage == Stage.NO_REDUCTION or self.output_dtype is dense.dtype
        # The scalar plane walk is the scalar column walk with tiles of one column, so one kernel can do both.
        # Only the plain kernels have a variant for each, which saves a few registers.
        by_columns = traversal.by_columns or (self.extended and not traversal.vectorized)
        template_arguments = dense.dtype, self.output_dtype, traversal.vector_size, by_columns, self.extended
        own_bytes = slopes_bytes(epilogue, dense, tiling) if self.extended else 0
        return Launch.of(
            instantiate(self.file, self.tile_template, *template_arguments),
            grid=tiling.grid,
            block=tiling.block,
            shared_bytes=epilogue.slopes_offset + own_bytes,
            integers=integers,
        )

    def merge_launch(self, partial_count: int, layer: ForwardLayerIntegers | BackwardLayerIntegers) -> Launch:
        merge = MergePlan.of(self.dense.channels, partial_count)
        return Launch.of(
            self.merge_kernel,
            grid=merge.grid,
            shared_bytes=shared_bytes(self.dense, MAX_THREADS, reduced_values=self.partial_values),
            integers=MergeLaunchIntegers(layer, merge),
        )
