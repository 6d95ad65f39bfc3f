"""Measures host times, prints them, and updates the stored ones."""

import importlib.metadata
import os
import platform
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from .. import workloads
from ..common.text import progress
from ..emulator.models import TIMM_MODEL
from ..networks import GENERATORS
from ..workloads import BACKENDS
from . import first_use, records, tables, timing
from .records import INFERENCE, MODEL, FirstUse, HostTimes, Ratio

MODELS = (
    "resnet50",
    "mobilenet_v3_large",
    "efficientnet_b0",
    "mobilenet_v2",
    "regnet_y_400mf",
    "densenet121",
    TIMM_MODEL,
    *GENERATORS,
)
FIRST_USE = "first_use"
_FIRST_USE_PROCESSES = 3


class HostSelection(NamedTuple):
    """What to measure. An empty field means all."""

    patterns: Sequence[str]
    backends: Sequence[str]
    rounds: int


class _HostCase(NamedTuple):
    group: str
    routine: Callable[[str | None], timing.Routine]  # builds ours on a backend, or stock's for None


def _cases() -> dict[str, _HostCase]:
    return {
        **{
            workload.id: _HostCase(workload.group, partial(timing.layer_routine, workload))
            for workload in workloads.load()
        },
        **{name: _HostCase(MODEL, partial(timing.model_routine, name)) for name in MODELS},
        **{
            f"{name}_inference": _HostCase(INFERENCE, partial(timing.model_routine, name, training=False))
            for name in MODELS
        },
    }


def run(selection: HostSelection) -> HostTimes:
    """Measure the selection. This must run under the stub driver."""
    cases = _cases()
    names = workloads.matching(selection.patterns, [*cases, FIRST_USE])
    backends, times = selection.backends or BACKENDS, HostTimes()
    for name in progress(names, str):
        if name != FIRST_USE:
            times.ratios += _ratios(name, cases[name], backends, selection.rounds)
            continue
        for backend in backends:
            wait = first_use.measure(backend, min(selection.rounds, _FIRST_USE_PROCESSES))
            cores = len(os.sched_getaffinity(0))
            times.first_use.append(
                FirstUse(
                    case=first_use.MODEL,
                    backend=backend,
                    versions=_versions(),
                    machine=_machine(),
                    cores=cores,
                    seconds=wait.seconds,
                    cpu_seconds=wait.cpu_seconds,
                )
            )
    return times


def _ratios(name: str, case: _HostCase, backends: Sequence[str], rounds: int) -> Iterator[Ratio]:
    stock_routine, *our_routines = map(case.routine, (None, *backends))
    stock, *ours = timing.compare(stock_routine, our_routines, rounds)
    for backend, reading in zip(backends, ours, strict=True):
        yield Ratio(
            case=name,
            group=case.group,
            backend=backend,
            versions=_versions(),
            machine=_machine(),
            microseconds=round(reading.microseconds, 1),
            stock_microseconds=round(stock.microseconds, 1),
            launches=reading.launches,
            stock_launches=stock.launches,
        )


def _versions() -> str:
    return f"torch {torch.__version__.partition('+')[0]}, Triton {importlib.metadata.version('triton')}"


def _machine() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text(encoding="utf-8"))
    return f"{name[1] if name else platform.machine()}, Python {platform.python_version()}"


def command(selection: HostSelection, folder: Path, update: bool) -> None:
    path = folder / records.FILE_NAME
    stored = records.read(path) if update and path.exists() else HostTimes()
    times = run(selection)
    if times.ratios:
        print(
            tables.every_case(times.ratios, aligned=True),
            tables.summary(times.ratios, aligned=True),
            tables.LEGEND,
            sep="\n\n",
        )
    if times.first_use:
        print(f"\n{tables.first_use(times.first_use, aligned=True)}")
    if update:
        records.write(path, stored.updated(times))
        print(f"\nWrote {path}")
