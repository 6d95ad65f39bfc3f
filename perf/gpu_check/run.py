"""Runs the timings, the self-check and the tests, and ends within six minutes whatever fails or hangs.

Each of the three is a stage with a process of its own, so that a broken CUDA context ends that stage alone.
"""

import time
from collections.abc import Sequence
from pathlib import Path

from ..bench import results, tables
from ..bench.precompile import cores
from ..bench.run import QUICK_LAYERS
from ..common.text import table
from .skips import skipped_tests
from .stages import GRACE_SECONDS, TIMED_OUT, Outcome, Stage

# Together with the grace period and this process's own start, this stays under 360 s.
_TOTAL_SECONDS = 330
_TIMING_SECONDS = 150
_LOG_LINES = 30  # that are shown from the log of a stage that did not pass
_SELF_CHECK = ("-m", "gpu_nn2d")


def _last_line(outcome: Outcome) -> str | None:
    """Return the line that sums a stage up. The timing has none: it ends on a table."""
    return outcome.log[-1][:80] if outcome.log and outcome.stage != "timing" else None


def run(folder: Path, tests: Sequence[str] = (), rehearse: bool = False) -> bool:
    """Run every stage, print the summary, and return whether all passed. Logs and rows go to `folder`."""
    start = time.monotonic()
    folder = folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    earlier = set(results.read_folder(folder))

    # The timing runs first and alone, because it needs an idle GPU. The other two stages run side by side in
    # the time that it leaves.
    bench = ["-m", "perf", "bench", *QUICK_LAYERS, "--quick", "--again", "--results", str(folder)]
    bench += ["--without", "compile"]
    # Stock LRN has no half precision on the CPU.
    bench += ["--rehearse", "--dtype", "float32"] if rehearse else []
    outcomes = [Stage("timing", bench, folder).finish(start + _TIMING_SECONDS)]

    report = folder / "tests.xml"
    report.unlink(missing_ok=True)
    pytest = ["-m", "pytest", "-m", "not offline", "-q", "--tb=short", "-rfE", f"--junitxml={report}"]
    # The suite puts its most telling tests first. Handing the tests out one at a time makes every worker
    # start with those.
    workers = ["-n", str(cores()), "--dist=load", "--maxschedchunk=1"]
    suite = Stage("tests", [*pytest, *workers, "--continue-on-collection-errors", *tests], folder)
    try:
        outcomes.append(
            Stage("self-check", _SELF_CHECK, folder).finish(start + _TOTAL_SECONDS - GRACE_SECONDS)
        )
        outcomes.append(suite.finish(start + _TOTAL_SECONDS))
    finally:
        suite.kill()

    for outcome in outcomes:
        if outcome.result != "passed":
            print(f"\nThe end of {outcome.stage}.log:")
            print("\n".join(line[:200] for line in outcome.log[-_LOG_LINES:]))
    rows = [row for row in results.read_folder(folder) if row not in earlier]
    lines = [(outcome.stage, outcome.result, outcome.seconds, _last_line(outcome)) for outcome in outcomes]
    print(f"\nLogs and rows are in {folder}", *tables.failure_lines(rows), sep="\n")
    print(f"\n{tables.summary(rows) or 'No layer was timed.'}\n")
    print(*skipped_tests(report), sep="\n")
    if outcomes[-1].result == TIMED_OUT:
        print("The tests ran out of time. Those that they did not reach are not listed.")
    print()
    print(table(("Stage", "Result", "Ended after (s)", "Last line"), lines, aligned=True))
    return all(outcome.result == "passed" for outcome in outcomes)
