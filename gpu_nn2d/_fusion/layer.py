"""What makes a batch norm module fusable."""

import functools
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook
from torch.utils._device import DeviceContext

from .. import _activation
from .._backends.torch_ops.batch_norm import Arguments
from .._backends.tracing import is_eager
from .._norm_arguments import Affine, Epilogue, Running
from .._ops import batch_norm, sync_batch_norm
from .._ops.peers import peers_of
from . import bytecode
from .deferred import Activation, Deferred, Unshared
from .lookahead import decide

# Set on each layer by `fuse`. Pickled models hold this name, and nothing else about fusion.
FUSED = "_gpu_nn2d_fused"

_BUFFER_NAMES = ("running_mean", "running_var", "num_batches_tracked")

# For `explain`. Each is told of every batch norm that ran: layer, input, residual, activation, reason.
observers: list[Callable[[nn.Module, Tensor, Tensor | None, Activation, str], None]] = []


class Fusable(nn.Module):
    """A layer that defines `_normalize`, and whose `forward` ends in `return call(self, input)`."""

    def _normalize(self, input: Tensor, epilogue: Epilogue[Tensor]) -> Tensor:
        """Return the batch norm of `input`, with `epilogue` applied."""
        raise NotImplementedError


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


class FusableSyncBatchNorm(FusableBatchNorm):
    """For subclasses of torch's SyncBatchNorm."""

    def _normalize(self: Any, input: Tensor, epilogue: Epilogue[Tensor]) -> Tensor:
        self._check_input_dim(input)
        self._check_non_zero_input_channels(input)
        peers = peers_of(self.process_group) if self.training else None
        if peers is None:
            return FusableBatchNorm._normalize(self, input, epilogue)
        run: Callable[..., Tensor] = sync_batch_norm.run
        if torch.compiler.is_compiling():  # Compiled and eager processes must make the same collectives.
            run = torch.compiler.disable(run)
        mean, var, counter, weight, bias, _, momentum, eps = self._arguments()
        return run(
            input, Affine(weight, bias), Running(mean, var, counter, momentum), epilogue, eps=eps, peers=peers
        )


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
        reason = ""
    elif FUSED not in layer.__dict__:
        reason = "fuse has not been called on it"
    else:
        reason = _obstacle(x)
        if not reason:
            adds, activates, awaits_shortcut, reason = decide(layer, sys._getframe(1))
            if activates or adds:
                return Deferred(functools.partial(_run, layer), x, activates, reason)
            if awaits_shortcut:
                return Unshared(_run(layer, x, None, None, reason))
    return _run(layer, x, residual, activation, reason)


def _run(layer: Fusable, x: Tensor, residual: Tensor | None, activation: Activation, reason: str) -> Tensor:
    y = layer._normalize(x, Epilogue(residual, *_activation.parse(activation)))
    if observers:
        report(layer, x, residual, activation, reason)
    return y


def report(layer: Fusable, x: Tensor, residual: Tensor | None, activation: Activation, reason: str) -> None:
    for observer in observers:
        observer(layer, x, residual, activation, reason)


def _obstacle(x: Tensor) -> str:
    """Return why no batch norm of `x` may be deferred now, or ""."""
    if not bytecode.IS_SUPPORTED:
        return "fusion does not know the bytecode of this Python"
    # Between graph breaks, `torch.compile` would trace the frames that handle the stand-in.
    if not is_eager(x) or torch._C._dynamo.eval_frame.get_eval_frame_callback() not in (None, False):
        return "the call is traced or transformed, or its input is a tensor subclass"
    if _has_any_global_hook():
        return "a hook is set on all modules"
    if not torch._C._is_torch_function_enabled():
        return "__torch_function__ is disabled"
    for depth in range(torch._C._len_torch_function_stack()):  # `torch.device` pushes a harmless mode
        if type(torch._C._get_function_stack_at(depth)) is not DeviceContext:
            return "a TorchFunctionMode is active"
    return ""
