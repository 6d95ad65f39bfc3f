"""Runs the audit, prints it, and checks or updates the stored one."""

import itertools
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from .. import workloads
from ..workloads import BACKENDS, DIRECTIONS, LAYOUTS, Workload
from . import (
    backends,
    findings,
    host_time,
    interpreted,
    machine_code,
    passes,
    records,
    regressions,
    tables,
    traffic,
    variants,
)
from .records import Audit, Pass


class Selection(NamedTuple):
    """What to audit. An empty field means the default. Naming workloads leaves out the whole models."""

    patterns: Sequence[str] = ()
    layouts: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    backends: Sequence[str] = ()


def run(selection: Selection) -> Audit:
    known = {each.id: each for each in workloads.load()}
    chosen = [known[name] for name in workloads.matching(selection.patterns, known)]
    layouts, dtypes = selection.layouts or tuple(LAYOUTS), selection.dtypes or ("bfloat16",)
    names = selection.backends or BACKENDS

    audit = Audit(_passes(chosen, layouts, dtypes, names))
    for backend in names:
        for layer, ratio in host_time.ratios(chosen, backend).items():
            audit.host_ratios.setdefault(layer, {})[backend] = ratio

    # The interpreter has to be chosen before Triton is imported, so it gets a fresh process.
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, interpreted.prepare) as pool:
        checks = pool.submit(interpreted.count, chosen, layouts, dtypes[0]) if "triton" in names else None
        for layout, backend in itertools.product(() if selection.patterns else layouts, names):
            for scenario, count in variants.count(layout, backend).items():
                audit.variants.setdefault(scenario, {})[backend] = count
        audit.byte_checks = checks.result() if checks else {}
    return audit


def _passes(
    chosen: Sequence[Workload], layouts: Sequence[str], dtypes: Sequence[str], names: Sequence[str]
) -> list[Pass]:
    compilers = {backend: backends.compiler(backend) for backend in names}
    cases = list(itertools.product(chosen, layouts, dtypes, names))
    traces = [passes.trace(*case) for case in cases]
    compiled = machine_code.compile_all(
        step.call for case in traces for trace in case for step in trace.steps
    )
    eager = {(each.id, dtype): traffic.eager(each, dtype) for each in chosen for dtype in dtypes}

    audited = []
    for (workload, layout, dtype, backend), both in zip(cases, traces, strict=True):
        host = host_time.per_call(workload, layout, dtype, backend)
        for index, (direction, trace) in enumerate(zip(DIRECTIONS, both, strict=True)):
            codes = [compiled[step.call.variant] for step in trace.steps]
            found = Pass(
                *(workload.id, workload.group, layout, dtype, backend, direction, compilers[backend]),
                workload.input_bytes(dtype),
                workload.floor_bytes(dtype, direction),
                *eager[workload.id, dtype][index],
                round(host[index], 1),
                trace.torch_ops,
                list(map(passes.describe, trace.steps, codes)),
            )
            found.findings = list(findings.find(workload, found, trace.steps, codes))
            audited.append(found)
    return audited


def _show(audit: Audit, every_pass: bool) -> None:
    for backend in tables.backends(audit) if every_pass else ():
        own = [each for each in audit.passes if each.backend == backend]
        print(f"{backend}, compiled by {own[0].compiler}", tables.passes(own, True), sep="\n\n", end="\n\n")
        print(tables.misses(own), end="\n\n")
    summaries = tables.rules(audit, True), tables.targets(audit, True), tables.byte_checks(audit)
    print(*([tables.LEGEND] if every_pass else []), *summaries, sep="\n\n")


def command(selection: Selection, folder: Path, check: bool, update: bool) -> bool:
    """Return whether the model of bytes holds and, with `check`, no figure is worse than the stored one."""
    path = folder / records.FILE_NAME
    merges = update and any(selection) and path.exists()
    stored = records.read(path) if check or merges else Audit()
    audit = run(selection)
    _show(audit, every_pass=not check)
    if update:
        records.write(path, stored.updated(audit))
        print(f"\nWrote {path}")
    worse = list(regressions.find(audit, stored)) if check else []
    if check:
        for name in sorted(
            {each.compiler for each in audit.passes} - {each.compiler for each in stored.passes}
        ):
            print(f"\nNothing stored was compiled by {name}, so its machine code is not compared.")
        advice = "\nIf that is intended, run `python -m perf audit --update` and `python -m perf report`."
        print("", *worse, advice if worse else "No figure is worse than the stored one.", sep="\n")
    return not worse and not tables.wrong_models(audit)
