"""Checks and times contenders side by side.

Each contender goes through the same phases: a first call whose results are checked, a call that measures
memory, eager calls for the wall time, and replays of a CUDA graph for the device time.
"""

import gc
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

import gpu_nn2d

from ..workloads import DIRECTIONS
from .clock import Clock, Work
from .results import FAILED, OK, WRONG


class WrongResult(Exception):
    """A contender's result differs from the reference."""


@dataclass
class Contender:
    """One implementation of a case."""

    name: str
    function: Callable[..., Tensor]
    # Takes the output and then the gradients for the pool's first input. It may raise WrongResult.
    verify: Callable[[list[Tensor]], None]
    parameters: tuple[Tensor, ...] = ()
    directions: tuple[str, ...] = DIRECTIONS
    backend: str = "auto"
    # For a sweep: the context in which the contender is planned and launched.
    tuning: Callable[[], AbstractContextManager[Any]] = nullcontext
    note: str = ""
    # Whether it replays CUDA graphs of its own. Those cannot be captured again, and their memory is not seen.
    has_graphs: bool = False
    # The pool's inputs in other layouts, where a model would give this contender those.
    inputs: list[tuple[Tensor, ...]] | None = None


@dataclass
class InputPool:
    """Distinct inputs, which are used one after another so that no call finds its data in cache."""

    inputs: list[tuple[Tensor, ...]]
    grad_outputs: list[Tensor] = field(default_factory=list)
    _by_form: dict[tuple[torch.dtype, tuple[int, ...]], list[Tensor]] = field(default_factory=dict)

    def grads_like(self, output: Tensor) -> list[Tensor]:
        """Return the output gradients in this output's dtype and layout, as the next layer sends them."""
        form = output.dtype, output.stride()
        if form not in self._by_form:
            self._by_form[form] = [
                grad if (grad.dtype, grad.stride()) == form else torch.empty_like(output).copy_(grad)
                for grad in self.grad_outputs
            ]
        return self._by_form[form]


class Measurement:
    """One contender's status and readings. Each public method but `figures` and `catching` is a phase."""

    def __init__(self, contender: Contender, pool: InputPool, clock: Clock) -> None:
        self.contender, self.pool, self.clock = contender, pool, clock
        self.status, self.note = OK, contender.note
        self.readings: dict[tuple[str, str], list[float]] = defaultdict(list)  # by direction and column
        self._replays: list[Work] = []
        self._timers: list[tuple[str, Callable[[], float]]] = []

    def _passes(self, count: int, results: list[Tensor]) -> dict[str, Work]:
        """Return a function for each direction, which runs it on the pool's first `count` inputs.

        The forward function fills `results` with the outputs, and the backward one appends the gradients.
        """
        contender = self.contender
        inputs = (contender.inputs or self.pool.inputs)[:count]

        def forward() -> None:
            results.clear()
            with gpu_nn2d.use_backend(contender.backend) if contender.backend != "auto" else nullcontext():
                results.extend([contender.function(*arguments) for arguments in inputs])

        def backward() -> None:
            grads = self.pool.grads_like(results[0])
            for arguments, output, grad in zip(inputs, results[:count], grads, strict=False):
                results.extend(torch.autograd.grad(output, (*arguments, *contender.parameters), grad))

        return dict(zip(contender.directions, (forward, backward), strict=False))

    def _time_on_host(self, name: str, count: int) -> list[Tensor]:
        """Add one call's wall time in each direction to the readings of `name`, and return the results."""
        results: list[Tensor] = []
        for direction, work in self._passes(count, results).items():
            self.clock.synchronize()
            start = time.perf_counter()
            work()
            self.clock.synchronize()
            self.readings[direction, name].append((time.perf_counter() - start) * 1e6 / count)
        return results

    def first_call(self) -> None:
        self.contender.verify(self._time_on_host("first_call_us", 1))

    def peak_memory(self) -> None:
        peak = self.clock.watch_memory()
        for direction, work in self._passes(1, []).items():
            work()
            self.readings[direction, "peak_bytes"].append(peak())

    def wall_time(self) -> None:
        self._time_on_host("wall_us", len(self.pool.inputs))

    def capture(self) -> None:
        passes = list(self._passes(len(self.pool.inputs), []).values())
        self._replays = passes if self.contender.has_graphs else self.clock.capture(passes)
        for replay in self._replays:  # The first replay uploads the graph.
            replay()
        self.clock.synchronize()

    def replay(self) -> None:
        self._timers += zip(self.contender.directions, map(self.clock.time, self._replays), strict=True)

    def read_timers(self) -> None:
        self.clock.synchronize()
        for direction, timer in self._timers:
            self.readings[direction, "device_us"].append(timer() / len(self.pool.inputs))

    def figures(self, direction: str) -> dict[str, Any]:
        """Return the measured columns of a row."""
        if self.status != OK or not self.clock.is_gpu:
            return {}
        low, middle, high = np.percentile(self.readings[direction, "device_us"], (10, 50, 90))
        times = {"device_p10_us": low, "device_us": middle, "device_p90_us": high}
        if self.contender.tuning is nullcontext:  # A sweep's patches would distort the host's times.
            times |= {
                name: np.median(self.readings[direction, name]) for name in ("wall_us", "first_call_us")
            }
        rounded = {name: round(float(value), 3) for name, value in times.items()}
        peak = None if self.contender.has_graphs else int(self.readings[direction, "peak_bytes"][0])
        return {**rounded, "peak_bytes": peak}

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Turn an error into this contender's status, so that the other contenders can go on."""
        try:
            yield
        except Exception as error:
            self.status = WRONG if isinstance(error, WrongResult) else FAILED
            self.note = error_note(error)


def error_note(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def measure(contenders: Sequence[Contender], pool: InputPool, clock: Clock) -> list[Measurement]:
    """Measure every contender. If an error leaves the GPU unusable, return only the failed measurements.

    Each phase goes through all contenders, so that drift in clock speed and temperature affects them alike.
    """
    measurements = [Measurement(contender, pool, clock) for contender in contenders]
    eager_phases = [
        Measurement.first_call,
        Measurement.peak_memory,
        *[Measurement.wall_time] * clock.wall_rounds,
        Measurement.capture,
    ]
    for phase in (*eager_phases, *[Measurement.replay] * clock.device_rounds, Measurement.read_timers):
        if phase is Measurement.peak_memory:
            # Compiling leaves tensors in cycles. To free one during a call would lower that call's peak.
            gc.collect()
        for measurement in measurements:
            if measurement.status != OK:
                continue
            # A replay plans nothing, so only the eager phases need the contender's tuning.
            tuning = measurement.contender.tuning if phase in eager_phases else nullcontext
            with measurement.catching(), tuning():
                phase(measurement)
            if measurement.status != OK and not clock.is_usable():
                return [measurement for measurement in measurements if measurement.status != OK]
    return measurements
