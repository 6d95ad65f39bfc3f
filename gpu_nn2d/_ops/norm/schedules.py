"""Plans a norm's two passes: what each is given, allocates and returns. The backend adds the launches."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._backends.protocol import Backend, Kernels
from ..._norm_arguments import Affine, Epilogue, Gradients, Saved
from ..._schedule import Buffer, Schedule, Shape, Signature, accumulator, signature_of
from ..buffers import as_image, as_saved, dense
from ..runner import Runner, runner
from .checked import CheckedNorm
from .inputs import saved_vector, statistics_inputs, vector_inputs
from .peers import Peers


class Wanted(NamedTuple):
    """Which gradients are needed."""

    input: bool
    residual: bool
    weight: bool
    bias: bool
    slopes: bool


class Context(NamedTuple):
    """What backward needs to know of the forward pass."""

    backend: Backend
    groups: int | None  # None for a batch norm
    layout: torch.memory_format  # of the input
    input_dtype: torch.dtype
    parameter_dtype: torch.dtype
    wanted: Wanted
    training: bool
    eps: float
    activation: str | None
    slope: float
    activation_first: bool  # only if a scale or an add follows the activation
    synchronized: bool  # whether the statistics span processes


class PreparedCall(NamedTuple):
    """A forward pass that is ready to run. Its arguments and results are flat, which saves host time:

        forward(x, residual, weight, bias, slopes, scale, running_mean, running_var, counter, momentum, peers)

    It returns `y` or, if `differentiable`, `(y, x, residual, passed, stats, weight, bias, slopes, scale)`.
    After `y` come the tensors to save for backward, with None for each one that backward does not need.
    """

    context: Context
    differentiable: bool
    forward: Runner


def context_of(norm: CheckedNorm, epilogue: Epilogue[Tensor]) -> Context:
    x, affine, prepared = norm.x, norm.affine, norm.prepared
    tensors = x, epilogue.residual, affine.weight, affine.bias, epilogue.slopes
    parameter = next((tensor for tensor in tensors[2:] if tensor is not None), x)
    return Context(
        backend=prepared.backend,
        groups=prepared.groups,
        layout=prepared.input_layout,
        input_dtype=x.dtype,
        parameter_dtype=parameter.dtype,
        wanted=Wanted(
            *(tensor is not None and tensor.requires_grad and torch.is_grad_enabled() for tensor in tensors)
        ),
        training=bool(norm.training),
        eps=float(norm.eps),
        activation=epilogue.activation,
        slope=epilogue.slope,
        activation_first=epilogue.activation is not None and not epilogue.ends_in_activation,
        synchronized=norm.peers is not None,
    )


def as_vector(values: Buffer, length: int) -> Buffer:
    """See an image scale or PReLU's slopes as `[length]`. A single value is repeated, by a stride of 0."""
    stride = values.strides[0] if values.numel > 1 else 0
    return values.view((length,), (stride,))._replace(aligned=False)


def _epilogue_buffers(
    schedule: Schedule,
    context: Context,
    shape: Shape,
    residual: Buffer | None,
    slopes: Buffer | None,
    scale: Buffer | None,
) -> Epilogue[Buffer]:
    """Return the epilogue of an input of this shape, as the kernels take it."""
    return Epilogue(
        residual=residual and as_image(schedule, residual),
        activation=context.activation,
        slope=context.slope,
        slopes=slopes and as_vector(dense(schedule, slopes), shape[1]),
        image_scale=scale and as_vector(dense(schedule, scale), shape[0]),
        activation_first=context.activation_first,
    )


def _stats_shape(context: Context, shape: Shape) -> Shape:
    """See the `Kernels` protocol."""
    images, channels = shape[:2]
    return (3, channels) if context.groups is None else (2, images, context.groups)


def prepare_call(norm: CheckedNorm, epilogue: Epilogue[Tensor]) -> PreparedCall:
    """Plan the forward pass."""
    x, affine, context = norm.x, norm.affine, context_of(norm, epilogue)
    kernels, schedule = context.backend.kernels, Schedule(x.device)
    assert kernels is not None
    source = schedule.input(signature_of(x))
    residual = schedule.optional_input(None if epilogue.residual is None else signature_of(epilogue.residual))
    vectors = affine.weight, affine.bias, epilogue.slopes, epilogue.image_scale
    weight, bias, slopes, scale = vector_inputs(schedule, *vectors)
    running_buffers, all_gather = statistics_inputs(schedule, norm.running, norm.processes)

    # Backward needs the activation's derivative, and usually recomputes it from x and the residual. A final
    # ReLU can instead save where it let its input through. That pays only where it spares saving a whole
    # tensor: the residual, or the input of a frozen layer, whose backward sums nothing over x.
    differentiable = any(context.wanted)
    sums_x = norm.always_saves_input
    saves_passed = differentiable and norm.can_save_passed(epilogue) and (residual is not None or not sums_x)
    recomputed = epilogue.activation is not None and not saves_passed

    image = dense(schedule, source, context.layout)
    if norm.prepared.layout is context.layout:
        y = schedule.empty_like(image, norm.dtype)
    else:
        y = schedule.empty(x.shape, norm.dtype, norm.prepared.layout)
    if context.groups is None:
        needs_stats = differentiable or context.training  # Its launches hand them on in this buffer.
        forward = functools.partial(kernels.batch_norm_forward, all_gather=all_gather)
    else:
        needs_stats = differentiable
        forward = functools.partial(kernels.group_norm_forward, groups=context.groups)
    stats = schedule.empty(_stats_shape(context, x.shape), accumulator(x.dtype)) if needs_stats else None
    mask = forward(
        schedule,
        as_image(schedule, image),
        as_image(schedule, y),
        Affine(weight, bias),
        running_buffers,
        _epilogue_buffers(schedule, context, x.shape, residual=residual, slopes=slopes, scale=scale),
        stats=stats,
        training=context.training,
        eps=context.eps,
        want_mask=saves_passed,
    )
    if not differentiable:
        schedule.results = (y,)
        return PreparedCall(context, differentiable, runner(schedule, kernels))

    saved = (
        source if sums_x or recomputed else None,
        residual if recomputed and not context.activation_first else None,
        (mask or y) if saves_passed else None,
        stats,
        weight,
        bias if recomputed else None,
        slopes,
        scale,
    )
    schedule.results = y, *saved
    # Compile backward's kernels along with forward's, guessing that grad_output will be laid out like y.
    expected = [buffer and schedule.signature_of(buffer) for buffer in saved]
    backward = functools.partial(plan_backward, kernels, context, schedule.signature_of(y), *expected)
    return PreparedCall(context, differentiable, runner(schedule, kernels, upcoming=backward))


def plan_backward(
    kernels: Kernels, context: Context, grad_output: Signature, *saved: Signature | None
) -> Schedule:
    """The runner takes `grad_output`, the saved tensors and the peers. It returns `Wanted`'s gradients."""
    schedule, wanted = Schedule.on_device_of(grad_output), context.wanted
    grad = schedule.input(grad_output)
    x, residual, passed, stats, weight, bias, slopes, scale = map(schedule.optional_input, saved)
    peers = schedule.variable()
    assert stats is not None
    channels = grad.shape[1]

    # Saved-tensor hooks, such as offloading, may hand tensors back in another layout.
    def image(buffer: Buffer, dtype: torch.dtype) -> Buffer:
        restored = as_saved(schedule, buffer, grad.shape, dtype)
        return as_image(schedule, dense(schedule, restored, context.layout))

    def parameter(buffer: Buffer) -> Buffer:
        return dense(schedule, as_saved(schedule, buffer, (channels,), context.parameter_dtype))

    if passed is not None and len(passed.shape) > 1:
        passed = image(passed, grad.dtype)
    elif passed is not None:
        passed = dense(schedule, as_saved(schedule, passed, passed.shape, torch.uint8))
    stats = dense(
        schedule, as_saved(schedule, stats, _stats_shape(context, grad.shape), accumulator(grad.dtype))
    )
    epilogue = _epilogue_buffers(
        schedule,
        context,
        grad.shape,
        residual=residual and as_saved(schedule, residual, grad.shape, grad.dtype),
        slopes=slopes and saved_vector(schedule, slopes, channels, context.parameter_dtype),
        scale=scale and saved_vector(schedule, scale, grad.shape[0], grad.dtype),
    )

    grads: Gradients[Buffer] = Gradients()
    if wanted.input:
        grads.input = as_image(schedule, schedule.empty(grad.shape, context.input_dtype, context.layout))
    if wanted.residual and context.activation and not context.activation_first:
        grads.residual = as_image(schedule, schedule.empty(grad.shape, grad.dtype, context.layout))
    if wanted.weight:
        grads.weight = schedule.empty((channels,), context.parameter_dtype)
    if wanted.bias:
        grads.bias = schedule.empty((channels,), context.parameter_dtype)
    if wanted.slopes:  # If one slope serves all channels, autograd adds these up.
        grads.slopes = schedule.empty((channels,), context.parameter_dtype)

    if grads != Gradients() or context.synchronized:
        backward: Callable[..., None] = kernels.batch_norm_backward
        if context.groups is not None:
            backward = kernels.group_norm_backward
        elif context.synchronized:
            all_reduce = functools.partial(schedule.call, Peers.all_reduce, peers)
            backward = functools.partial(backward, all_reduce=all_reduce)
        backward(
            schedule,
            as_image(schedule, grad),
            grads,
            Saved(stats, x and image(x, context.input_dtype), passed),
            Affine(weight and parameter(weight), bias and parameter(bias)),
            epilogue,
            training=context.training,
        )
    # With no activation after the add, the residual's gradient is the output's.
    grad_residual = (grads.residual or grad) if wanted.residual else None
    schedule.results = grads.input, grad_residual, grads.weight, grads.bias, grads.slopes
    return schedule
