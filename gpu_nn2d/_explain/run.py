"""Runs the model, and collects a row for each call of a layer."""

import sys
import threading
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from .._backends import log
from .._fusion.events import LEAVES_THE_MODEL, Event, cannot_follow, observers
from .._fusion.forward import Fusable
from .._fusion.steps import Role
from .._originals import has_foreign_forward
from .._swap import check_model
from . import layers
from .followers import Followers, Trail
from .report import COMPOSED, MISSED, NOTHING_FOLLOWS, Explanation, Row
from .snapshot import preserved

_NO_KERNEL = "no kernel takes this input, or the call is transformed"
_STAGES = Role.SQUEEZE_EXCITE, Role.SCALE, Role.MAX_POOL


def explain(model: nn.Module, /, *inputs: Any, **keyword_inputs: Any) -> Explanation:
    """Call `model` without gradients. Return a row for each call of a norm or a layer that gpu_nn2d offers.

    A row has the fields `layer`, `kind`, `shape`, `backend`, `fused` and `reason`. Printed, the rows end in
    a summary. The model's parameters, buffers and attributes, and the random generators, are left as they
    were.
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
        calls = stack.enter_context(log.recording(all_threads=False))
        recorder = _Recorder(model, calls, stack.enter_context(Followers()))
        observers.append(recorder.norm_ran)
        stack.callback(observers.remove, recorder.norm_ran)
        for layer in layers.listed(model):
            # A hook would stop a norm's fusion, so those report by themselves where they can.
            if not isinstance(layer, Fusable) or has_foreign_forward(layer):
                stack.enter_context(layer.register_forward_pre_hook(recorder.layer_starts))
                stack.enter_context(layer.register_forward_hook(recorder.layer_ran, with_kwargs=True))
        # DataParallel would run replicas, which have no names, on other threads.
        _call_model(model.module if isinstance(model, nn.DataParallel) else model, inputs, keyword_inputs)
    return Explanation(recorder.rows())


def _call_model(model: nn.Module, inputs: tuple[Any, ...], keyword_inputs: dict[str, Any]) -> None:
    """A look-ahead that gets as far as this function has followed a result out of the model."""
    model(*inputs, **keyword_inputs)


class _Recorder:
    """Makes rows from the norms' events, the other layers' hooks, and the backends' log."""

    def __init__(self, model: nn.Module, calls: list[log.LogEntry], followers: Followers) -> None:
        self._names = {id(module): name for name, module in model.named_modules()}
        self._calls = calls
        self._followers = followers
        self._thread = threading.get_ident()
        self._rows: list[Row] = []
        # By row: what has followed a norm that may have missed a step, and the look-ahead's reason.
        self._unfinished: dict[int, tuple[Trail, str]] = {}
        self._reported: set[int] = set()  # the layers that have sent an event since they last started

    def rows(self) -> list[Row]:
        rows = self._rows.copy()
        for index, (trail, reason) in self._unfinished.items():
            if reason == cannot_follow(_call_model.__code__):
                reason = LEAVES_THE_MODEL
            verdict = f"{MISSED} {' + '.join(trail.missed)}" if trail.missed else NOTHING_FOLLOWS
            parts = f"{verdict} ({reason})" if reason else verdict, rows[index].reason
            rows[index] = rows[index]._replace(reason="; ".join(filter(None, parts)))
        return rows

    def norm_ran(self, event: Event) -> None:
        if threading.get_ident() != self._thread:
            return
        call, has_added = self._take_call(), event.residual is not None
        if event.residual is not None:
            self._followers.taken_as_residual(event.residual)
        if id(event.layer) not in self._names:
            return
        self._reported.add(id(event.layer))
        if event.output is None:
            self._add(event.layer, event.input, "stock", (), event.reason)
            return
        # `Followers` finds adds and activations, but only up to the first activation.
        missed = []
        if event.missed in _STAGES or (event.missed is Role.ADD and event.activation):
            missed.append(event.missed.value)
        if event.activation is None:
            trail = self._followers.follow(event.output, has_added)
            trail.missed += missed
            self._unfinished[len(self._rows)] = trail, event.reason
        elif missed:
            self._unfinished[len(self._rows)] = Trail(order=0, has_added=True, missed=missed), event.reason

        backend, reason = (call.backend, call.reason) if call else ("torch", _NO_KERNEL)
        if event.backend is not None:
            backend, reason = event.backend.name, event.backend.reason
        if event.composed and backend != "torch":
            reason = f"{' and '.join(event.composed)} {COMPOSED}"
        self._add(event.layer, event.input, backend, event.fused, reason)

    def layer_starts(self, layer: nn.Module, args: tuple[Any, ...]) -> None:
        if threading.get_ident() == self._thread:
            self._take_call()  # A function of ours may have run since the last layer.
            self._reported.discard(id(layer))

    def layer_ran(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> None:
        if threading.get_ident() != self._thread or id(layer) in self._reported:
            return
        call = self._take_call()
        if not isinstance(layer, layers.OURS):
            backend, reason = "stock", layers.why_stock(layer)
        elif call is not None:
            backend, reason = call.backend, call.reason
        elif has_foreign_forward(layer):
            backend, reason = "stock", "its forward has been replaced on the instance, and does not call ours"
        else:
            backend, reason = "torch", _NO_KERNEL
        x = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
        if x is not None and id(layer) in self._names:
            self._add(layer, x, backend, (), reason)

    def _take_call(self) -> log.LogEntry | None:
        call = self._calls[-1] if self._calls else None
        self._calls.clear()
        return call

    def _add(self, layer: nn.Module, x: Tensor, backend: str, fused: tuple[str, ...], reason: str) -> None:
        if not isinstance(layer, nn.AdaptiveAvgPool2d):  # which may belong to a gate
            self._followers.consumed(x)
        shape = (x.numel(),) if x.is_nested else tuple(x.shape)  # as inside `nn.TransformerEncoder`
        self._rows.append(Row(self._names[id(layer)], type(layer).__name__, shape, backend, fused, reason))
