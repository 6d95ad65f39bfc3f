"""Batch norm, fused with an add and an activation."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .. import _activation
from .._backends import checkpointing
from .._backends.choice import KERNEL_DTYPES, covering, setting
from .._backends.log import record
from .._backends.protocol import Backend
from .._backends.torch_ops import batch_norm as torch_ops
from .._backends.tracing import ORDINARY_TYPES, eager_signature, is_traced
from .._norm_arguments import Affine, Epilogue, Running
from .._schedule import ALIGNMENT, Signature
from .arguments import check_tensor
from .batch_norm_autograd import apply_batch_norm, running_fields
from .batch_norm_checks import check_batch_size, check_residual, check_scalars, check_vectors
from .batch_norm_schedules import Call, prepare
from .layout import layout_of
from .peers import Peers
from .prepared import Cache

_MOST_EPILOGUES = 32  # for one kind of norm; a LeakyReLU's slope may change at every step


@dataclass(slots=True)
class Kind:
    """What all norms with the same key share, whatever their epilogue."""

    backend: Backend
    may_wait: (
        bool  # for its epilogue. False: the arguments are odd, and only running tells if torch takes them
    )
    plan: "Callable[[Norm, Epilogue[Tensor]], Call] | None"  # None: separate torch ops
    calls: dict[Hashable, Call]  # by epilogue


@dataclass(slots=True)
class Norm:
    """A batch norm whose arguments have been checked. `complete` gives it an epilogue, and runs it."""

    kind: Kind
    x: Tensor
    affine: Affine[Tensor]
    running: Running[Tensor]
    training: bool
    eps: float
    peers: Peers | None = None


# Only those that run on kernels. All others are checked each time.
kinds: Cache[Kind] = Cache()


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | nn.Module | None = None,
) -> Tensor:
    """Return `activation(F.batch_norm(...) + residual)`, computed without the intermediate tensors.

    `activation` is None, "relu", "relu6", "leaky_relu", "silu", "hardswish", "gelu", or an instance of
    the matching `torch.nn` class.
    """
    if momentum is None:
        raise TypeError("momentum must be a number; for a cumulative average use BatchNorm2d(momentum=None)")
    running = Running(running_mean, running_var, counter=None, momentum=momentum)
    epilogue = Epilogue(residual, *_activation.parse(activation))
    return run(input, Affine(weight, bias), running, epilogue, training=training, eps=eps)


def run(
    x: Tensor,
    affine: Affine[Tensor],
    running: Running[Tensor],
    epilogue: Epilogue[Tensor],
    *,
    training: bool,
    eps: float,
) -> Tensor:
    """`batch_norm` that also raises the counter, and takes `momentum=None` for a cumulative average."""
    described = eager_signature(x)
    if described is not None:
        return complete(check(x, described, affine, running, training, eps), epilogue)

    check_tensor(x, "input")
    if is_traced():
        return finish(torch_ops.forward(x, *_flat(affine, running, training, eps)), epilogue)
    return finish(_forward_eager(x, affine, running, training, eps), epilogue)


def check(
    x: Tensor,
    described: Signature,
    affine: Affine[Tensor],
    running: Running[Tensor],
    training: bool,
    eps: float,
) -> Norm:
    """Raise on a bad argument, and choose the backend. `described` is the eager signature of `x`."""
    key = key_of(x, described, affine, running, training, eps)
    kind = kinds.get(key)
    if kind is None:
        reason = _check(x, affine, running, training, eps)
        backend = Backend("torch", None, reason) if reason else covering(x, setting.name)
        if backend.kernels is None:
            kind = Kind(backend, not reason and x.dtype in KERNEL_DTYPES, None, {})
        else:
            kind = kinds.add(key, Kind(backend, True, plan_kernels, {}))
    return Norm(kind, x, affine, running, training, eps)


def complete(
    norm: Norm, epilogue: Epilogue[Tensor], apply: Callable[..., Tensor] = apply_batch_norm
) -> Tensor:
    """Run a checked norm. If a gradient is needed, that is through `apply`, an `autograd.Function`'s."""
    kind, x, affine, residual = norm.kind, norm.x, norm.affine, epilogue.residual
    key = _tensor_key(residual), epilogue.activation, epilogue.slope, torch.is_grad_enabled()
    call = kind.calls.get(key)
    if call is None:
        fusable = residual is None or check_residual(x, residual)
        if kind.plan is None:
            return finish(_on_torch(norm), epilogue)
        if not fusable:
            return finish(complete(norm, Epilogue(), apply), epilogue)
        if len(kind.calls) >= _MOST_EPILOGUES:
            kind.calls.clear()
        call = kind.calls[key] = kind.plan(norm, epilogue)
    record("batch_norm", kind.backend)
    if call.differentiable:  # Autograd looks for tensors only among the direct arguments.
        return apply(x, residual, affine.weight, affine.bias, norm.running, norm.peers, call)
    return call.forward(x, residual, affine.weight, affine.bias, *running_fields(norm.running), norm.peers)


def plan_kernels(norm: Norm, epilogue: Epilogue[Tensor]) -> Call:
    return prepare(
        norm.kind.backend,
        norm.x,
        norm.affine,
        norm.running,
        epilogue,
        training=bool(norm.training),
        eps=float(norm.eps),
        processes=norm.peers.size if norm.peers else 1,
    )


def _on_torch(norm: Norm) -> Tensor:
    record("batch_norm", norm.kind.backend)
    x = norm.x
    z = _forward_eager(x, norm.affine, norm.running, norm.training, norm.eps)
    # torch's CUDA code would keep the strides of a transposed input.
    return z.contiguous(memory_format=layout_of(x)) if x.dim() == 4 else z


def _forward_eager(
    x: Tensor, affine: Affine[Tensor], running: Running[Tensor], training: bool, eps: float
) -> Tensor:
    if running.momentum is None and running.counter is not None and checkpointing.is_selective():
        # A policy may save any op, so the statistics have to change in one op, as stock's do.
        running = Running(running.mean, running.var, running.counter, 1 / (float(running.counter) + 1))
    return torch_ops.forward_eager(x, *_flat(affine, running, training, eps))


def key_of(
    x: Tensor,
    described: Signature,
    affine: Affine[Tensor],
    running: Running[Tensor],
    training: bool,
    eps: float,
    processes: int = 1,
) -> Hashable:
    """Return all that a `Kind` depends on. The momentum's value is given to each run."""
    momentum = running.momentum
    if type(eps) is not float or type(momentum) is not float:
        check_scalars(training, momentum, eps)
    return (
        described,
        x.requires_grad,
        _tensor_key(affine.weight),
        _tensor_key(affine.bias),
        _tensor_key(running.mean),
        _tensor_key(running.var),
        _tensor_key(running.counter),
        momentum is None,
        bool(training),
        float(eps),
        processes,
        setting.name,
    )


def _tensor_key(tensor: Tensor | None) -> Hashable:
    """What is no ordinary tensor gives False, which no prepared call has in its key."""
    if tensor is None:
        return None
    if type(tensor) not in ORDINARY_TYPES or tensor.is_neg():
        return False
    try:
        aligned = not tensor.data_ptr() % ALIGNMENT
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, aligned, tensor.requires_grad
    except RuntimeError:  # It is sparse or nested, or has no storage.
        return False


def _check(x: Tensor, affine: Affine[Tensor], running: Running[Tensor], training: bool, eps: float) -> str:
    """Raise on a bad argument. Return why no kernel takes these, or ""."""
    if x.dim() < 2:
        if not x.numel():
            return "the input is empty"
        raise RuntimeError(f"input must have a channel dimension, but has shape {tuple(x.shape)}")
    check_scalars(training, running.momentum, eps)
    if training:
        check_batch_size(x.shape)
    reason = check_vectors(x, affine, running, training)
    return reason if x.dim() == 4 else f"no kernel for {x.dim()}D input"


def _flat(
    affine: Affine[Tensor], running: Running[Tensor], training: bool, eps: float
) -> torch_ops.Arguments:
    vectors = running.mean, running.var, running.counter, affine.weight, affine.bias
    return *vectors, training, running.momentum, eps


def finish(z: Tensor, epilogue: Epilogue[Tensor]) -> Tensor:
    """Apply the epilogue as torch ops."""
    return torch_ops.add_and_activate(z, epilogue.residual, epilogue.activation, epilogue.slope)
