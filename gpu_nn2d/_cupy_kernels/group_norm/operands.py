"""Lays out a chunk of each of a launch's image tensors in shared memory. See `kernels/operand.cuh`."""

from typing import NamedTuple

from ..._schedule import Buffer
from ..common.reduction_plan import shared_bytes
from ..common.tile_plan import Runs, TileSize, aligned_copy, lay_out
from ..planning import VECTOR_BYTES, ImageBatch
from .structs import OperandPlan

STEP_PIXELS = 8  # as in kernels/sweep.cuh
_MAX_TOTAL_VALUES = 4  # The reductions' scratch is sized for the largest total, which is `Moments`.


class Operands(NamedTuple):
    """The image tensors of a launch, in the order of the kernel's struct. None stands for an absent one."""

    tensors: tuple[ImageBatch | None, ...]
    # For each tensor, the index of the one whose place in shared memory it has: its own, or that of an input.
    places: tuple[int, ...]
    staged: dict[int, ImageBatch]  # those that have a place of their own, by their index
    x: ImageBatch

    @classmethod
    def of(
        cls,
        x: Buffer,
        inputs: tuple[Buffer | None, ...],
        outputs: tuple[Buffer | None, ...],
        *,
        overwriting_outputs: int | None = None,
    ) -> "Operands":
        """An output overwrites an input that is laid out like it. `overwriting_outputs` limits how many."""
        tensors = tuple(tensor and ImageBatch.of(tensor) for tensor in (*inputs, *outputs))
        places = list(range(len(tensors)))
        for output in range(len(inputs), len(tensors))[:overwriting_outputs]:
            free = (i for i in range(len(inputs)) if tensors[i] == tensors[output] and places.count(i) == 1)
            places[output] = next(free, output)
        staged = {i: tensor for i, tensor in enumerate(tensors) if tensor and places[i] == i}
        return cls(tensors, tuple(places), staged, ImageBatch.of(x))

    @property
    def present(self) -> list[ImageBatch]:
        return [tensor for tensor in self.tensors if tensor]

    def chunk_bytes(self, channels: int, pixels: int) -> int:
        """Return about how much shared memory the chunks take. Each run gets a vector or so of padding."""
        return sum(
            channels * pixels * tensor.itemsize
            + VECTOR_BYTES * (pixels if tensor.channels_last else channels)
            for tensor in self.staged.values()
        )

    def fitting_pixels(self, channels: int, max_bytes: int) -> int:
        """Return the most pixels for which `chunk_bytes` is at most `max_bytes`."""
        fixed = self.chunk_bytes(channels, pixels=0)
        return (max_bytes - fixed) // (self.chunk_bytes(channels, pixels=1) - fixed)

    def lay_out(self, chunk: TileSize, *, block: int, rows: int, has_mask: bool) -> "Layout":
        """`chunk` is x's. The block's threads form `rows` rows."""
        sizes = {i: chunk._replace(tensor=tensor) for i, tensor in self.staged.items()}
        shared = lay_out(*sizes.values(), offset=reduction_bytes(self.x, block))
        vector_steps = [_has_vector_steps(size) for size in sizes.values()]
        # In NCHW a step's pixels must be consecutive to make up a byte of the mask.
        consecutive = any(vector_steps) or (has_mask and not self.x.channels_last)
        pixel_step = 1 if consecutive else rows
        plans = {
            i: OperandPlan(
                staging=staging,
                copy=aligned_copy(size, staging, block),
                step_bytes=pixel_step * staging.pixel_bytes,
                vector_step=vector_step,
            )
            for (i, size), staging, vector_step in zip(
                sizes.items(), shared.stagings, vector_steps, strict=True
            )
        }
        unused = next(iter(plans.values()))  # The kernel's struct has room for a plan of each absent tensor.
        return Layout(
            plans=tuple(plans.get(place, unused) for place in self.places),
            shared_bytes=shared.shared_bytes,
            row_pixels=STEP_PIXELS if consecutive else 1,
            pixel_step=pixel_step,
        )


class Layout(NamedTuple):
    plans: tuple[OperandPlan, ...]  # for each of the tensors
    shared_bytes: int
    row_pixels: int  # These two are as in `SweepPlan`.
    pixel_step: int


def reduction_bytes(x: ImageBatch, block: int) -> int:
    """Return the shared memory that comes before the chunks."""
    return shared_bytes(x, block, reduced_values=_MAX_TOTAL_VALUES)


def _has_vector_steps(chunk: TileSize) -> bool:
    """Chunks are whole steps unless the plane ends in one."""
    tensor = chunk.tensor
    whole_steps = not tensor.channels_last and tensor.plane_size % STEP_PIXELS == 0
    return whole_steps and Runs.of(chunk).are_whole_vectors(tensor)
