"""A layer workload as a benchmark case: its samples and its contenders."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import gpu_nn2d

from ..workloads import BACKENDS, DTYPES, LRN_LAYERS, Workload, layers
from . import verify
from .clock import Clock
from .measure import Contender, InputPool

CONTENDERS = (*BACKENDS, "eager", "functional", "compile", "copy")

# Two keep a backward pass from following its own forward pass. More spread the cost of starting a graph.
_FEWEST_SAMPLES, _MOST_SAMPLES = 2, 32
# At the usual alpha of 1e-4, smaller values would hide a wrong window. Larger ones overflow stock's float16.
_LRN_DEVIATION = 25.0


@dataclass
class LayerBenchCase:
    workload: Workload
    layout: str
    dtype: str
    kind = "layer"

    def names(self) -> list[str]:
        """The contenders. LocalResponseNorm's eager form is the functional one already."""
        return [name for name in CONTENDERS if name != "functional" or self.workload.layer == "CrossMapLRN2d"]

    def slow_names(self) -> tuple[str, ...]:
        """What a quick run leaves out. Stock CrossMapLRN2d's backward is tens of thousands of ops."""
        return ("eager",) if self.workload.layer == "CrossMapLRN2d" else ()

    def call_once(self, name: str, device: torch.device) -> None:
        """Run one of our contenders forward and backward, only so that its kernels are compiled."""
        function, parameters = layers.ours(self.workload, device)
        inputs = layers.empty_inputs(self.workload, self.layout, self.dtype, device)
        with gpu_nn2d.use_backend(name):
            output = function(*inputs)
        torch.autograd.grad(output, (*inputs, *parameters), torch.empty_like(output))

    def columns(self) -> dict[str, Any]:
        return {
            "workload": self.workload.id,
            "group": self.workload.group,
            "shape": "x".join(map(str, self.workload.shape)),
            "input_bytes": self.workload.input_bytes(self.dtype),
        }

    def floors(self, name: str) -> dict[str, int | None]:
        """The directions in which a contender is timed, and the least bytes that each moves."""
        if name == "copy":
            return {"forward": 2 * self.workload.input_bytes(self.dtype)}
        return {each: self.workload.floor_bytes(self.dtype, each) for each in ("forward", "backward")}

    def build(self, names: Sequence[str], clock: Clock) -> tuple[list[Contender], InputPool]:
        samples = self._samples(clock)

        @functools.cache
        def expected(layer: str) -> list[Tensor]:
            workload = replace(self.workload, layer=layer)
            return verify.reference(workload, samples.inputs[0], samples.grad_outputs[0])

        def contender(name: str) -> Contender:
            if name == "copy":
                x = samples.inputs[0][0].detach()
                return Contender(name, _copy, lambda got: verify.compare(got, [x]), directions=("forward",))
            workload, note, checked = self.workload, "", None
            if workload.layer == "CrossMapLRN2d" and name in ("functional", "compile"):
                # Compiling the stock module would unroll a Python loop over images and channels.
                workload, note = replace(workload, layer="LocalResponseNorm"), "F.local_response_norm"
            elif workload.layer == "CrossMapLRN2d" and name == "eager":
                note, checked = "stock's gradient is known to be wrong, and is not checked", 1
            function, parameters = (layers.ours if name in BACKENDS else layers.stock)(workload, clock.device)
            if name == "compile":
                function = clock.compile(function, fullgraph=True)

            def check(results: list[Tensor]) -> None:
                verify.compare(results[:checked], expected(workload.layer)[:checked])

            backend = name if name in BACKENDS else "auto"
            return Contender(name, function, check, parameters, backend=backend, note=note)

        return [contender(name) for name in names], samples

    def _samples(self, clock: Clock) -> InputPool:
        workload, device = self.workload, clock.device
        count = math.ceil(4 * clock.cache_bytes / workload.input_bytes(self.dtype))
        generator = torch.Generator(device).manual_seed(0)
        deviation = _LRN_DEVIATION if workload.layer in LRN_LAYERS else 1.7
        samples = InputPool([])
        for _ in range(min(max(count, _FEWEST_SAMPLES), _MOST_SAMPLES) if clock.is_gpu else 1):
            inputs = layers.empty_inputs(workload, self.layout, self.dtype, device)
            for each in inputs:
                each.detach().normal_(0.3, deviation, generator=generator)
            grad = torch.empty(workload.output_shape, dtype=DTYPES[self.dtype], device=device)
            samples.inputs.append(inputs)
            samples.grad_outputs.append(grad.normal_(generator=generator))
        verify.silence_kinks(workload, samples.inputs[0], samples.grad_outputs[0])
        return samples


def _copy(x: Tensor, residual: Tensor | None = None) -> Tensor:
    """Copy with a kernel, like those it is held against. `clone` would be captured as a memcpy node."""
    return x.detach() * 1
