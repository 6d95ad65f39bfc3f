"""A layer workload as a benchmark case: its inputs and its contenders."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import gpu_nn2d

from ..workloads import BACKENDS, DIRECTIONS, LRN_LAYERS, Workload, layers
from . import verify
from .clock import Clock
from .measure import Contender, InputPool

CONTENDERS = (*BACKENDS, "eager", "functional", "compile", "copy")

# A case has enough distinct inputs to fill the L2 cache four times, within these limits. With two, a backward
# pass never directly follows its own forward pass. More of them spread the cost of starting a graph.
_MIN_INPUTS, _MAX_INPUTS = 2, 32
# The standard deviation of LRN's inputs. At the usual alpha of 1e-4, smaller inputs would hardly be
# normalised at all, which would hide a wrong window. Larger ones would overflow stock's float16.
_LRN_DEVIATION = 25.0
# The gradient of a loss, which is `GradScaler`'s first scale. Without it, the gradient of a mean over
# millions of pixels would underflow in float16.
_LOSS_SCALE = 2.0**16


@dataclass
class LayerBenchCase:
    """One layer, timed forward and backward. `ModelBenchCase` has the same methods."""

    workload: Workload
    layout: str
    dtype: str
    kind = "layer"

    def names(self) -> list[str]:
        """Return the contenders. Only two layers have a functional form that is cheaper than eager's."""
        has_functional = self.workload.layer in ("CrossMapLRN2d", "InstanceNorm2d")
        return [name for name in CONTENDERS if name != "functional" or has_functional]

    def slow_names(self) -> tuple[str, ...]:
        """Return the contenders that a quick run leaves out.

        The backward pass of stock's CrossMapLRN2d is tens of thousands of ops.
        """
        return ("eager",) if self.workload.layer == "CrossMapLRN2d" else ()

    def call_once(self, name: str, device: torch.device) -> None:
        """Run one of our contenders forward and backward, only so that its kernels are compiled."""
        function, parameters = layers.ours(self.workload, device)
        inputs = layers.empty_inputs(self.workload, self.layout, self.dtype, device)
        with gpu_nn2d.use_backend(name):
            output = function(*inputs)
        torch.autograd.grad(output, (*inputs, *parameters), torch.empty_like(output))

    def columns(self) -> dict[str, Any]:
        """Return the columns that describe this case in a row."""
        return {
            "workload": self.workload.id,
            "group": self.workload.group,
            "shape": "x".join(map(str, self.workload.shape)),
            "input_bytes": self.workload.input_bytes(self.dtype),
        }

    def floors(self, name: str) -> dict[str, int | None]:
        """Return the directions in which a contender is timed, each with its floor in bytes."""
        if name == "copy":
            return {"forward": 2 * self.workload.input_bytes(self.dtype)}
        return {direction: self.workload.floor_bytes(self.dtype, direction) for direction in DIRECTIONS}

    def build(self, names: Sequence[str], clock: Clock) -> tuple[list[Contender], InputPool]:
        """Return the contenders of these names, and the inputs that they all run on."""
        pool = self._input_pool(clock)

        @functools.cache
        def expected(layer: str) -> list[Tensor]:
            workload = replace(self.workload, layer=layer)
            return verify.reference(workload, pool.inputs[0], pool.grad_outputs[0])

        def contender(name: str) -> Contender:
            if name == "copy":
                x = pool.inputs[0][0].detach()
                return Contender(name, _copy, lambda got: verify.compare(got, [x]), directions=("forward",))
            workload, note = self.workload, ""
            checked = None  # how many of the results are compared: all, or 1 for the output alone
            if workload.layer == "CrossMapLRN2d" and name in ("functional", "compile"):
                # Compiling the stock module would unroll a Python loop over images and channels.
                workload, note = replace(workload, layer="LocalResponseNorm"), "F.local_response_norm"
            elif workload.layer == "CrossMapLRN2d" and name == "eager":
                note, checked = "stock's gradient is known to be wrong, and is not checked", 1
            elif name == "functional":
                note = "the activation is not in place"
            stock = functools.partial(layers.stock, in_place=name != "functional")
            function, parameters = (layers.ours if name in BACKENDS else stock)(workload, clock.device)
            if name == "compile":
                function = clock.compile(function, fullgraph=True)

            def check(results: list[Tensor]) -> None:
                verify.compare(results[:checked], expected(workload.layer)[:checked])

            backend = name if name in BACKENDS else "auto"
            inputs: list[tuple[Tensor, ...]] | None = None
            if workload.keep_layout and workload.residual and name not in BACKENDS:
                # The residual comes from an earlier norm, and stock's gives NCHW.
                inputs = [(x, skip.detach().contiguous().requires_grad_()) for x, skip in pool.inputs]
            return Contender(name, function, check, parameters, backend=backend, note=note, inputs=inputs)

        return [contender(name) for name in names], pool

    def _input_pool(self, clock: Clock) -> InputPool:
        workload, device = self.workload, clock.device
        count = math.ceil(4 * clock.cache_bytes / workload.input_bytes(self.dtype))
        generator = torch.Generator(device).manual_seed(0)
        deviation = _LRN_DEVIATION if workload.layer in LRN_LAYERS else 1.7
        pool = InputPool([])
        for _ in range(min(max(count, _MIN_INPUTS), _MAX_INPUTS) if clock.is_gpu else 1):
            inputs = layers.empty_inputs(workload, self.layout, self.dtype, device)
            for tensor in inputs:
                tensor.detach().normal_(0.3, deviation, generator=generator)
            grad = torch.empty(workload.output_shape, dtype=workload.output_dtype(self.dtype), device=device)
            pool.inputs.append(inputs)
            grad.normal_(generator=generator)
            pool.grad_outputs.append(grad.fill_(_LOSS_SCALE) if workload.is_loss else grad)
        verify.silence_kinks(workload, pool.inputs[0], pool.grad_outputs[0])
        return pool


def _copy(x: Tensor, residual: Tensor | None = None) -> Tensor:
    """Copy with a kernel, as the other contenders do. `clone` would be captured as a memcpy node."""
    return x.detach() * 1
