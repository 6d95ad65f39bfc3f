"""Batch norm, fused with an add and an activation."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from .. import _activation
from .._backends.choice import covering, setting
from .._backends.log import record
from .._backends.protocol import Backend
from .._backends.torch_ops import batch_norm as torch_ops
from .._backends.tracing import ORDINARY_TYPES, eager_signature
from .._norm_arguments import Affine, Epilogue, Running, Saved
from .._schedule import ALIGNMENT, Signature
from .arguments import check_tensor
from .autograd import backward_runner, direct_apply
from .batch_norm_checks import check_batch_size, check_residual, check_scalars, check_vectors
from .batch_norm_schedules import Call, Context, plan_backward, prepare
from .layout import layout_of, to_layout
from .peers import Peers
from .prepared import Cache

# Only calls that run wholly on kernels. All others are checked each time.
calls: Cache[Call] = Cache()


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
    if described is None:
        check_tensor(x, "input")
        return finish(torch_ops.forward(x, *_flat(affine, running, training, eps)), epilogue)

    key = key_of(x, described, affine, running, epilogue, training, eps)
    call = calls.get(key)
    if call is None:
        reason = _check(x, affine, running, training, eps)
        fusable = epilogue.residual is None or check_residual(x, epilogue.residual)
        backend = Backend("torch", None, reason) if reason else covering(x, setting.name)
        if backend.kernels is None:
            record("batch_norm", backend)
            z = torch_ops.forward_eager(x, *_flat(affine, running, training, eps), may_centre=not reason)
            if x.dim() == 4:  # torch's CUDA code would keep the strides of a transposed input.
                z = z.contiguous(memory_format=layout_of(x))
            return finish(z, epilogue)
        if not fusable:
            return finish(run(x, affine, running, Epilogue(), training=training, eps=eps), epilogue)
        call = calls.add(
            key, prepare(backend, x, affine, running, epilogue, training=bool(training), eps=float(eps))
        )
    return apply(call, x, affine, running, epilogue)


def key_of(
    x: Tensor,
    described: Signature,
    affine: Affine[Tensor],
    running: Running[Tensor],
    epilogue: Epilogue[Tensor],
    training: bool,
    eps: float,
    processes: int = 1,
) -> Hashable:
    """Return all that the checks and `prepare` depend on. The momentum's value is given to each run."""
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
        _tensor_key(epilogue.residual),
        epilogue.activation,
        epilogue.slope,
        bool(training),
        float(eps),
        processes,
        torch.is_grad_enabled(),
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


def apply(
    call: Call,
    x: Tensor,
    affine: Affine[Tensor],
    running: Running[Tensor],
    epilogue: Epilogue[Tensor],
    peers: Peers | None = None,
) -> Tensor:
    """Run a prepared call, under autograd only if a gradient is needed."""
    record("batch_norm", call.context.backend)
    if call.differentiable:  # Autograd looks for tensors only among the direct arguments.
        return _apply(x, epilogue.residual, affine.weight, affine.bias, running, peers, call)
    return call.forward(x, epilogue.residual, affine.weight, affine.bias, *_fields(running), peers)


def _fields(running: Running[Tensor]) -> tuple[Any, ...]:
    momentum = running.momentum
    return running.mean, running.var, running.counter, None if momentum is None else float(momentum)


class BatchNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        running: Running[Tensor],
        peers: Peers | None,
        call: Call,
    ) -> Tensor:
        y, *saved = call.forward(x, residual, weight, bias, *_fields(running), peers)
        ctx.save_for_backward(*saved)
        ctx.context, ctx.peers = call.context, peers
        return y

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        context, saved = ctx.context, ctx.saved_tensors
        run = backward_runner("batch_norm_backward", plan_backward, context, grad_output, saved)
        if run is None:
            return *_torch_backward(context, grad_output, saved, ctx.peers), None, None, None
        return *run(grad_output, *saved, ctx.peers), None, None, None


_apply = direct_apply(BatchNormFunction)


def _torch_backward(
    context: Context, grad_output: Tensor, saved: tuple[Any, ...], peers: Peers | None
) -> list[Tensor | None]:
    x, residual, gate, stats, weight, bias = saved
    grad_input, *others = torch_ops.backward(
        grad_output,
        Saved(stats, x, None if gate is None else _passed(gate, grad_output.shape, context.layout)),
        Affine(weight, bias),
        Epilogue(residual, context.activation, context.slope),
        training=context.training,
        eps=context.eps,
        total=peers.total if peers else None,
    )
    grads = to_layout(grad_input, context.layout), *others
    return [grad if wanted else None for grad, wanted in zip(grads, context.wanted, strict=True)]


def _passed(gate: Tensor, shape: torch.Size, layout: torch.memory_format) -> Tensor:
    """Return where ReLU let its input through, from its output or its bit mask."""
    if gate.dtype != torch.uint8:
        return ~(gate <= 0)
    bits = gate[:, None] >> torch.arange(8, dtype=torch.uint8, device=gate.device)
    strides = torch.empty(shape, device="meta", memory_format=layout).stride()
    return (bits & 1).bool().as_strided(shape, strides)
