"""Chooses the cases, skips those already measured, and writes each one's rows as it ends."""

import gc
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import torch

from .. import workloads
from ..common.errors import UsageError
from ..common.text import progress
from . import cases, comparison, environment, models, precompile, results
from .cases import LayerBenchCase
from .clock import Clock
from .measure import error_note, measure
from .models import ModelBenchCase
from .results import FAILED, OK, REHEARSED, Row

Case = LayerBenchCase | ModelBenchCase
CONTENDERS = tuple(dict.fromkeys((*cases.CONTENDERS, *models.CONTENDERS)))

# A large workload for each layer.
QUICK_LAYERS = (
    "bn_r50_l1_tail",
    "lrn_alexnet1",
    "cmlrn_googlenet2",
    "softmax_c21",
    "pad_video_vae",
    "pool_psp_6_overlap",
)
# A quick run starts no case after this, which leaves the last one over a minute of the six.
_QUICK_SECONDS = 280


@dataclass
class BenchSelection:
    """What to run. An empty field means everything."""

    patterns: Sequence[str] = ()
    layouts: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    contenders: Sequence[str] = ()
    quick: bool = False
    sweep: Sequence[str] | None = None
    without: Sequence[str] = ()  # contenders

    def cases(self, full_size: bool) -> list[Case]:
        known = {each.id: each if full_size else each.shrunk() for each in workloads.load()}
        patterns = self.patterns or ((*QUICK_LAYERS, models.MODELS[0]) if self.quick else ())
        names = workloads.matching(patterns, (*known, *models.MODELS))
        layouts = self.layouts or tuple(workloads.LAYOUTS)
        usual = models.HALF_DTYPES if self.quick else tuple(workloads.DTYPES)
        dtypes = self.dtypes or (usual if self.sweep is None else usual[:1])
        # Workloads vary fastest, so that a run which is cut short has seen every layer.
        grid = [(known[n], layout, d) for d in dtypes for layout in layouts for n in names if n in known]
        if self.sweep is not None:
            from . import sweep

            for setting in self.sweep:
                sweep.parse(setting)
            return [sweep.SweepBenchCase(*each, self.sweep or sweep.DEFAULT_SETTINGS) for each in grid]
        layer_cases = [LayerBenchCase(*each) for each in grid]
        batches = (models.BATCH[0], *models.SMALL_BATCHES)
        shapes = [(batch, *models.BATCH[1:]) for batch in batches] if full_size else [models.REHEARSAL_BATCH]
        steps = [
            ModelBenchCase(name, dtype, shape)
            for shape in shapes
            for dtype in self.dtypes or models.HALF_DTYPES
            for name in names
            if name not in known and ModelBenchCase.layout in layouts
        ]
        # A quick run may not get to its last cases, and training steps are what users ask about first.
        return [*steps, *layer_cases] if self.quick else [*layer_cases, *steps]

    def names(self, case: Case) -> list[str]:
        names = [name for name in case.names() if name not in self.without]
        if self.contenders and case.kind != "sweep":
            return [name for name in names if name in self.contenders]
        return [name for name in names if not (self.quick and name in case.slow_names())]


def run(selection: BenchSelection, clock: Clock, folder: Path, again: bool = False) -> list[Row]:
    """Return the selection's rows: those measured now, and those of an earlier run of the same setup."""
    deadline = time.monotonic() + (_QUICK_SECONDS if selection.quick else math.inf)
    chosen = [case for case in selection.cases(clock.is_gpu) if selection.names(case)]
    if not chosen:
        raise UsageError("the filters leave nothing to run; whole models run in nhwc only, and are not swept")
    common = environment.setup_columns(clock.name)
    path = results.path_for(folder, clock.name)
    setup = common["gpu"], common["versions"], common["source"]
    earlier = [row for row in results.read(path) if row.setup == setup and not again]

    def rows_of(case: Case) -> list[Row]:
        columns = case.columns()
        key = case.kind, columns["workload"], columns["shape"], case.layout, case.dtype
        return [row for row in earlier if row.case == key]

    pending = [(case, _pending(case, selection.names(case), rows_of(case))) for case in chosen]
    if selection.quick and clock.is_gpu:
        # A graph replays the kernels of "fused". A sweep's contenders compile under their own settings.
        ours = set(comparison.OURS) - {"fused-graph"}
        precompile.run([(case, name) for case, names in pending for name in names if name in ours])

    rows: list[Row] = []
    for case, names in progress(pending, lambda each: _label(each[0])):
        rows += rows_of(case)
        if not names:
            continue
        if time.monotonic() > deadline:
            print(f"Out of time before {_label(case)}. Run the command again to go on.")
            break
        with clock.running():
            fresh = _measure(case, names, clock, common)
            results.append(path, fresh)
        rows += fresh
        if not clock.is_usable():
            raise UsageError(
                f"an error in {_label(case)} left CUDA unusable in this process. It is recorded in {path}; "
                "run the command again to go on without that contender"
            )
    print(f"Rows are in {path}")
    return rows


def _label(case: Case) -> str:
    columns = case.columns()
    return f"{columns['workload']} {columns['shape']} {case.layout} {case.dtype}"


def _pending(case: Case, names: list[str], done: list[Row]) -> list[str]:
    """If any contender is missing, all that have not failed run again, so that they stay side by side."""
    status = {(row.contender, row.direction): row.status for row in done}
    if all((name, direction) in status for name in names for direction in case.floors(name)):
        return []
    failed = {name for (name, _), each in status.items() if each not in (OK, REHEARSED)}
    return [name for name in names if name not in failed]


def _measure(case: Case, names: list[str], clock: Clock, common: dict[str, str]) -> list[Row]:
    date = datetime.now(timezone.utc).isoformat(timespec="seconds")
    columns: dict[str, Any] = {**common, **case.columns(), "date": date}
    columns.update(kind=case.kind, layout=case.layout, dtype=case.dtype)

    def rows(name: str, status: str, note: str, figures: Callable[[str], dict[str, Any]]) -> list[Row]:
        outcome = {**columns, "contender": name, "status": status, "note": note}
        return [
            Row(**outcome, direction=direction, floor_bytes=floor, **figures(direction))
            for direction, floor in case.floors(name).items()
        ]

    if set(names) & set(models.COMPILED):
        torch.compiler.reset()  # Dynamo stops compiling a function that it has seen with many shapes.
    gc.collect()  # An earlier case's graphs must not be destroyed during a capture.
    try:
        contenders, samples = case.build(names, clock)
    except Exception as error:
        note = f"in set-up: {error_note(error)}"
        return [row for name in names for row in rows(name, FAILED, note, lambda _: {})]
    measured = []
    for entry in measure(contenders, samples, clock):
        status = REHEARSED if entry.status == OK and not clock.is_gpu else entry.status
        measured += rows(entry.contender.name, status, entry.note, entry.figures)
    return measured
