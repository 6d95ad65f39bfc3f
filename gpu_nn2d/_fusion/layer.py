"""What makes a batch norm module fusable."""

import functools
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _activation
from .._backends.checkpointing import saved_tensor_hooks
from .._backends.torch_ops.batch_norm import Arguments
from .._backends.tracing import eager_signature
from .._norm_arguments import Affine, Epilogue, Running
from .._ops import batch_norm, sync_batch_norm
from .._ops.peers import Peers, peers_of
from .._originals import has_foreign_forward
from .._schedule import Signature
from . import saved_tensors
from .deferred import Activation, Deferred, Unshared
from .lookahead import decide
from .obstacles import TRACED, obstacle

# Set on each layer by `fuse`. Pickled models hold this name, and nothing else about fusion.
FUSED = "_gpu_nn2d_fused"

_BUFFER_NAMES = ("running_mean", "running_var", "num_batches_tracked")

# Takes an epilogue, and runs the batch norm with it.
Pending = Callable[[Epilogue[Tensor]], Tensor]


class Event(NamedTuple):
    """A batch norm that has run."""

    layer: nn.Module
    input: Tensor
    output: Tensor | None  # None if the layer is about to run its stock code
    residual: Tensor | None
    activation: str | None
    reason: str  # why no activation was fused


observers: list[Callable[[Event], None]] = []  # for `explain`


class Fusable(nn.Module):
    """A layer that defines these two methods, and whose `forward` ends in `return call(self, input)`."""

    def _normalize(self, input: Tensor, epilogue: Epilogue[Tensor]) -> Tensor:
        """Return the batch norm of `input`, with `epilogue` applied."""
        raise NotImplementedError

    def _defer(self, input: Tensor, described: Signature) -> Pending | None:
        """Raise what the batch norm would raise for these arguments. Return None if only running it tells."""
        raise NotImplementedError


def _pending(norm: batch_norm.Norm | None) -> Pending | None:
    return functools.partial(saved_tensors.complete_like_stock, norm) if norm and norm.kind.may_wait else None


def _tensors_of(layer: Any) -> tuple[Any, ...]:
    """Return a batch norm's buffers and parameters. `Module.__getattr__` would take a fifth of the call."""
    buffers, parameters = layer._buffers, layer._parameters
    if "weight" in parameters and "bias" in parameters and tuple(buffers) == _BUFFER_NAMES:
        return (
            buffers["running_mean"],
            buffers["running_var"],
            buffers["num_batches_tracked"],
            parameters["weight"],
            parameters["bias"],
        )
    # Pruning, parametrisations and DataParallel keep them elsewhere.
    return layer.running_mean, layer.running_var, layer.num_batches_tracked, layer.weight, layer.bias


class FusableBatchNorm(Fusable):
    """For subclasses of torch's batch norms."""

    def _arguments(self: Any) -> Arguments:
        """Return what `torch_ops.batch_norm.forward` takes after the input."""
        training = self.training
        tracking = training and self.track_running_stats
        if not torch.jit.is_scripting():
            mean, var, counter, weight, bias = _tensors_of(self)
        else:
            mean, var, counter = self.running_mean, self.running_var, self.num_batches_tracked
            weight, bias = self.weight, self.bias
        running_mean = mean if tracking or not training else None
        running_var = var if tracking or not training else None
        return (
            running_mean,
            running_var,
            counter if tracking else None,
            weight,
            bias,
            training or (running_mean is None and running_var is None),
            self.momentum,
            self.eps,
        )

    def _normalize(self, input: Tensor, epilogue: Epilogue[Tensor]) -> Tensor:
        mean, var, counter, weight, bias, training, momentum, eps = self._arguments()
        running = Running(mean, var, counter, momentum)
        return batch_norm.run(input, Affine(weight, bias), running, epilogue, training=training, eps=eps)

    def _defer(self, input: Tensor, described: Signature) -> Pending | None:
        mean, var, counter, weight, bias, training, momentum, eps = self._arguments()
        running = Running(mean, var, counter, momentum)
        return _pending(batch_norm.check(input, described, Affine(weight, bias), running, training, eps))


class FusableSyncBatchNorm(FusableBatchNorm):
    """For subclasses of torch's SyncBatchNorm."""

    def _peers(self: Any, input: Tensor) -> Peers | None:
        """Check `input` as stock does, and return the processes that share its statistics."""
        self._check_input_dim(input)
        self._check_non_zero_input_channels(input)
        return peers_of(self.process_group) if self.training else None

    def _normalize(self, input: Tensor, epilogue: Epilogue[Tensor]) -> Tensor:
        peers = self._peers(input)
        if peers is None:
            return FusableBatchNorm._normalize(self, input, epilogue)
        run: Callable[..., Tensor] = sync_batch_norm.run
        if torch.compiler.is_compiling():  # Compiled and eager processes must make the same collectives.
            run = torch.compiler.disable(run)
        mean, var, counter, weight, bias, _, momentum, eps = self._arguments()
        return run(
            input, Affine(weight, bias), Running(mean, var, counter, momentum), epilogue, eps=eps, peers=peers
        )

    def _defer(self, input: Tensor, described: Signature) -> Pending | None:
        peers = self._peers(input)
        if peers is None:
            return FusableBatchNorm._defer(self, input, described)
        mean, var, counter, weight, bias, _, momentum, eps = self._arguments()
        running = Running(mean, var, counter, momentum)
        return _pending(sync_batch_norm.check(input, described, Affine(weight, bias), running, eps, peers))


def stock_forward(stock: type[nn.Module]) -> Any:
    """Return a copy of `stock.forward` named `_stock_forward`, since TorchScript has no `super()`."""
    forward: Any = stock.forward
    renamed = FunctionType(forward.__code__, forward.__globals__, "_stock_forward")
    renamed.__annotations__ = forward.__annotations__
    return renamed


def call(layer: Fusable, x: Tensor, residual: Tensor | None = None, activation: Activation = None) -> Any:
    """Run `layer`, or defer it. The caller must return the result at once, as it may be no tensor."""
    if torch.compiler.is_compiling():
        return layer._normalize(x, Epilogue(residual, *_activation.parse(activation)))
    if residual is not None or activation is not None:
        return _run(layer, x, None, residual, activation, "")
    state = layer.__dict__
    if FUSED not in state:
        return _run(layer, x, None, None, None, "fuse has not been called on it")
    if "forward" in state and has_foreign_forward(layer):
        return _run(layer, x, None, None, None, "its forward has been replaced on the instance")
    described = eager_signature(x)
    if described is None:
        return _run(layer, x, None, None, None, TRACED)
    if reason := obstacle():
        return _run(layer, x, None, None, None, reason)

    adds, activates, awaits_shortcut, reason = decide(layer, sys._getframe(1))
    if activates and saved_tensor_hooks() and saved_tensors.must_repeat_no_activation(layer):
        activates, reason = False, "it took no activation in the checkpoint's first pass"
    if activates or adds:
        pending = layer._defer(x, described)
        if pending is not None:
            return Deferred(functools.partial(_run, layer, x, pending), x, activates, reason)
        reason = "no kernel takes its arguments"
    y = _run(layer, x, None, None, None, reason)
    return Unshared(y) if awaits_shortcut else y


def _run(
    layer: Fusable,
    x: Tensor,
    pending: Pending | None,
    residual: Tensor | None,
    activation: Activation,
    reason: str,
) -> Tensor:
    name, slope = _activation.parse(activation)
    if name is None and saved_tensor_hooks():
        saved_tensors.note_no_activation(layer)
    epilogue = Epilogue(residual, name, slope)
    y = layer._normalize(x, epilogue) if pending is None else pending(epilogue)
    if observers:
        report(Event(layer, x, y, residual, name, reason))
    return y


def report_stock(layer: nn.Module, x: Tensor, reason: str) -> None:
    """Tell `explain` that an adapter of another library's layer is about to run that library's code."""
    if observers:
        report(Event(layer, x, None, None, None, reason))


def report(event: Event) -> None:
    for observer in observers:
        observer(event)
