"""Measures the CPU time from a module's call to its launches, which are stubbed out."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from .. import layers
from ..emulator.launches import stubbed
from ..workloads import Workload

_TINY = (2, 8, 2, 2)


def _no_launch(*arguments: object) -> None:
    pass


def _best(calls: Sequence[Callable[[], object]], rounds: int, repeats: int) -> list[float]:
    """Return each call's microseconds in the best of interleaved rounds."""
    best = [float("inf")] * len(calls)
    for _ in range(rounds):
        for index, call in enumerate(calls):
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            best[index] = min(best[index], (time.perf_counter() - start) * 1e6 / repeats)
    return best


def per_call(workload: Workload, layout: str, dtype: str, backend: str) -> list[float]:
    """Return the forward and the backward microseconds at full size, on CPU tensors that nothing touches."""
    function, parameters = layers.ours(workload, "cpu")
    inputs = layers.empty_inputs(workload, layout, dtype, "cpu")
    with stubbed(backend, _no_launch):
        output = function(*inputs)
        grad = torch.empty_like(output)
        calls = (
            lambda: function(*inputs),
            lambda: torch.autograd.grad(output, (*inputs, *parameters), grad, retain_graph=True),
        )
        return _best(calls, rounds=6, repeats=4)


def ratios(workloads: Sequence[Workload], backend: str) -> dict[str, float]:
    """Return each layer's forward time on a tiny tensor, over that of stock's whole batch norm there."""
    norm = Workload("", "BatchNorm2d", _TINY, {"num_features": _TINY[1]}, training=True)
    tiny = {
        each.layer: norm if each.is_batch_norm else replace(each, shape=_TINY) for each in reversed(workloads)
    }
    (x,) = layers.empty_inputs(norm, "nchw", "float32", "cpu")
    modules: list[Callable[..., object]] = [torch.nn.BatchNorm2d(_TINY[1])]
    modules += [layers.ours(each, "cpu")[0] for each in tiny.values()]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Waking more would slow stock down, and flatter the ratio.
    try:
        with stubbed(backend, _no_launch):
            calls = [functools.partial(each, x) for each in modules]
            stock, *ours = _best(calls, rounds=150, repeats=20)
    finally:
        torch.set_num_threads(threads)
    return {name: round(each / stock, 2) for name, each in sorted(zip(tiny, ours, strict=True))}
