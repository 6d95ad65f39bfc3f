"""Times forward and backward passes on the CPU that issues them. This must run under the stub driver."""

import ctypes
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor, nn

import gpu_nn2d
from gpu_nn2d._backends import choice, log

from ..bench.models import BATCH
from ..emulator import models
from ..workloads import LAYOUTS, Workload, layers

LAYOUT, DTYPE = "nhwc", "bfloat16"
_LAYERS = 16  # in one backward pass, to spread the cost of starting it


class Routine(NamedTuple):
    """One contender's forward and backward pass, or its forward pass alone in inference."""

    run: Callable[[], object]
    backend: str  # "auto" for stock
    calls: int = 1  # of the layer, in each run
    reset: Callable[[], object] = lambda: None  # follows each run, and is not timed


class Reading(NamedTuple):
    microseconds: float
    launches: float  # torch's kernels included


def layer_routine(workload: Workload, backend: str | None) -> Routine:
    """Return a step of a workload's layer: ours on `backend`, or stock's for None."""
    if backend is None and workload.layer == "CrossMapLRN2d":  # Stock's own is thousands of ops.
        workload = replace(workload, layer="LocalResponseNorm")
    build = layers.ours if backend else layers.stock
    built = [build(workload, "cuda") for _ in range(_LAYERS)]
    inputs = [layers.empty_inputs(workload, LAYOUT, DTYPE, "cuda") for _ in built]
    leaves = tuple(
        leaf for (_, parameters), own in zip(built, inputs, strict=True) for leaf in (*own, *parameters)
    )
    grads: list[Tensor] = []

    def run() -> object:
        outputs = tuple([function(*own) for (function, _), own in zip(built, inputs, strict=True)])
        if not grads:
            grads.extend(map(torch.empty_like, outputs))
        # `torch.autograd.grad` checks each output in Python. That would add 10 us a layer to both sides.
        return torch.autograd.graph._engine_run_backward(
            outputs, tuple(grads), False, False, leaves, False, accumulate_grad=False
        )

    return Routine(run, backend or "auto", _LAYERS)


def model_routine(name: str, backend: str | None, training: bool = True) -> Routine:
    """Return a model's step, less its loss and optimizer: fused on `backend`, or stock for None."""
    model: nn.Module = models.allocating(name, LAYOUTS[LAYOUT], "cuda").train(training)
    if backend:
        gpu_nn2d.fuse(model)
    images = torch.empty(BATCH, dtype=torch.bfloat16, device="cuda", memory_format=LAYOUTS[LAYOUT])

    def train() -> None:
        scores = model(images)
        scores.backward(torch.empty_like(scores))

    @torch.no_grad()
    def infer() -> None:
        model(images)

    return Routine(train if training else infer, backend or "auto", reset=model.zero_grad)


def read(step: Routine) -> Reading:
    """Run a step once. The clock counts all threads, since autograd runs backward on its own."""
    launches = ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), "launches")
    # As GPU_NN2D_BACKEND does. `use_backend` would keep backward off autograd's thread.
    previous, choice.setting.name = choice.setting.name, step.backend
    try:
        with torch.backends.cudnn.flags(enabled=False):  # Stock's bfloat16 batch norm never uses it.
            before, start = launches.value, time.process_time()
            step.run()
            seconds = time.process_time() - start
    finally:
        choice.setting.name = previous
    step.reset()
    return Reading(1e6 * seconds / step.calls, (launches.value - before) / step.calls)


def compare(stock: Routine, ours: Sequence[Routine], rounds: int) -> list[Reading]:
    """Return the median reading of stock's step, and then of each of ours.

    A shared machine's speed can halve from one moment to the next. So the steps take turns, and each of ours
    is given as stock's median times the median of its ratios to stock within a round.
    """
    steps = stock, *ours
    for step in steps:
        with log.recording() as calls:
            read(step)  # compiles
        if step.backend != "auto" and {call.backend for call in calls} != {step.backend}:
            raise RuntimeError(f"not every call ran on {step.backend}: {set(calls)}")
    readings = [[read(step) for step in steps] for _ in range(rounds)]
    usual = median(first.microseconds for first, *_ in readings)
    return [
        Reading(
            usual * median(each[index].microseconds / each[0].microseconds for each in readings),
            last.launches,
        )
        for index, last in enumerate(readings[-1])
    ]
