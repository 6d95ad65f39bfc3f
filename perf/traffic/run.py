"""Counts each model's step, stock and fused, prints the figures, and updates the stored ones."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import gpu_nn2d

from ..common.errors import UsageError
from ..common.text import progress
from . import count, models, records, tables
from .count import Move
from .goals import GOALS
from .records import StepTraffic

STOCK, FUSED, KEEP_DTYPE = "stock", "fuse", "keep_dtype"  # the forms in which a model is counted


class TrafficSelection(NamedTuple):
    """What to count. An empty field means the default."""

    names: Sequence[str] = ()
    shape: Sequence[int] = ()
    layout: str = "nhwc"


class Counted(NamedTuple):
    step: StepTraffic
    moves: dict[str, list[Move]]  # by form


def measure(name: str, shape: Sequence[int] = (), layout: str = "nhwc") -> Counted:
    model, usual_shape, part = models.build(name)
    shape = tuple(shape or usual_shape)
    shape_text = "x".join(map(str, shape))
    try:
        count.step(model, shape, layout)  # A first step may fill caches, such as that of DETR's anchors.
    except (AssertionError, NotImplementedError, RuntimeError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UsageError(f"stock {name} does not run on a meta tensor of {shape_text}: {cause}") from error
    moves = {STOCK: count.step(model, shape, layout)}
    moves[FUSED] = count.step(gpu_nn2d.fuse(model), shape, layout)
    moves[KEEP_DTYPE] = count.step(gpu_nn2d.fuse(gpu_nn2d.revert(model), keep_dtype=True), shape, layout)
    totals = {form: sum(move.bytes for move in own) for form, own in moves.items()}
    step = StepTraffic(
        model=name,
        part=part,
        shape=shape_text,
        layout=layout,
        stock_bytes=totals[STOCK],
        fused_bytes=totals[FUSED],
        keep_dtype_bytes=totals[KEEP_DTYPE],
    )
    return Counted(step, moves)


def _show_breakdown(counted: Counted) -> None:
    step, moves = counted
    forms = [STOCK, FUSED] if step.keep_dtype_bytes == step.fused_bytes else [STOCK, FUSED, KEEP_DTYPE]
    by_op = tables.by_op({form: moves[form] for form in forms})
    print(f"{step.model}, {step.shape}", by_op, tables.by_site(moves[forms[-1]]), sep="\n\n", end="\n\n")


def command(selection: TrafficSelection, folder: Path, breakdown: bool, update: bool) -> None:
    """Print a line for each model. With `update`, also store the figures in `folder`."""
    if any(size < 1 for size in selection.shape):
        raise UsageError(f"every size in --shape must be at least 1, not {list(selection.shape)}")
    path = folder / records.FILE_NAME
    stored = records.read(path) if update and path.exists() else []
    steps = []
    for name in progress(selection.names or list(GOALS), str):
        counted = measure(name, selection.shape, selection.layout)
        steps.append(counted.step)
        if breakdown:
            _show_breakdown(counted)
    print("Bytes of a training step outside its convolutions, under bfloat16 autocast. Counted, not timed.")
    print("", tables.summary(steps, aligned=True), tables.parts(steps), sep="\n")
    if update:
        records.write(path, {step.case: step for step in (*stored, *steps)}.values())
        print(f"\nWrote {path}")
