"""`python -m perf gpu-check`: all that needs a real GPU, in under six minutes, whatever fails or hangs.

Each stage is a process of its own, so that a broken CUDA context ends that stage alone.
"""

import ast
import os
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from ..bench import comparison, results
from ..bench.precompile import cores
from ..bench.run import QUICK_LAYERS
from ..common.paths import CHECKOUT
from ..common.text import table

# With the grace and this process's own start, that stays under 360.
_TOTAL_SECONDS = 330
_TIMING_SECONDS = 120
_GRACE_SECONDS = 8  # for pytest to list the failures that it has seen
_LOG_LINES = 30
_TIMED_OUT = "TIMED OUT"
_SELF_CHECK = ("-m", "gpu_nn2d")


class Outcome(NamedTuple):
    stage: str
    result: str
    seconds: int
    log: list[str]


class Stage:
    """A running Python command, with its output in a file."""

    def __init__(self, name: str, arguments: Sequence[str], folder: Path) -> None:
        print(f"Starting the {name}", flush=True)
        self.name, self.path, self.start = name, folder / f"{name}.log", time.monotonic()
        with self.path.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-u", *arguments],
                cwd=CHECKOUT,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def finish(self, deadline: float) -> Outcome:
        """Wait until `deadline` on the monotonic clock, then end the command and its children."""
        try:
            code = self.process.wait(max(deadline - time.monotonic(), 0))
            result = f"FAILED (exit {code})" if code else "passed"
        except subprocess.TimeoutExpired:
            result = _TIMED_OUT
            self._signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(_GRACE_SECONDS)
        finally:
            self.kill()
        lines = [line for line in self.path.read_text(errors="replace").splitlines() if line.strip()]
        return Outcome(self.name, result, round(time.monotonic() - self.start), lines)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)
        self.process.poll()


def _skipped(report: Path) -> list[str]:
    """Return a line for each reason for which pytest's XML report says that it skipped tests."""
    try:
        cases = ElementTree.parse(report).iter("testcase")
    except (OSError, ElementTree.ParseError):
        return ["pytest was ended before it wrote its report, so what it skipped is not known."]
    skipped: dict[str, Counter[str]] = defaultdict(Counter)  # by reason and module; 0 stands for all
    for case in cases:
        for skip in case.iterfind("skipped"):
            if module := case.get("classname"):
                skipped[skip.attrib["message"]][module] += 1
            else:  # A whole file was skipped as it was imported.
                _file, _line, reason = ast.literal_eval(skip.text or "")
                skipped[reason.removeprefix("Skipped: ")][case.attrib["name"]] = 0
    lines = [
        f"- {reason}: " + ", ".join(f"{count or 'all'} in {module}" for module, count in modules.items())
        for reason, modules in skipped.items()
    ]
    return ["Skipped tests:", *lines] if lines else ["No test was skipped."]


def run(folder: Path, tests: Sequence[str] = (), rehearse: bool = False) -> bool:
    """Run every stage, print the summary, and return whether all passed. Logs and rows go to `folder`."""
    start = time.monotonic()
    folder = folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    earlier = set(results.read_folder(folder))

    # The timing comes first and alone, as it needs a quiet GPU. The rest share the time that it leaves.
    bench = ["-m", "perf", "bench", *QUICK_LAYERS, "--quick", "--again", "--results", str(folder)]
    bench += ["--without", "compile"]
    # Stock LRN has no half precision on the CPU.
    bench += ["--rehearse", "--dtype", "float32"] if rehearse else []
    outcomes = [Stage("timing", bench, folder).finish(start + _TIMING_SECONDS)]

    report = folder / "tests.xml"
    report.unlink(missing_ok=True)
    pytest = ["-m", "pytest", "-m", "not offline", "-q", "--tb=short", "-rfE", f"--junitxml={report}"]
    # The suite puts its most telling tests first. Handed out one at a time, all workers start there.
    workers = ["-n", str(cores()), "--dist=load", "--maxschedchunk=1"]
    suite = Stage("tests", [*pytest, *workers, "--continue-on-collection-errors", *tests], folder)
    try:
        outcomes.append(
            Stage("self-check", _SELF_CHECK, folder).finish(start + _TOTAL_SECONDS - _GRACE_SECONDS)
        )
        outcomes.append(suite.finish(start + _TOTAL_SECONDS))
    finally:
        suite.kill()

    for outcome in outcomes:
        if outcome.result != "passed":
            print(f"\nThe end of {outcome.stage}.log:")
            print("\n".join(line[:200] for line in outcome.log[-_LOG_LINES:]))
    rows = [row for row in results.read_folder(folder) if row not in earlier]
    lines = [
        (*each[:3], each.log[-1][:80] if each.log and each.stage != "timing" else None) for each in outcomes
    ]
    print(f"\nLogs and rows are in {folder}", *comparison.failure_lines(rows), sep="\n")
    print(f"\n{comparison.summary(rows) or 'No layer was timed.'}\n")
    print(*_skipped(report), sep="\n")
    if outcomes[-1].result == _TIMED_OUT:
        print("The tests ran out of time. Those that they did not reach are not listed.")
    print()
    print(table(("Stage", "Result", "Ended after (s)", "Last line"), lines, aligned=True))
    return all(outcome.result == "passed" for outcome in outcomes)
