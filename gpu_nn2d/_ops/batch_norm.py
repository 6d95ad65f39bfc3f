"""Batch norm, fused with an add and an activation."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _activation
from .._backends.choice import Backend, backward_kernels, choose, torch_backend
from .._backends.torch_ops import batch_norm as torch_ops
from .._backends.tracing import is_eager
from .arguments import check_tensor
from .batch_norm_checks import check_batch_size, check_counter, check_residual, check_scalars, check_vectors
from .layout import as_image, empty, layout_of
from .peers import Peers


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
    return run(
        input, running_mean, running_var, None, weight, bias, training, momentum, eps, residual, activation
    )


def run(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    counter: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float | None,
    eps: float,
    residual: Tensor | None,
    activation: str | nn.Module | None,
) -> Tensor:
    """`batch_norm` that also raises `counter`, and takes `momentum=None` for a cumulative average."""
    name, slope = _activation.parse(activation)
    arguments = running_mean, running_var, counter, weight, bias, training, momentum, eps
    if not is_eager(x):
        check_tensor(x, "input")
        return torch_ops.add_and_activate(torch_ops.forward(x, *arguments), residual, name, slope)

    if x.dim() < 2 and not x.numel():
        torch_backend("batch_norm", "the input is empty")
        return torch_ops.add_and_activate(torch_ops.forward(x, *arguments), residual, name, slope)
    if x.dim() < 2:
        raise RuntimeError(f"input must have a channel dimension, but has shape {tuple(x.shape)}")
    check_scalars(training, momentum, eps)
    if training:
        check_batch_size(x.shape)
    reason = check_vectors(x, (running_mean, running_var, weight, bias), training) or check_counter(
        x, counter
    )
    fusable = residual is None or check_residual(x, residual)
    if x.dim() != 4:
        reason = f"no kernel for {x.dim()}D input"

    backend = torch_backend("batch_norm", reason) if reason else choose("batch_norm", x)
    if backend.kernels is None:
        z = torch_ops.forward_eager(x, *arguments, may_centre=not reason)
        if x.dim() == 4:  # As from the kernels. torch's CUDA code keeps the strides of a transposed input.
            z = z.contiguous(memory_format=layout_of(x))
        return torch_ops.add_and_activate(z, residual, name, slope)

    if momentum is not None or counter is None:
        momentum = float(momentum or 0.0)
    buffers = running_mean, running_var, counter
    if fusable:
        call = Call(backend, bool(training), momentum, float(eps), name, slope)
        return apply(x, residual, weight, bias, buffers, call)
    z = apply(x, None, weight, bias, buffers, Call(backend, bool(training), momentum, float(eps), None, 0.0))
    return torch_ops.add_and_activate(z, residual, name, slope)


class Call(NamedTuple):
    """All that a kernel call takes besides tensors. `Kernels.batch_norm_forward` explains the fields."""

    backend: Backend
    training: bool
    momentum: float | None
    eps: float
    activation: str | None
    slope: float
    peers: Peers | None = None


# running_mean, running_var and the counter
Buffers = tuple[Tensor | None, Tensor | None, Tensor | None]


def apply(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    buffers: Buffers,
    call: Call,
) -> Tensor:
    """Run checked arguments through the kernels, under autograd only if a gradient is needed."""
    if torch.is_grad_enabled():
        for tensor in (x, weight, bias, residual):
            if tensor is not None and tensor.requires_grad:
                return _BatchNorm.apply(x, residual, weight, bias, buffers, call)
    x = x.contiguous(memory_format=layout_of(x))
    return _forward(x, residual, weight, bias, buffers, call, want_stats=call.training, want_mask=False)[0]


def _forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    buffers: Buffers,
    call: Call,
    want_stats: bool,
    want_mask: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`x` must be dense."""
    backend, training, momentum, eps, activation, slope, peers = call
    assert backend.kernels is not None
    y = torch.empty_like(x)
    stats = None
    if want_stats:
        stats = x.new_empty((3, x.shape[1]), dtype=x.dtype if x.dtype is torch.float64 else torch.float32)
    mask = backend.kernels.batch_norm_forward(
        x,
        None if residual is None else as_image(residual),
        y,
        stats,
        weight,
        bias,
        *buffers,
        training,
        momentum,
        eps,
        activation,
        slope,
        want_mask,
        peers.all_gather if peers else None,
    )
    return y, stats, mask


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        buffers: Buffers,
        call: Call,
    ) -> Tensor:
        # Backward recomputes the activation from x. ReLU keeps a bit per element instead where that
        # spares keeping a whole tensor: the residual, or the input of a frozen layer.
        sums_x = call.training or ctx.needs_input_grad[2] or ctx.needs_input_grad[3]
        gated = call.activation == "relu" and (residual is not None or not sums_x)
        recomputed = call.activation is not None and not gated

        layout = layout_of(x)
        y, stats, mask = _forward(
            x.contiguous(memory_format=layout), residual, weight, bias, buffers, call, True, gated
        )
        ctx.save_for_backward(
            x if sums_x or recomputed else None,
            residual if recomputed else None,
            y if gated and mask is None else mask,
            stats,
            weight,
            bias if recomputed else None,
        )
        ctx.call = call, layout, None if bias is None else bias.dtype
        return y

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, residual, gate, stats, weight, bias = ctx.saved_tensors
        call, layout, bias_dtype = ctx.call
        backend, training, _, eps, activation, slope, peers = call
        wants_input, wants_residual, wants_weight, wants_bias = ctx.needs_input_grad[:4]

        kernels = backward_kernels("batch_norm_backward", backend, grad_output)
        if kernels is None:
            passed = None if gate is None else _passed(gate, grad_output.shape, layout)
            grads = torch_ops.backward(
                grad_output,
                x,
                residual,
                passed,
                stats,
                weight,
                bias,
                training,
                eps,
                activation,
                slope,
                peers.total if peers else None,
            )
            return (
                *(g if wanted else None for g, wanted in zip(grads, ctx.needs_input_grad, strict=False)),
                None,
                None,
            )

        shape = grad_output.shape
        grad_input = empty(grad_output, shape, layout) if wants_input else None
        grad_residual = empty(grad_output, shape, layout) if wants_residual and activation else None
        grad_weight = torch.empty_like(weight) if wants_weight else None
        grad_bias = stats.new_empty(shape[1], dtype=bias_dtype) if wants_bias else None
        if wants_input or wants_weight or wants_bias or grad_residual is not None or peers:
            # Saved-tensor hooks, such as offloading, may hand tensors back in another layout.
            if gate is not None and gate.dim() == 4:
                gate = gate.contiguous(memory_format=layout)
            kernels.batch_norm_backward(
                as_image(grad_output),
                None if x is None else x.contiguous(memory_format=layout),
                None if residual is None else as_image(residual),
                gate,
                stats,
                weight,
                bias,
                grad_input,
                grad_residual,
                grad_weight,
                grad_bias,
                training,
                activation,
                slope,
                peers.all_reduce if peers else None,
            )
        if wants_residual and not activation:
            grad_residual = grad_output
        return grad_input, grad_residual, grad_weight, grad_bias, None, None


def _passed(gate: Tensor, shape: torch.Size, layout: torch.memory_format) -> Tensor:
    """Return where ReLU let its input through, from its output or its bit mask."""
    if gate.dtype != torch.uint8:
        return ~(gate <= 0)
    bits = gate[:, None] >> torch.arange(8, dtype=torch.uint8, device=gate.device)
    strides = torch.empty(shape, device="meta", memory_format=layout).stride()
    return (bits & 1).bool().as_strided(shape, strides)
