"""Times forward and backward passes on the CPU that issues them. This must run under the stub driver.

A *routine* is what is timed: the passes of a layer or of a model, either stock or on one of our backends.
"""

import ctypes
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import gpu_nn2d
from gpu_nn2d._backends import choice, log

from ..bench.models import BATCH
from ..emulator import models
from ..networks import GENERATORS, NETWORKS
from ..networks.allocating import allocating
from ..workloads import LAYOUTS, Workload, layers

LAYOUT, DTYPE = "nhwc", "bfloat16"
_LAYERS = 16  # Copies of a layer share one backward pass, which spreads the cost of starting that pass.


class Routine(NamedTuple):
    """A forward and a backward pass, or in inference a forward pass alone."""

    run: Callable[[], object]
    backend: str  # "auto" for stock
    calls: int = 1  # how often one run calls the layer; readings are per call
    reset: Callable[[], object] = lambda: None  # follows each run, and is not timed


class Reading(NamedTuple):
    microseconds: float
    launches: float  # including those of torch's own kernels


def _autocast(enabled: bool) -> AbstractContextManager[Any]:
    return torch.autocast("cuda", torch.bfloat16) if enabled else nullcontext()


def layer_routine(workload: Workload, backend: str | None) -> Routine:
    """Return the passes of a workload's layer: ours on `backend`, or stock's if `backend` is None."""
    if backend is None and workload.layer == "CrossMapLRN2d":  # Stock's own is thousands of ops.
        workload = replace(workload, layer="LocalResponseNorm")
    build = layers.ours if backend else layers.stock
    built = [build(workload, "cuda") for _ in range(_LAYERS)]
    inputs = [layers.empty_inputs(workload, LAYOUT, DTYPE, "cuda") for _ in built]
    leaves = tuple(
        leaf for layer, own in zip(built, inputs, strict=True) for leaf in (*own, *layer.parameters)
    )
    grads: list[Tensor] = []
    autocast = _autocast(workload.autocast)  # is entered once for all the copies, as it is for a whole model

    def run() -> object:
        with autocast:
            outputs = tuple([layer.function(*own) for layer, own in zip(built, inputs, strict=True)])
        if not grads:
            grads.extend(map(torch.empty_like, outputs))
        # This is what `torch.autograd.grad` calls, after checking each output in Python. Those checks would
        # add 10 us per layer to both sides of the ratio.
        return torch.autograd.graph._engine_run_backward(
            outputs,
            tuple(grads),
            keep_graph=False,
            create_graph=False,
            inputs=leaves,
            allow_unreachable=False,
            accumulate_grad=False,
        )

    return Routine(run, backend or "auto", calls=_LAYERS)


def model_routine(name: str, backend: str | None, training: bool = True) -> Routine:
    """Return a model's step, with no loss or optimizer: fused on `backend`, or stock if that is None."""
    is_generator = name in GENERATORS
    build, shape = (allocating, NETWORKS[name].shape) if is_generator else (models.allocating, BATCH)
    model: nn.Module = build(name, LAYOUTS[LAYOUT], "cuda").train(training)
    autocast = _autocast(is_generator)  # It would change nothing in the classifiers.
    if backend:
        gpu_nn2d.fuse(model)
    images = torch.empty(shape, dtype=torch.bfloat16, device="cuda", memory_format=LAYOUTS[LAYOUT])

    def train() -> None:
        with autocast:
            output = model(images)
        output.backward(torch.empty_like(output))

    @torch.no_grad()
    def infer() -> None:
        with autocast:
            model(images)

    return Routine(train if training else infer, backend or "auto", reset=model.zero_grad)


def read(routine: Routine) -> Reading:
    """Run a routine once. The clock counts all threads, since autograd has its own thread for backward."""
    launches = ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), "launches")  # the stub's counter
    # Select the backend as GPU_NN2D_BACKEND does. `use_backend` would keep backward off autograd's thread.
    previous, choice.setting.name = choice.setting.name, routine.backend
    try:
        with torch.backends.cudnn.flags(enabled=False):  # Stock's bfloat16 batch norm never uses it.
            before, start = launches.value, time.process_time()
            routine.run()
            seconds = time.process_time() - start
    finally:
        choice.setting.name = previous
    routine.reset()
    return Reading(1e6 * seconds / routine.calls, (launches.value - before) / routine.calls)


def compare(stock: Routine, ours: Sequence[Routine], rounds: int) -> list[Reading]:
    """Return a typical reading of stock's routine, and then of each of ours.

    The speed of a shared machine can halve from one moment to the next. So each round runs every routine
    once, and ours are compared with stock's only within a round. The time given for one of ours is the median
    of those ratios, multiplied by stock's median time.
    """
    routines = stock, *ours
    for routine in routines:
        with log.recording() as calls:
            read(routine)  # The first run compiles the kernels.
        if routine.backend != "auto" and {call.backend for call in calls} != {routine.backend}:
            raise RuntimeError(f"not every call ran on {routine.backend}: {set(calls)}")
    by_round = [[read(routine) for routine in routines] for _ in range(rounds)]
    by_routine = list(zip(*by_round, strict=True))
    stock_times = [reading.microseconds for reading in by_routine[0]]

    def typical(readings: Sequence[Reading]) -> Reading:
        ratios = (
            reading.microseconds / stock_time
            for reading, stock_time in zip(readings, stock_times, strict=True)
        )
        return Reading(median(stock_times) * median(ratios), readings[-1].launches)

    return [typical(readings) for readings in by_routine]
