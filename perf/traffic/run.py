"""Counts each model's step, stock and fused, prints the figures, and updates the stored ones."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import gpu_nn2d

from ..common.errors import UsageError
from ..common.text import progress
from . import count, models, records, tables
from .count import Move
from .goals import GOALS, goal_for
from .records import StepTraffic

# The forms in which a model is counted, and the arguments that `fuse` gets for each but the first.
STOCK, FUSED, KEEP_DTYPE, KEEP_BOTH = "stock", "fuse", "keep_dtype", "and keep_layout"
_OPTIONS = {FUSED: {}, KEEP_DTYPE: {"keep_dtype": True}, KEEP_BOTH: {"keep_dtype": True, "keep_layout": True}}


class TrafficSelection(NamedTuple):
    """What to count. An empty field means the default."""

    names: Sequence[str] = ()
    shape: Sequence[int] = ()
    layout: str = ""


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
    for form, options in _OPTIONS.items():
        moves[form] = count.step(gpu_nn2d.fuse(gpu_nn2d.revert(model), **options), shape, layout)
    totals = {form: sum(move.bytes for move in own) for form, own in moves.items()}
    step = StepTraffic(
        model=name,
        part=part,
        shape=shape_text,
        layout=layout,
        stock_bytes=totals[STOCK],
        fused_bytes=totals[FUSED],
        keep_dtype_bytes=totals[KEEP_DTYPE],
        keep_both_bytes=totals[KEEP_BOTH],
    )
    return Counted(step, moves)


def _show_breakdown(counted: Counted) -> None:
    step, moves = counted
    forms = [STOCK, FUSED]
    forms += [KEEP_DTYPE] * (step.keep_dtype_bytes != step.fused_bytes)
    forms += [KEEP_BOTH] * (step.keep_both_bytes != step.keep_dtype_bytes)
    by_op = tables.by_op({form: moves[form] for form in forms})
    by_site = tables.by_site(moves[forms[-1]])
    print(f"{step.model}, {step.shape} {step.layout}", by_op, by_site, sep="\n\n", end="\n\n")


def command(selection: TrafficSelection, folder: Path, breakdown: bool, update: bool) -> None:
    """Print a line for each model. With `update`, also store the figures in `folder`."""
    if any(size < 1 for size in selection.shape):
        raise UsageError(f"every size in --shape must be at least 1, not {list(selection.shape)}")
    path = folder / records.FILE_NAME
    stored = records.read(path) if update and path.exists() else []
    steps = []
    cases = [
        (name, layout)
        for name in selection.names or GOALS
        for layout in ((selection.layout,) if selection.layout else goal_for(name).layouts)
    ]
    for name, layout in progress(cases, " ".join):
        counted = measure(name, selection.shape, layout)
        steps.append(counted.step)
        if breakdown:
            _show_breakdown(counted)
    print("Bytes of a training step outside its convolutions, under bfloat16 autocast. Counted, not timed.")
    print("", tables.summary(steps, aligned=True), tables.parts(steps), sep="\n")
    if update:
        records.write(path, {step.case: step for step in (*stored, *steps)}.values())
        print(f"\nWrote {path}")
