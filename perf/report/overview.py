"""The report's opening: one line for each thing that a user asks first, and how its answer was obtained."""

from collections.abc import Sequence
from statistics import geometric_mean
from typing import NamedTuple

from ..bench.comparison import compare
from ..common.text import table
from ..host.records import INFERENCE, MODEL, HostTimes
from ..traffic.goals import label
from ..workloads import BACKENDS
from . import cpu_sections, targets
from .stored import StoredResults

# The overview takes traffic to be unchanged unless it changes by this fraction or more.
_NOTABLE_CHANGE = 0.05


class _Line(NamedTuple):
    topic: str
    method: str
    result: str


def section(results: StoredResults) -> list[str]:
    if results.rows_by_gpu:
        opening = (
            f"**Timed on {', '.join(results.rows_by_gpu)}.** GPU times are only in the sections named "
            '"Timed on". Every other figure is counted, modelled, or timed on a CPU.'
        )
    else:
        opening = (
            "**Nothing has been timed on a GPU.** No figure on this page is a GPU time, so none shows that "
            "a model runs faster."
        )
    lines = [
        *_speed(results),
        _step_traffic(results),
        _traffic(results),
        _memory(results),
        _host_time(results.host),
        _first_use(results.host),
        _targets(results),
    ]
    words = (
        "*Stock* and *eager* both mean PyTorch's own layers, without `torch.compile`. `triton` and `cupy` "
        "are our two backends. `python -m perf report` writes this page, and docs/performance.md gives the "
        "methods."
    )
    return [opening, table(("Topic", "How it is known", "Result"), lines), words]


def _missing(topic: str, command: str) -> _Line:
    return _Line(topic, "**not measured**", f"`python -m perf {command}` would measure it.")


def _between(values: Sequence[float], template: str = "{:.2f}") -> str:
    low, high = template.format(min(values)), template.format(max(values))
    return low if low == high else f"{low} to {high}"


def _speed(results: StoredResults) -> list[_Line]:
    if not results.rows_by_gpu:
        count = len(targets.on_gpu([], []))
        result = f"Unknown. All {count} [targets that need a GPU](#targets-that-need-a-gpu) are unmeasured."
        return [_Line("Speed on a GPU", "**not measured**", result)]
    lines = []
    for gpu, rows in results.rows_by_gpu.items():
        layers, models = compare(rows, "layer"), compare(rows, "model")
        sentences = []
        for backend in BACKENDS:
            if speedups := [speedup for case in layers if (speedup := case.speedup(backend))]:
                sentences.append(f"Layers on {backend} run {_between(speedups)} times as fast as eager.")
        if speedups := [speedup for case in models if (speedup := case.speedup("fused", column="wall_us"))]:
            sentences.append(f"Fused training steps run {_between(speedups)} times as fast, in wall time.")
        sentences.append(f"Targets: {targets.tally(targets.on_gpu(layers, models))}.")
        lines.append(_Line(f"Speed on {gpu}", "timed on that GPU", " ".join(sentences)))
    return lines


def _step_traffic(results: StoredResults) -> _Line:
    if not results.steps:
        return _missing("Traffic of whole steps", "traffic --update")
    plain, kept = (
        _between([step.removed(keep_dtype) for step in results.steps], "{:.0%}")
        for keep_dtype in (False, True)
    )
    result = f"Of the bytes moved outside convolutions, `fuse` removes {plain}, or {kept} with `keep_dtype`."
    if least := [label(step) for step in results.steps if step.removed(keep_dtype=True) < _NOTABLE_CHANGE]:
        result += f" Next to nothing is gained on: {', '.join(least)}."
    return _Line("[Traffic of whole steps](#traffic-of-whole-steps)", "counted from shapes", result)


def _traffic(results: StoredResults) -> _Line:
    ratios = cpu_sections.traffic_ratios(results.audit) if results.audit else {}
    if not ratios:
        return _missing("Memory traffic", "audit --update")
    sentences = []
    for group, by_backend in ratios.items():
        change = geometric_mean([ratio for own in by_backend.values() for ratio in own]) - 1
        if abs(change) >= _NOTABLE_CHANGE:
            name = cpu_sections.GROUP_NAMES.get(group, group)
            amount = f"{abs(change):.0%} {'less' if change < 0 else 'more'}"
            sentences.append(f"{name[0].upper()}{name[1:]}: {amount} than eager.")
    if len(sentences) < len(ratios):
        sentences.append(f"{'Other' if sentences else 'All'} layers: about the same as eager's lower bound.")
    return _Line("[Memory traffic](#memory-traffic)", "modelled from shapes", " ".join(sentences))


def _memory(results: StoredResults) -> _Line:
    if not results.memory:
        return _missing("Memory kept for backward", "saved-memory --update")
    models = sorted(results.memory, key=lambda row: row.change)
    changes = ", ".join(f"{row.model} {row.change:+.1%}" for row in models)
    topic = "[Memory kept for backward](#memory-kept-for-backward)"
    return _Line(topic, "counted from shapes", f"After `fuse`: {changes}.")


def _host_time(host: HostTimes) -> _Line:
    if not host.ratios:
        return _missing("Host time", "host --update")
    sentences = [
        f"{subject} takes {_between(ratios)} times stock's CPU time."
        for group, subject in ((MODEL, "A fused training step"), (INFERENCE, "Inference"))
        if (ratios := [row.ratio for row in host.ratios if row.group == group])
    ]
    sentences.append("Convolutions are left out." if sentences else "Only single layers were timed.")
    return _Line("[Host time](#host-time)", "timed on a CPU", " ".join(sentences))


def _first_use(host: HostTimes) -> _Line:
    if not host.first_use:
        return _missing("First use", "host first_use --update")
    waits = []
    for backend in dict.fromkeys(row.backend for row in host.first_use):
        seconds = [row.seconds for row in host.first_use if row.backend == backend]
        waits.append(f"{_between(seconds, '{:.1f}')} s on {backend}")
    models = ", ".join(dict.fromkeys(row.case for row in host.first_use))
    result = f"With empty caches, the first step of {models} takes {', and '.join(waits)}."
    return _Line("[First use](#first-use)", "timed on a CPU", f"{result} That is when its kernels compile.")


def _targets(results: StoredResults) -> _Line:
    known = targets.without_gpu(results)
    result = f"{targets.tally(known)}."
    if missed := [target.topic for target in known if target.status == targets.MISSED]:
        result += f" Missed by some cases: {', '.join(missed)}."
    if results.audit:
        result += f" Kernels were audited only for an H100, in {cpu_sections.listed(results.audit, 'dtype')}."
    return _Line(
        "[Targets that need no GPU](#targets-that-need-no-gpu)", "counted, modelled or timed on a CPU", result
    )
