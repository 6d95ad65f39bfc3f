"""Gives a verdict on each target of docs/performance.md: those that need a GPU, and those that do not."""

from collections import Counter
from collections.abc import Sequence
from statistics import geometric_mean
from typing import NamedTuple

from ..audit import records as audit_records
from ..audit import tables as audit_tables
from ..audit.findings import RULES
from ..bench.comparison import Comparison
from ..bench.models import SMALL_BATCHES
from ..common.text import table
from ..host import tables as host_tables
from ..host.records import MODEL, Ratio
from ..traffic.goals import goal_of, label
from ..traffic.records import StepTraffic
from ..workloads import BACKENDS, DIRECTIONS, FUSED_GROUPS
from .stored import StoredResults

MET, MISSED, UNMEASURED = "met", "missed", "unmeasured"

# The targets on an H100. Speed-ups are over eager torch unless their names say otherwise.
MIN_COPY_FRACTION = 0.85  # of a copy's bandwidth, for inputs of `COPY_FRACTION_BYTES` and more
COPY_FRACTION_BYTES = 64_000_000
MIN_SPEEDUP = 0.95
MIN_MEAN_SPEEDUPS = {
    "fused BN": 1.7,
    "group norm": 1.7,
    "instance norm": 1.7,
    "LRN": 4,
    "softmax": 1.8,
    "cross-entropy": 1.8,
    "padding": 2,
    "non-global pooling": 3,
    "global pooling": 1,
}
MIN_SPEEDUP_OVER_COMPILE = 1.1
MIN_RESNET_SPEEDUP = 1.25
# What our peak memory may exceed stock's by, as fractions of the input's bytes. A fused norm may keep a
# mask of one bit for each 16-bit element. The norms and pooling may hold partials.
_MASK_FRACTION, _PARTIALS_FRACTION = 1 / 16, 0.1

# The audit's rules whose keys would not be understood alone.
_RULE_TOPICS = {
    "width": "access width",
    "programs": "idle SMs",
    "waves": "the last wave",
    "sectors": "sector use",
    "lines": "cache-line look-ups",
    "instructions": "instructions per byte",
    "waits": "loads issued together",
    "banks": "bank conflicts",
}


class Verdict(NamedTuple):
    status: str
    evidence: str = ""  # the text that follows the status, such as ": lowest 75%"

    def __str__(self) -> str:
        return ("**missed**" if self.status == MISSED else self.status) + self.evidence


class Target(NamedTuple):
    text: str
    verdicts: Sequence[Verdict | None]  # one for each of BACKENDS, or None where it does not apply
    topic: str = ""  # a few words that name it in the overview

    @property
    def status(self) -> str:
        """A target is met only if it is met on every backend."""
        statuses = {verdict.status for verdict in self.verdicts if verdict}
        return MISSED if MISSED in statuses else UNMEASURED if UNMEASURED in statuses else MET


def tally(targets: Sequence[Target]) -> str:
    """Return, for example, "5 met, 2 missed"."""
    counts = Counter(target.status for target in targets)
    return ", ".join(f"{counts[status]} {status}" for status in (MET, MISSED, UNMEASURED) if counts[status])


def gpu_table(targets: Sequence[Target]) -> str:
    return table(("Target on an H100", *BACKENDS), [(target.text, *target.verdicts) for target in targets])


def table_without_gpu(targets: Sequence[Target]) -> str:
    return table(("Target", *BACKENDS), [(target.text, *target.verdicts) for target in targets])


def on_gpu(layers: Sequence[Comparison], models: Sequence[Comparison]) -> list[Target]:
    """A layer's speed-up is in device time, over forward plus backward. A training step's is in wall time."""
    columns = [_layer_verdicts(layers, backend) for backend in BACKENDS]
    targets = [Target(text, [column[text] for column in columns]) for text in columns[0]]
    speedups = [
        case.speedup("fused", column="wall_us")
        for case in models
        if case.first_row.workload == "resnet50"
        and int(case.first_row.shape.split("x")[0]) not in SMALL_BATCHES
    ]
    text = f"{MIN_RESNET_SPEEDUP}x eager for a fused ResNet-50 step at batch 128, wall time, default backend"
    return [*targets, Target(text, [_lowest(speedups, MIN_RESNET_SPEEDUP), None])]


def _lowest(values: Sequence[float | None], minimum: float, template: str = "{:.2f}x") -> Verdict:
    known = [value for value in values if value]
    if not known:
        return Verdict(UNMEASURED)
    status = MET if min(known) >= minimum else MISSED
    return Verdict(status, f": lowest {template.format(min(known))} ({len(known)} timed)")


def _mean(values: Sequence[float | None], minimum: float) -> Verdict:
    known = [value for value in values if value]
    if not known:
        return Verdict(UNMEASURED)
    mean = geometric_mean(known)
    return Verdict(MET if mean >= minimum else MISSED, f": {mean:.2f}x ({len(known)} timed)")


def excess_memory(case: Comparison, backend: str) -> float | None:
    """Return by how many bytes our peak over forward and backward exceeds what is allowed."""
    ours, stock = (case.total(name, "peak_bytes", "backward") for name in (backend, "stock"))
    if ours is None or stock is None:
        return None
    group = case.first_row.group
    has_mask, has_partials = group in FUSED_GROUPS, group.endswith(("BN", "norm", "pooling"))
    allowed_fraction = _MASK_FRACTION * has_mask + _PARTIALS_FRACTION * has_partials
    return ours - stock - allowed_fraction * (case.first_row.input_bytes or 0)


def _peak_memory(cases: Sequence[Comparison], backend: str) -> Verdict:
    excesses = [excess for case in cases if (excess := excess_memory(case, backend)) is not None]
    if not excesses:
        return Verdict(UNMEASURED)
    above, measured = sum(excess > 0 for excess in excesses), f" ({len(excesses)} measured)"
    return Verdict(MISSED, f" in {above}{measured}") if above else Verdict(MET, measured)


def _layer_verdicts(cases: Sequence[Comparison], backend: str) -> dict[str, Verdict]:
    """Return the verdicts on one backend, by the text of the target."""
    large = [case for case in cases if (case.first_row.input_bytes or 0) >= COPY_FRACTION_BYTES]
    fractions = [case.copy_fraction(backend, direction) for case in large for direction in DIRECTIONS]
    speedups = [case.speedup(backend) for case in cases]
    verdicts = {
        f"{MIN_COPY_FRACTION:.0%} of copy bandwidth in each pass, from 64 MB": _lowest(
            fractions, MIN_COPY_FRACTION, "{:.0%}"
        ),
        f"No workload below {MIN_SPEEDUP}x eager": _lowest(speedups, MIN_SPEEDUP),
    }
    for group, minimum in MIN_MEAN_SPEEDUPS.items():
        in_group = [case.speedup(backend) for case in cases if case.first_row.group == group]
        verdicts[f"{minimum}x eager for {group}, geometric mean"] = _mean(in_group, minimum)
    over_compile = _mean([case.speedup(backend, over="compile") for case in cases], MIN_SPEEDUP_OVER_COMPILE)
    verdicts[f"{MIN_SPEEDUP_OVER_COMPILE}x `torch.compile`, geometric mean"] = over_compile
    verdicts["Peak memory within stock's, plus mask and partial sums"] = _peak_memory(cases, backend)
    return verdicts


def without_gpu(results: StoredResults) -> list[Target]:
    """Return the audit's rules, and the targets on kernel variants, whole steps' traffic and host time."""
    audit, ratios = results.audit or audit_records.Audit(), results.host.ratios
    targets = [
        Target(text, [_rule(audit, rule, backend) for backend in BACKENDS], _RULE_TOPICS.get(rule, rule))
        for rule, text in RULES.items()
    ]
    max_variants = audit_tables.MAX_VARIANTS
    text = (
        f"A model's step compiles at most {max_variants} kernel variants. Running it at other image sizes "
        f"adds at most {max_variants} more"
    )
    targets.append(Target(text, [_variants(audit, backend) for backend in BACKENDS], "kernel variants"))
    text = "`fuse` removes its target share of the bytes of each model's step"
    targets.append(Target(text, [_step_traffic(results.steps), None], "traffic of whole steps"))
    for group, limit in host_tables.LIMITS.items():
        subject = "a fused training step" if group == MODEL else group
        verdicts = [_host_time(ratios, group, backend) for backend in BACKENDS]
        targets.append(
            Target(
                f"Host time of {subject}: at most {limit} times stock's", verdicts, f"host time of {subject}"
            )
        )
    return targets


def _passes(count: int) -> str:
    return f"{count} {'pass' if count == 1 else 'passes'}"


def _rule(audit: audit_records.Audit, rule: str, backend: str) -> Verdict:
    every_pass = [*audit.passes_on(backend), *audit.model_misses.get(backend, ())]
    counts = audit_tables.count_verdicts(rule, every_pass)
    if not every_pass or counts is None:
        return Verdict(UNMEASURED)
    # The target on access widths applies only where alignment allows, so the other verdicts are no misses.
    missed = counts.pop(audit_records.MISSED, 0)
    others = "".join(f"; {verdict} in {_passes(count)}" for verdict, count in sorted(counts.items()))
    if missed:
        return Verdict(MISSED, f" in {_passes(missed)}{others}")
    return Verdict(MET, others)


def _variants(audit: audit_records.Audit, backend: str) -> Verdict:
    counts = [by_backend[backend] for by_backend in audit.variants.values() if backend in by_backend]
    if not counts:
        return Verdict(UNMEASURED)
    return Verdict(MET if max(counts) <= audit_tables.MAX_VARIANTS else MISSED, f": highest {max(counts)}")


def _step_traffic(steps: Sequence[StepTraffic]) -> Verdict:
    with_target = [step for step in steps if goal_of(step).share is not None]
    if not with_target:
        return Verdict(UNMEASURED)
    if missed := [label(step) for step in with_target if goal_of(step).is_missed(step)]:
        return Verdict(MISSED, f" by {', '.join(missed)}")
    return Verdict(MET, f" ({len(with_target)} counted)")


def _host_time(ratios: Sequence[Ratio], group: str, backend: str) -> Verdict:
    own = [row.ratio for row in ratios if (row.group, row.backend) == (group, backend)]
    if not own:
        return Verdict(UNMEASURED)
    return Verdict(MISSED if host_tables.is_missed(group, max(own)) else MET, f": highest {max(own):.2f}")
