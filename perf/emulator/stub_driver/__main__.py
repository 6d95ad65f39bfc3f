"""Runs Python under the stub driver: `python -m perf.emulator.stub_driver -m pytest tests/launches`."""

import os
import sys

from ...common.errors import UsageError
from . import environment

try:
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment())
except UsageError as error:
    sys.exit(f"stub_driver: {error}.")
