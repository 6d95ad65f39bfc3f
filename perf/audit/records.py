"""The audit's figures, and the JSON file that stores them. The rules on `FORMAT` in `bench.results` apply."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from ..common.errors import UsageError

FORMAT = 2
FILE_NAME = "audit.json"
ELEMENT_BYTES = 4  # the traffic of a half-precision element that is read once and written once
SAMPLED_BLOCKS = 2, 8  # the fewest and the most of each launch, for the figures that come from executing it

# A finding's verdicts. Passes whose method is MODELLED may also have "uncertain".
MISSED, UNALIGNED = "missed", "prevented by alignment"
# Where a pass's access widths and instructions come from: executed PTX or, in files written before the
# audit executed anything, a model of the machine code's loops. The two cannot be compared.
EXECUTED, MODELLED = "executed", "modelled"


@dataclass
class LaunchFigures:
    kernel: str
    programs: int
    bytes: int
    # Bytes per access. None where the launch reads, or writes, no image-sized tensor.
    load_width: int | None
    store_width: int | None
    registers: int
    spill_bytes: int
    instructions: int  # in the code
    per_element: float | None  # executed for each four bytes moved; None with no image-sized tensor
    # The rest are None in files written before the audit counted them.
    resident: int | None = None  # programs that fit on an SM
    round_trips: float | None = None  # to global memory, one after another, in a program
    waits: int | None = None  # the most round trips in a straight stretch of the machine code
    # These three are also None with no image-sized tensor.
    sector_use: float | None = None  # of the image whose sectors a block uses least, as a share
    lines: float | None = None  # looked up in L1, as a multiple of the fewest that hold the bytes
    bank_passes: float | None = None  # through shared memory, caused by conflicts, for each 128 bytes moved

    @property
    def per_byte(self) -> float | None:
        """Instructions executed for each byte moved."""
        return None if self.per_element is None else self.per_element / ELEMENT_BYTES


@dataclass
class Finding:
    """A tuning point that does not hold."""

    rule: str
    kernel: str
    figure: str
    reason: str
    verdict: str = MISSED


@dataclass
class AuditedPass:
    """One direction of one workload on one backend."""

    workload: str
    group: str
    layout: str
    dtype: str
    backend: str
    direction: str
    compiler: str
    input_bytes: int
    floor_bytes: int
    eager_bytes: int
    eager_ops: int
    torch_ops: list[str]  # that we run besides our own launches
    launches: list[LaunchFigures]
    findings: list[Finding] = field(default_factory=list)
    method: str = MODELLED
    host_us: float | None = None  # format 1 only

    @property
    def label(self) -> str:
        return f"{self.workload} {self.layout} {self.dtype} {self.backend} {self.direction}"

    @property
    def bytes(self) -> int:
        return sum(launch.bytes for launch in self.launches)


@dataclass
class Audit:
    passes: list[AuditedPass] = field(default_factory=list)
    # By scenario, and then by backend.
    variants: dict[str, dict[str, int]] = field(default_factory=dict)
    # Format 1 only. Its host times left out the launch, so they are kept but not reported.
    host_ratios: dict[str, dict[str, float]] = field(default_factory=dict)
    # Modelled bytes, the executor's count, and by how much they may differ: by small workload.
    byte_checks: dict[str, list[int]] = field(default_factory=dict)
    # The models' batch norms are too many to store. By backend: how many passes of them were audited, and
    # those that miss a point.
    model_passes: dict[str, int] = field(default_factory=dict)
    model_misses: dict[str, list[AuditedPass]] = field(default_factory=dict)

    def updated(self, newer: "Audit") -> "Audit":
        """Return this audit with whatever `newer` covers replaced."""
        passes = {each.label: each for each in (*self.passes, *newer.passes)}
        return Audit(
            list(passes.values()),
            _merged(self.variants, newer.variants),
            _merged(self.host_ratios, newer.host_ratios),
            self.byte_checks | newer.byte_checks,
            self.model_passes | newer.model_passes,
            self.model_misses | newer.model_misses,
        )


def _merged(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    return {name: old.get(name, {}) | new.get(name, {}) for name in old | new}


def _known(kind: Any, record: dict[str, Any]) -> dict[str, Any]:
    return {each.name: record[each.name] for each in fields(kind) if each.name in record}


def _read_pass(record: dict[str, Any]) -> AuditedPass:
    launches = [LaunchFigures(**_known(LaunchFigures, launch)) for launch in record["launches"]]
    findings = [Finding(**_known(Finding, finding)) for finding in record["findings"]]
    return AuditedPass(**_known(AuditedPass, record | {"launches": launches, "findings": findings}))


def read(path: Path) -> Audit:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise UsageError(f"{path} has format {stored['format']}, which needs a newer gpu_nn2d")
        stored["passes"] = list(map(_read_pass, stored["passes"]))
        misses = stored.get("model_misses", {})
        stored["model_misses"] = {backend: list(map(_read_pass, own)) for backend, own in misses.items()}
        return Audit(**_known(Audit, stored))
    except FileNotFoundError as error:
        raise UsageError(f"{path} does not exist; `python -m perf audit --update` writes it") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is damaged: {error!r}") from error


def write(path: Path, audit: Audit) -> None:
    """Write a pass to a line, so that a diff shows which ones changed."""
    stored = {"format": FORMAT, **asdict(audit)}
    for each in stored["passes"]:
        if each["host_us"] is None:
            del each["host_us"]
    if not audit.host_ratios:
        del stored["host_ratios"]
    passes = ",\n".join(json.dumps(each, separators=(",", ":")) for each in stored.pop("passes"))
    head = "".join(f"{json.dumps(name)}: {json.dumps(value)},\n" for name, value in stored.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'{{\n{head}"passes": [\n{passes}\n]}}\n', encoding="utf-8")
