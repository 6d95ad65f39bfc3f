"""A stage of the GPU check: a Python command in a process of its own, which is ended at a deadline."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..common.paths import CHECKOUT

GRACE_SECONDS = 8  # after an interrupt, for pytest to list the failures that it has seen
TIMED_OUT = "TIMED OUT"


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
            result = TIMED_OUT
            self._signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(GRACE_SECONDS)
        finally:
            self.kill()
        lines = [line for line in self.path.read_text(errors="replace").splitlines() if line.strip()]
        return Outcome(self.name, result, round(time.monotonic() - self.start), lines)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)
        self.process.poll()
