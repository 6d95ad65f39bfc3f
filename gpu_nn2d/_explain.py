"""Runs a model once, and reports what each layer did."""

import sys
import threading
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import _activation, modules
from ._backends import log
from ._convert import check_model, has_adapter
from ._fusion.deferred import Activation
from ._fusion.layer import Fusable, observers
from ._snapshot import preserved

_OURS = tuple(getattr(modules, name) for name in modules.__all__)
_STOCK = tuple(getattr(nn, name) for name in modules.__all__)


class Row(NamedTuple):
    """One call of one layer."""

    layer: str  # its name in `named_modules`
    kind: str  # its class's name
    shape: tuple[int, ...]  # of its input
    backend: str  # "triton", "cupy", "torch", or "stock" for a layer that is not ours
    fused: tuple[str, ...]  # such as ("add", "relu")
    reason: str  # why no kernel ran or no activation was fused


class Explanation(tuple[Row, ...]):
    """The rows, in the order in which the layers ran. It prints as a table."""

    __slots__ = ()

    def __repr__(self) -> str:
        lines = [Row._fields]
        for layer, kind, shape, backend, fused, reason in self:
            cells = layer or "(model)", kind, "x".join(map(str, shape)), backend, " + ".join(fused) or "-"
            lines.append((*cells, reason))
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        table = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        on_kernels = sum(row.backend not in ("torch", "stock") for row in self)
        fused_count = sum(bool(row.fused) for row in self)
        return "\n".join(
            [*table, f"layer calls: {len(self)}, on kernels: {on_kernels}, fused: {fused_count}"]
        )


def explain(model: nn.Module, /, *inputs: Any, **keyword_inputs: Any) -> Explanation:
    """Call `model` without gradients, and return a row for each call of a layer that gpu_nn2d offers.

    A row has the fields `layer`, `kind`, `shape`, `backend`, `fused` and `reason`. The model's parameters,
    buffers and attributes, and the random generators, are left as they were.
    """
    check_model(model)
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("explain cannot look inside a TorchScript module; pass the original model")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} is not initialised yet; run the model once before explain")

    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())  # DDP and FSDP would wait for a backward pass
        if "torch._dynamo" in sys.modules:  # or else nothing is compiled
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(preserved(model))
        recorder = _Recorder(model, stack.enter_context(log.recording(all_threads=False)))
        observers.append(recorder.batch_norm_ran)
        stack.callback(observers.remove, recorder.batch_norm_ran)
        for module in model.modules():
            # A hook on a fusable layer would stop its fusion.
            if not isinstance(module, Fusable) and (isinstance(module, _STOCK) or has_adapter(module)):
                stack.enter_context(module.register_forward_hook(recorder.layer_ran, with_kwargs=True))
        # DataParallel would run replicas, which have no names, on other threads.
        (model.module if isinstance(model, nn.DataParallel) else model)(*inputs, **keyword_inputs)
    return Explanation(recorder.rows)


class _Recorder:
    def __init__(self, model: nn.Module, calls: list[log.Call]) -> None:
        self.rows: list[Row] = []
        self._names = {id(module): name for name, module in model.named_modules()}
        self._calls = calls
        self._thread = threading.get_ident()

    def batch_norm_ran(
        self, layer: nn.Module, x: Tensor, residual: Tensor | None, activation: Activation, reason: str
    ) -> None:
        steps = None if residual is None else "add", _activation.parse(activation)[0]
        self._add(layer, x, tuple(filter(None, steps)), reason)

    def layer_ran(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> None:
        x = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        self._add(layer, x, (), "")

    def _add(self, layer: nn.Module, x: Tensor, fused: tuple[str, ...], reason: str) -> None:
        if threading.get_ident() != self._thread:
            return
        call = self._calls[-1] if self._calls else None
        self._calls.clear()
        if id(layer) not in self._names:
            return
        if not isinstance(layer, (Fusable, *_OURS)):
            backend, reason = "stock", _why_stock(layer)
        elif call is None:
            backend, reason = "torch", reason or "no kernel takes this input, or the call is transformed"
        else:
            backend, reason = call.backend, "; ".join(filter(None, [reason, call.reason]))
        self.rows.append(
            Row(self._names[id(layer)], type(layer).__name__, tuple(x.shape), backend, fused, reason)
        )


def _why_stock(layer: nn.Module) -> str:
    if has_adapter(layer):
        return "fuse has not been called on it"
    if any(type(layer) is ours.__bases__[-1] for ours in _OURS):
        return "convert has not been called on it"
    return "gpu_nn2d has no layer for this exact class, which may compute something else"
