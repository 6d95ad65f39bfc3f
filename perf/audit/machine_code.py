"""Compiles and disassembles each distinct kernel variant once, on all cores."""

import multiprocessing
import os
from collections.abc import Hashable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from ..text import progress
from ..triton_compile import registers_and_spills
from . import sass
from .backends import Call
from .flow import Flow


class MachineCode(NamedTuple):
    registers: int
    spill_bytes: int
    flow: Flow


# Calls cannot be pickled, so the workers inherit them by forking.
_pending: list[Call] = []


def _compile(index: int) -> tuple[bytes, int, int]:
    cubin = _pending[index].compile()
    return cubin, *registers_and_spills(cubin)


def compile_all(calls: Iterable[Call]) -> dict[Hashable, MachineCode]:
    _pending[:] = {call.variant: call for call in calls}.values()
    workers = min(len(os.sched_getaffinity(0)), len(_pending))
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"))
    try:
        shown = progress(_pending, lambda call: f"compiling {call.kernel}")
        compiled = [each for _, each in zip(shown, pool.map(_compile, range(len(_pending))), strict=True)]
        shares = [[cubin for cubin, _, _ in compiled[first::workers]] for first in range(workers)]
        codes = list(pool.map(sass.disassemble, shares))
    finally:
        pool.shutdown(cancel_futures=True)
    return {
        call.variant: MachineCode(*compiled[index][1:], Flow(codes[index % workers][index // workers]))
        for index, call in enumerate(_pending)
    }
