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
from ..networks import GENERATORS
from . import cases, comparison, environment, models, precompile, results
from .cases import LayerBenchCase
from .clock import Clock
from .measure import error_note, measure
from .models import ModelBenchCase
from .results import FAILED, OK, REHEARSED, Row

BenchCase = LayerBenchCase | ModelBenchCase
CONTENDERS = tuple(dict.fromkeys((*cases.CONTENDERS, *models.CONTENDERS, models.KEEPING)))

# A large workload for each layer.
QUICK_LAYERS = (
    "bn_r50_l1_tail",
    "lrn_alexnet1",
    "cmlrn_googlenet2",
    "softmax_c21",
    "pad_video_vae",
    "pool_psp_6_overlap",
    "gn_vae_1024",
    "in_dynunet",
    "ce_cityscapes",
    "reflect_cyclegan_out",
)
# A quick run must end within six minutes. It starts no case after this time, which leaves its last case more
# than a minute.
_QUICK_SECONDS = 280


@dataclass
class BenchSelection:
    """What to run. An empty field means everything."""

    patterns: Sequence[str] = ()
    layouts: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    contenders: Sequence[str] = ()
    quick: bool = False
    sweep: Sequence[str] | None = None  # None: no sweep. Empty: a sweep of the default settings.
    without: Sequence[str] = ()  # contenders to leave out

    def cases(self, full_size: bool) -> list[BenchCase]:
        """Return the cases in the order in which they run. A rehearsal does not use `full_size`."""
        known = {workload.id: workload if full_size else workload.shrunk() for workload in workloads.load()}
        patterns = self.patterns or ((*QUICK_LAYERS, models.MODELS[0]) if self.quick else ())
        names = workloads.matching(patterns, (*known, *models.MODELS, *GENERATORS))
        layouts = self.layouts or tuple(workloads.LAYOUTS)
        usual_dtypes = models.HALF_DTYPES if self.quick else tuple(workloads.DTYPES)
        dtypes = self.dtypes or (usual_dtypes if self.sweep is None else usual_dtypes[:1])
        # Workloads vary fastest, so that a run which is cut short has seen every layer.
        combinations = [
            (known[name], layout, dtype)
            for dtype in dtypes
            for layout in layouts
            for name in names
            if name in known
        ]
        if self.sweep is not None:
            from . import sweep  # It imports Triton.

            for setting in self.sweep:
                sweep.parse(setting)  # A bad setting is reported before anything is timed.
            settings = self.sweep or sweep.DEFAULT_SETTINGS
            return [sweep.SweepBenchCase(*combination, settings) for combination in combinations]
        layer_cases = [LayerBenchCase(*combination) for combination in combinations]
        model_cases = [
            case
            for name in names
            if name not in known
            for case in models.cases(name, self.dtypes or models.HALF_DTYPES, layouts, full_size)
        ]
        # A quick run may not get to its last cases, and training steps are what users ask about first.
        return [*model_cases, *layer_cases] if self.quick else [*layer_cases, *model_cases]

    def names(self, case: BenchCase) -> list[str]:
        """Return the contenders of a case that are selected."""
        names = [name for name in case.names() if name not in self.without]
        if self.contenders and case.kind != "sweep":
            return [name for name in names if name in self.contenders]
        return [name for name in names if not (self.quick and name in case.slow_names())]


def run(selection: BenchSelection, clock: Clock, folder: Path, again: bool = False) -> list[Row]:
    """Measure the selection, and return its rows, including those that an earlier run of this setup wrote."""
    deadline = time.monotonic() + (_QUICK_SECONDS if selection.quick else math.inf)
    chosen = [case for case in selection.cases(clock.is_gpu) if selection.names(case)]
    if not chosen:
        raise UsageError(
            "the filters leave nothing to run; classifiers run in nhwc only, and no model is swept"
        )
    common = environment.setup_columns(clock.name)
    path = results.path_for(folder, clock.name)
    setup = common["gpu"], common["versions"], common["source"]
    earlier = [row for row in results.read(path) if row.setup == setup and not again]

    def rows_of(case: BenchCase) -> list[Row]:
        columns = case.columns()
        key = case.kind, columns["workload"], columns["shape"], case.layout, case.dtype
        return [row for row in earlier if row.case == key]

    pending = [(case, _pending(case, selection.names(case), rows_of(case))) for case in chosen]
    if selection.quick and clock.is_gpu:
        # "fused-graph" replays the kernels of "fused", so it has none of its own to compile. A sweep's other
        # contenders are not in OURS: they compile under their own settings.
        ours = set(comparison.OURS) - {"fused-graph"}
        precompile.run([(case, name) for case, names in pending for name in names if name in ours])

    rows: list[Row] = []
    for case, names in progress(pending, lambda case_and_names: _label(case_and_names[0])):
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


def _label(case: BenchCase) -> str:
    columns = case.columns()
    return f"{columns['workload']} {columns['shape']} {case.layout} {case.dtype}"


def _pending(case: BenchCase, names: list[str], done: list[Row]) -> list[str]:
    """Return the contenders to measure, given the rows that the case already has.

    If any contender is missing, all that have not failed run again, so that they are timed side by side.
    """
    status = {(row.contender, row.direction): row.status for row in done}
    if all((name, direction) in status for name in names for direction in case.floors(name)):
        return []
    failed = {name for (name, _), outcome in status.items() if outcome not in (OK, REHEARSED)}
    return [name for name in names if name not in failed]


def _measure(case: BenchCase, names: list[str], clock: Clock, common: dict[str, str]) -> list[Row]:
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
        contenders, pool = case.build(names, clock)
    except Exception as error:
        note = f"in set-up: {error_note(error)}"
        return [row for name in names for row in rows(name, FAILED, note, lambda _: {})]
    measured = []
    for measurement in measure(contenders, pool, clock):
        status = REHEARSED if measurement.status == OK and not clock.is_gpu else measurement.status
        measured += rows(measurement.contender.name, status, measurement.note, measurement.figures)
    return measured
