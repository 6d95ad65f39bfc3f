"""Plans batch norm's two passes: what each is given, allocates and returns. The backend adds the launches."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..._backends.protocol import Backend, Kernels
from ..._norm_arguments import Affine, Epilogue, Gradients, Running, Saved
from ..._schedule import Buffer, Schedule, Signature, Variable, accumulator, signature_of
from ..buffers import as_image, as_saved, dense
from ..layout import layout_of
from ..runner import Runner, runner
from .peers import Peers


class Wanted(NamedTuple):
    """Which gradients are needed."""

    input: bool
    residual: bool
    weight: bool
    bias: bool


class Context(NamedTuple):
    """What backward needs to know of the forward pass."""

    backend: Backend
    layout: torch.memory_format
    parameter_dtype: torch.dtype
    wanted: Wanted
    training: bool
    eps: float
    activation: str | None
    slope: float
    synchronized: bool  # whether the statistics span processes


class PreparedCall(NamedTuple):
    """A forward pass that is ready to run. Its arguments and results are flat, which saves host time:

        forward(x, residual, weight, bias, running_mean, running_var, counter, momentum, peers)

    It returns `y` or, if `differentiable`, `(y, x, residual, gate, stats, weight, bias)`. The last six are
    the tensors to save for backward, with None for each one that backward does not need.
    """

    context: Context
    differentiable: bool
    forward: Runner


def context_of(
    backend: Backend,
    x: Tensor,
    affine: Affine[Tensor],
    epilogue: Epilogue[Tensor],
    *,
    training: bool,
    eps: float,
    synchronized: bool,
) -> Context:
    tensors = x, epilogue.residual, affine.weight, affine.bias
    parameter = affine.bias if affine.weight is None else affine.weight
    return Context(
        backend=backend,
        layout=layout_of(x),
        parameter_dtype=x.dtype if parameter is None else parameter.dtype,
        wanted=Wanted(
            *(tensor is not None and tensor.requires_grad and torch.is_grad_enabled() for tensor in tensors)
        ),
        training=training,
        eps=eps,
        activation=epilogue.activation,
        slope=epilogue.slope,
        synchronized=synchronized,
    )


def _per_channel_input(schedule: Schedule, tensor: Tensor | None) -> Buffer | None:
    """Parameters may be views into one flat buffer, so no kernel relies on their alignment."""
    if tensor is None:
        return schedule.optional_input(None)
    return schedule.input(signature_of(tensor))._replace(aligned=False)


def prepare_call(
    backend: Backend,
    x: Tensor,
    affine: Affine[Tensor],
    running: Running[Tensor],
    epilogue: Epilogue[Tensor],
    *,
    training: bool,
    eps: float,
    processes: int = 1,
) -> PreparedCall:
    """Plan the forward pass of checked arguments."""
    kernels, schedule = backend.kernels, Schedule(x.device)
    assert kernels is not None
    context = context_of(backend, x, affine, epilogue, training=training, eps=eps, synchronized=processes > 1)
    source = schedule.input(signature_of(x))
    residual = schedule.optional_input(None if epilogue.residual is None else signature_of(epilogue.residual))
    weight, bias, mean, var, counter = (
        _per_channel_input(schedule, tensor)
        for tensor in (affine.weight, affine.bias, running.mean, running.var, running.counter)
    )
    momentum: Variable | float | None = schedule.variable()
    peers = schedule.variable()
    if running.momentum is None:  # With no counter there is no cumulative average, and nothing is updated.
        momentum = 0.0 if counter is None else None

    # Backward needs the activation's derivative, and usually recomputes it from x and the residual. ReLU can
    # save a gate instead, which says where it let its input through. That pays only where it spares saving a
    # whole tensor: the residual, or the input of a frozen layer, whose backward sums nothing over x.
    differentiable = any(context.wanted)
    sums_x = training or context.wanted.weight or context.wanted.bias
    gated = differentiable and epilogue.activation == "relu" and (residual is not None or not sums_x)
    recomputed = epilogue.activation is not None and not gated

    image = dense(schedule, source, context.layout)
    y = schedule.empty_like(image)
    stats = schedule.empty((3, x.shape[1]), accumulator(x.dtype)) if training or differentiable else None
    mask = kernels.batch_norm_forward(
        schedule,
        image,
        y,
        Affine(weight, bias),
        Running(mean, var, counter, momentum),
        Epilogue(residual and as_image(schedule, residual), epilogue.activation, epilogue.slope),
        stats=stats,
        training=training,
        eps=eps,
        want_mask=gated,
        all_gather=functools.partial(_all_gather, schedule, peers, processes)
        if context.synchronized
        else None,
    )
    if not differentiable:
        schedule.results = (y,)
        return PreparedCall(context, differentiable, runner(schedule, kernels))

    saved = (
        source if sums_x or recomputed else None,
        residual if recomputed else None,
        (mask or y) if gated else None,
        stats,
        weight,
        bias if recomputed else None,
    )
    schedule.results = y, *saved
    # Compile backward's kernels along with forward's, guessing that grad_output will be laid out like y.
    expected = [buffer and schedule.signature_of(buffer) for buffer in saved]
    backward = functools.partial(plan_backward, kernels, context, schedule.signature_of(y), *expected)
    return PreparedCall(context, differentiable, runner(schedule, kernels, upcoming=backward))


def _all_gather(schedule: Schedule, peers: Variable, processes: int, local: Buffer) -> Buffer:
    gathered = schedule.empty((processes, *local.shape), local.dtype)
    schedule.call(Peers.all_gather, peers, gathered, local)
    return gathered


def plan_backward(
    kernels: Kernels, context: Context, grad_output: Signature, *saved: Signature | None
) -> Schedule:
    """The runner takes `grad_output`, the saved tensors and the peers. It returns the four gradients."""
    schedule, wanted = Schedule.on_device_of(grad_output), context.wanted
    grad = schedule.input(grad_output)
    x, residual, gate, stats, weight, bias = map(schedule.optional_input, saved)
    peers = schedule.variable()
    assert stats is not None
    channels = grad.shape[1]

    # Saved-tensor hooks, such as offloading, may hand tensors back in another layout.
    def image(buffer: Buffer) -> Buffer:
        return dense(schedule, as_saved(schedule, buffer, grad.shape, grad.dtype), context.layout)

    def parameter(buffer: Buffer) -> Buffer:
        return dense(schedule, as_saved(schedule, buffer, (channels,), context.parameter_dtype))

    if gate is not None and len(gate.shape) == 4:
        gate = image(gate)
    elif gate is not None:
        gate = dense(schedule, as_saved(schedule, gate, gate.shape, torch.uint8))
    stats = dense(schedule, as_saved(schedule, stats, (3, channels), accumulator(grad.dtype)))
    residual = residual and as_image(schedule, as_saved(schedule, residual, grad.shape, grad.dtype))

    grads: Gradients[Buffer] = Gradients()
    if wanted.input:
        grads.input = schedule.empty(grad.shape, grad.dtype, context.layout)
    if wanted.residual and context.activation:
        grads.residual = schedule.empty(grad.shape, grad.dtype, context.layout)
    if wanted.weight:
        grads.weight = schedule.empty((channels,), context.parameter_dtype)
    if wanted.bias:
        grads.bias = schedule.empty((channels,), context.parameter_dtype)

    if grads != Gradients() or context.synchronized:
        kernels.batch_norm_backward(
            schedule,
            as_image(schedule, grad),
            grads,
            Saved(stats, x and image(x), gate),
            Affine(weight and parameter(weight), bias and parameter(bias)),
            Epilogue(residual, context.activation, context.slope),
            training=context.training,
            all_reduce=functools.partial(schedule.call, Peers.all_reduce, peers)
            if context.synchronized
            else None,
        )
    # With no activation, the residual's gradient is the output's.
    schedule.results = (
        grads.input,
        (grads.residual or grad) if wanted.residual else None,
        grads.weight,
        grads.bias,
    )
    return schedule
