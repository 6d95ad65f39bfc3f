"""The base classes of the norm modules. They turn a module's state into the arguments of the op."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..._backends.torch_ops.batch_norm import Arguments
from ..._norm_arguments import Affine, Epilogue, Running
from ..._schedule import Signature
from . import group, sync
from .batch import check, run
from .checked import CheckedNorm
from .forward import apply_unfused
from .peers import Peers, peers_of

_BUFFER_NAMES = ("running_mean", "running_var", "num_batches_tracked")
_NO_RUNNING: Running[Tensor] = Running()


class NormLayer(nn.Module):
    def _normalize(self, input: Tensor, epilogue: Epilogue[Tensor]) -> Tensor:
        """Return the norm of `input`, with `epilogue` applied."""
        raise NotImplementedError

    def _check_arguments(self, input: Tensor, signature: Signature) -> CheckedNorm | None:
        """Check the arguments without running, so that `run_checked` can be given an epilogue later.

        Return None for an input that only `_normalize` can take.
        """
        raise NotImplementedError


class BatchNormLayer(NormLayer):
    """For subclasses of torch's batch norms."""

    def _arguments(self: Any) -> Arguments:
        """Apply stock's rules for the layer's mode. TorchScript compiles this, so the result is flat."""
        training = self.training
        updates_buffers = training and self.track_running_stats
        if not torch.jit.is_scripting():
            mean, var, counter, weight, bias = _buffers_and_parameters(self)
        else:
            mean, var, counter = self.running_mean, self.running_var, self.num_batches_tracked
            weight, bias = self.weight, self.bias
        running_mean = mean if updates_buffers or not training else None
        running_var = var if updates_buffers or not training else None
        uses_batch_statistics = training or (running_mean is None and running_var is None)
        return (
            running_mean,
            running_var,
            counter if updates_buffers else None,
            weight,
            bias,
            uses_batch_statistics,
            self.momentum,
            self.eps,
        )

    def _normalize(self, input: Tensor, epilogue: Epilogue[Tensor]) -> Tensor:
        mean, var, counter, weight, bias, training, momentum, eps = self._arguments()
        running = Running(mean, var, counter, momentum)
        return run(input, Affine(weight, bias), running, epilogue, training=training, eps=eps)

    def _check_arguments(self, input: Tensor, signature: Signature) -> CheckedNorm | None:
        mean, var, counter, weight, bias, training, momentum, eps = self._arguments()
        running = Running(mean, var, counter, momentum)
        return check(input, signature, Affine(weight, bias), running, training, eps)


class SyncBatchNormLayer(BatchNormLayer):
    """For subclasses of torch's SyncBatchNorm. In eval mode, or in a single process, it is a batch norm."""

    def _peers(self: Any, input: Tensor) -> Peers | None:
        """Check `input` as stock does, and return the processes that share its statistics."""
        self._check_input_dim(input)
        self._check_non_zero_input_channels(input)
        return peers_of(self.process_group) if self.training else None

    def _normalize(self, input: Tensor, epilogue: Epilogue[Tensor]) -> Tensor:
        peers = self._peers(input)
        if peers is None:
            return BatchNormLayer._normalize(self, input, epilogue)
        run_synchronized: Callable[..., Tensor] = sync.run
        if torch.compiler.is_compiling():  # Compiled and eager processes must make the same collectives.
            run_synchronized = torch.compiler.disable(run_synchronized)
        mean, var, counter, weight, bias, _, momentum, eps = self._arguments()
        running = Running(mean, var, counter, momentum)
        return run_synchronized(input, Affine(weight, bias), running, epilogue, eps=eps, peers=peers)

    def _check_arguments(self, input: Tensor, signature: Signature) -> CheckedNorm | None:
        peers = self._peers(input)
        if peers is None:
            return BatchNormLayer._check_arguments(self, input, signature)
        mean, var, counter, weight, bias, _, momentum, eps = self._arguments()
        running = Running(mean, var, counter, momentum)
        return sync.check(input, signature, Affine(weight, bias), running, eps, peers)


class GroupedLayer(NormLayer):
    """A norm that takes each image's statistics apart."""

    def _group_arguments(self) -> group.GroupArguments:
        raise NotImplementedError

    def _normalize(self, input: Tensor, epilogue: Epilogue[Tensor]) -> Tensor:
        return group.run(input, self._group_arguments(), epilogue)

    def _check_arguments(self, input: Tensor, signature: Signature) -> CheckedNorm | None:
        return group.check(input, signature, self._group_arguments())


class GroupNormLayer(GroupedLayer):
    """For subclasses of torch's GroupNorm."""

    def _group_arguments(self: Any) -> group.GroupArguments:
        return group.GroupArguments(
            self.num_groups, _affine(self), _NO_RUNNING, True, self.eps, self.keep_layout, self.keep_dtype
        )


class InstanceNormLayer(GroupedLayer):
    """For subclasses of torch's instance norms, which also take one image with no batch dimension."""

    def _group_arguments(self: Any) -> group.GroupArguments:
        buffers = self._buffers
        if "running_mean" in buffers and "running_var" in buffers:
            running = Running(buffers["running_mean"], buffers["running_var"], None, self.momentum or 0.0)
        else:
            running = Running(self.running_mean, self.running_var, None, self.momentum or 0.0)
        uses_input_statistics = self.training or not self.track_running_stats
        return group.GroupArguments(
            None, _affine(self), running, uses_input_statistics, self.eps, self.keep_layout
        )

    def _normalize(self: Any, input: Tensor, epilogue: Epilogue[Tensor]) -> Tensor:
        if input.dim() != self._get_no_batch_dim():
            return group.run(input, self._group_arguments(), epilogue)
        residual = epilogue.residual
        if isinstance(residual, Tensor) and residual.dim() > input.dim():  # The sum is no single image.
            return apply_unfused(self._normalize(input, Epilogue()), epilogue)
        if isinstance(residual, Tensor):
            epilogue = replace(epilogue, residual=residual.unsqueeze(0))
        return group.run(input.unsqueeze(0), self._group_arguments(), epilogue).squeeze(0)

    def _check_arguments(self: Any, input: Tensor, signature: Signature) -> CheckedNorm | None:
        if input.dim() == self._get_no_batch_dim():
            return None
        return group.check(input, signature, self._group_arguments())


def _affine(layer: Any) -> Affine[Tensor]:
    """As `_buffers_and_parameters`."""
    parameters = layer._parameters
    if "weight" in parameters and "bias" in parameters:
        return Affine(parameters["weight"], parameters["bias"])
    return Affine(layer.weight, layer.bias)


def _buffers_and_parameters(layer: Any) -> tuple[Any, ...]:
    """Read the module's dicts directly. Five calls of `Module.__getattr__` would take a fifth of the call."""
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
