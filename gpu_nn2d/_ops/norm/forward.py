"""Runs a batch norm, with an optional epilogue: a scale, an add and an activation.

A call has two halves, because under `fuse` the epilogue arrives some lines later than the norm's own
arguments. Each half looks up what it needs under a key, and works it out only if the key is new:

    norm = check(x, ...)               key: the norm's arguments       ->  a `PreparedNorm`
    y = run_checked(norm, epilogue)    key: the epilogue, grad mode    ->  a `PreparedCall` within that

So a new field of `Epilogue` must also go into the key in `run_checked`.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..._backends import checkpointing
from ..._backends.choice import KERNEL_DTYPES, backend_for, setting
from ..._backends.log import record
from ..._backends.protocol import Backend
from ..._backends.torch_ops import batch_norm as torch_ops
from ..._backends.tracing import ORDINARY_TYPES, eager_signature, is_traced
from ..._norm_arguments import Affine, Epilogue, Running
from ..._schedule import ALIGNMENT, Signature
from ..arguments import check_tensor
from ..layout import norm_layout, to_layout
from ..prepared import Cache
from .autograd import apply_batch_norm, running_fields
from .checks import check_arguments, check_epilogue, check_scalars, is_image_scale, is_like
from .peers import Peers
from .schedules import PreparedCall, prepare_call

_MAX_EPILOGUES = 32  # for one `PreparedNorm`. A LeakyReLU's slope may change at every training step.


@dataclass(slots=True)
class PreparedNorm:
    """What all norms with the same `norm_key` share, whatever their epilogue."""

    backend: Backend
    # Whether the norm may wait for its epilogue. Not if its arguments are so unusual that only running it
    # shows whether torch raises, because that error has to come from the norm's own line.
    can_defer: bool
    # Prepares the call for a new epilogue. None: the norm and its epilogue run as separate torch ops.
    prepare: "Callable[[CheckedNorm, Epilogue[Tensor]], PreparedCall] | None"
    dtype: torch.dtype  # of the result
    is_frozen: bool = False  # whether it follows the frozen layers' formula; see `frozen.py`
    calls: dict[Hashable, Any] = field(default_factory=dict)  # prepared calls, by the epilogue's key


@dataclass(slots=True)
class CheckedNorm:
    """One call of a batch norm, between its two halves: the arguments are checked, and nothing has run."""

    prepared: PreparedNorm
    x: Tensor
    affine: Affine[Tensor]
    running: Running[Tensor]
    training: bool
    eps: float
    peers: Peers | None = None

    @property
    def dtype(self) -> torch.dtype:
        return self.prepared.dtype

    @property
    def processes(self) -> int:
        return self.peers.size if self.peers else 1


# It holds only the norms that run on kernels. All others are checked at every call.
prepared_norms: Cache[PreparedNorm] = Cache()


def run(
    x: Tensor,
    affine: Affine[Tensor],
    running: Running[Tensor],
    epilogue: Epilogue[Tensor],
    *,
    training: bool,
    eps: float,
) -> Tensor:
    """Run both halves. Unlike `F.batch_norm`, this increments the counter, and takes `momentum=None`."""
    signature = eager_signature(x)
    if signature is not None:
        return run_checked(check(x, signature, affine, running, training, eps), epilogue)

    check_tensor(x, "input")
    if is_traced():
        z = torch_ops.forward(x, *_flat_arguments(affine, running, training, eps))
    else:  # a tensor subclass, say
        z = _untraced_torch_norm(x, affine, running, training, eps)
    return apply_unfused(z, epilogue)


def check(
    x: Tensor,
    signature: Signature,
    affine: Affine[Tensor],
    running: Running[Tensor],
    training: bool,
    eps: float,
    frozen_dtype: torch.dtype | None = None,
) -> CheckedNorm:
    """The first half: raise on a bad argument, and choose the backend. `signature` is that of `x`.

    `frozen_dtype` marks a frozen layer, and is the dtype of its result.
    """
    key = norm_key(x, signature, affine, running, training, eps, 1, frozen_dtype)
    prepared = prepared_norms.get(key)
    if prepared is None:
        why_no_kernel = check_arguments(x, affine, running, training, eps)
        backend = Backend("torch", None, why_no_kernel) if why_no_kernel else backend_for(x, setting.name)
        prepared = PreparedNorm(
            backend,
            can_defer=not why_no_kernel and x.dtype in KERNEL_DTYPES,
            prepare=None if backend.kernels is None else prepare_kernels,
            dtype=frozen_dtype or x.dtype,
            is_frozen=frozen_dtype is not None,
        )
        if backend.kernels is not None:
            prepared_norms.add(key, prepared)
    return CheckedNorm(prepared, x, affine, running, training, eps)


def run_checked(
    norm: CheckedNorm, epilogue: Epilogue[Tensor], apply: Callable[..., Tensor] = apply_batch_norm
) -> Tensor:
    """The second half: run the norm. `apply` is the `autograd.Function` to use if a gradient is needed."""
    prepared, x, affine = norm.prepared, norm.x, norm.affine
    residual, slopes, scale = epilogue.residual, epilogue.slopes, epilogue.image_scale
    key = (
        tensor_key(residual),
        epilogue.activation,
        epilogue.slope,
        None if slopes is None and scale is None else (tensor_key(slopes), tensor_key(scale)),
        epilogue.activation_first,
        torch.is_grad_enabled(),
    )
    call = prepared.calls.get(key)
    if call is None:
        check_epilogue(x, epilogue)
        if prepared.prepare is None:
            return apply_unfused(_run_on_torch(norm), epilogue)
        if not kernels_take(norm, epilogue):
            return apply_unfused(run_checked(norm, Epilogue(), apply), epilogue)
        call = remember(prepared.calls, key, prepared.prepare(norm, epilogue))
    record("batch_norm", prepared.backend)
    weight, bias = affine.weight, affine.bias
    if call.differentiable:  # Autograd looks for tensors only among the direct arguments, not in groups.
        return apply(x, residual, weight, bias, slopes, scale, norm.running, norm.peers, call)
    return call.forward(x, residual, weight, bias, slopes, scale, *running_fields(norm.running), norm.peers)


def remember(calls: dict[Hashable, Any], key: Hashable, call: Any) -> Any:
    """Store a prepared call, and return it."""
    if len(calls) >= _MAX_EPILOGUES:
        calls.clear()
    calls[key] = call
    return call


def kernels_take(norm: CheckedNorm, epilogue: Epilogue[Tensor]) -> bool:
    """Whether the epilogue's tensors are as the `Kernels` protocol wants them."""
    x, dtype = norm.x, norm.dtype
    return (
        (epilogue.residual is None or is_like(epilogue.residual, (x.shape,), dtype, x))
        and (epilogue.image_scale is None or is_image_scale(epilogue.image_scale, dtype, x))
        and (epilogue.slopes is None or kernels_take_slopes(norm, epilogue.slopes))
    )


def kernels_take_slopes(norm: CheckedNorm, slopes: Tensor) -> bool:
    x = norm.x
    others = norm.running.mean, norm.affine.weight, norm.affine.bias
    dtype = next((tensor.dtype for tensor in others if tensor is not None), x.dtype)
    needs_gradient = slopes.requires_grad and torch.is_grad_enabled()
    return (
        is_like(slopes, (x.shape[1:2], (1,)), dtype, x)
        and slopes.is_contiguous()
        and not (needs_gradient and norm.dtype is not x.dtype)
    )


def apply_unfused(z: Tensor, epilogue: Epilogue[Tensor]) -> Tensor:
    """Apply the epilogue to a batch norm's result, as torch ops."""
    return torch_ops.apply_epilogue(
        z,
        residual=epilogue.residual,
        activation=epilogue.activation,
        slope=epilogue.slope,
        slopes=epilogue.slopes,
        image_scale=epilogue.image_scale,
        activation_first=epilogue.activation_first,
    )


def prepare_kernels(norm: CheckedNorm, epilogue: Epilogue[Tensor]) -> PreparedCall:
    return prepare_call(
        norm.prepared.backend,
        norm.x,
        norm.affine,
        norm.running,
        epilogue,
        dtype=norm.dtype,
        training=bool(norm.training),
        eps=float(norm.eps),
        processes=norm.processes,
    )


def norm_key(
    x: Tensor,
    signature: Signature,
    affine: Affine[Tensor],
    running: Running[Tensor],
    training: bool,
    eps: float,
    processes: int = 1,
    frozen_dtype: torch.dtype | None = None,
) -> Hashable:
    """Return all that a `PreparedNorm` depends on. The momentum's value is passed to each run instead."""
    momentum = running.momentum
    if type(eps) is not float or type(momentum) is not float:  # The key would not show a wrong type.
        check_scalars(training, momentum, eps)
    return (
        signature,
        x.requires_grad,
        tensor_key(affine.weight),
        tensor_key(affine.bias),
        tensor_key(running.mean),
        tensor_key(running.var),
        tensor_key(running.counter),
        momentum is None,
        bool(training),
        float(eps),
        processes,
        frozen_dtype,
        setting.name,
    )


def tensor_key(tensor: Tensor | None) -> Hashable:
    """Anything but None or an ordinary tensor gives False. No stored key holds that, so the checks run."""
    if tensor is None:
        return None
    if type(tensor) not in ORDINARY_TYPES or tensor.is_neg():
        return False
    try:
        aligned = not tensor.data_ptr() % ALIGNMENT
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, aligned, tensor.requires_grad
    except RuntimeError:  # It is sparse or nested, or has no storage.
        return False


def _run_on_torch(norm: CheckedNorm) -> Tensor:
    record("batch_norm", norm.prepared.backend)
    x = norm.x
    if norm.prepared.is_frozen:
        return torch_ops.frozen(x, norm.affine, norm.running, norm.eps, norm.dtype)
    z = _untraced_torch_norm(x, norm.affine, norm.running, norm.training, norm.eps)
    return to_layout(z, norm_layout(x))  # torch's CUDA code would keep any transposed input's strides.


def _untraced_torch_norm(
    x: Tensor, affine: Affine[Tensor], running: Running[Tensor], training: bool, eps: float
) -> Tensor:
    if running.momentum is None and running.counter is not None and checkpointing.is_selective():
        # The policy may save, and later skip, any one op. So a single op must update the statistics, as in
        # stock, even though reading the counter makes the host wait.
        running = Running(running.mean, running.var, running.counter, 1 / (float(running.counter) + 1))
    return torch_ops.forward_eager(x, *_flat_arguments(affine, running, training, eps))


def _flat_arguments(
    affine: Affine[Tensor], running: Running[Tensor], training: bool, eps: float
) -> torch_ops.Arguments:
    tensors = running.mean, running.var, running.counter, affine.weight, affine.bias
    return *tensors, training, running.momentum, eps
