"""Plans both passes of both halves: what each is given, allocates and returns. The backend adds launches."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..._backends.protocol import Backend
from ..._norm_arguments import Affine, Epilogue, Gradients, Running, Saved
from ..._schedule import (
    Buffer,
    Schedule,
    Shape,
    Signature,
    Variable,
    accumulator,
    dense_strides,
    signature_of,
)
from ..batch_norm.forward import CheckedNorm
from ..batch_norm.peers import Peers
from ..batch_norm.schedules import _all_gather, _per_channel_input
from ..buffers import as_image, as_saved, dense
from ..layout import layout_of
from ..runner import Runner, runner
from .protocol import HANDOVER_FIELDS, SqueezeExciteKernels


class SqueezeContext(NamedTuple):
    """What backward needs to know of the norm."""

    backend: Backend
    shape: Shape  # This and the next two are x's.
    dtype: torch.dtype
    layout: torch.memory_format
    parameter_dtype: torch.dtype
    training: bool
    eps: float
    synchronized: bool  # whether the statistics span processes
    activation: str | None  # the one that comes first
    slope: float
    wants_input: bool  # These three say which gradients are needed.
    wants_weight: bool
    wants_bias: bool

    @property
    def differentiable(self) -> bool:
        return self.wants_input or self.wants_weight or self.wants_bias

    @property
    def means_shape(self) -> Shape:
        return *self.shape[:2], 1, 1

    @property
    def handover_shape(self) -> Shape:
        return HANDOVER_FIELDS, *self.shape[:2]


class ExciteContext(NamedTuple):
    backend: Backend
    norm: SqueezeContext
    activation: str | None  # the one that comes last
    slope: float
    wants_norm: bool  # whether squeeze's backward will follow
    wants_gate: bool
    wants_residual: bool


class SqueezeCall(NamedTuple):
    """Squeeze, ready to run: `forward(x, weight, bias, running_mean, running_var, counter, momentum, peers)`.

    It returns `(stats, means)` and, if it is differentiable, the three tokens that autograd.py describes.
    """

    context: SqueezeContext
    differentiable: bool
    copies_input: bool  # whether x has to be made dense first
    forward: Runner
    excite_calls: "dict[object, ExciteCall]"


class ExciteCall(NamedTuple):
    """Excite, ready to run: `forward(x, stats, weight, bias, gate, image_scale, residual)`.

    It returns y or, if `differentiable`, `(y, residual, relu_mask)`. The last two are None unless backward
    needs them.
    """

    context: ExciteContext
    differentiable: bool
    forward: Runner


def _needs_gradient(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def _optional_input(schedule: Schedule, tensor: Tensor | None) -> Buffer | None:
    return schedule.optional_input(None if tensor is None else signature_of(tensor))


def prepare_squeeze(
    kernels: SqueezeExciteKernels, norm: CheckedNorm, activation: str | None, slope: float
) -> SqueezeCall:
    x, affine, running = norm.x, norm.affine, norm.running
    parameter = affine.bias if affine.weight is None else affine.weight
    context = SqueezeContext(
        backend=norm.prepared.backend,
        shape=tuple(x.shape),
        dtype=x.dtype,
        layout=layout_of(x),
        parameter_dtype=x.dtype if parameter is None else parameter.dtype,
        training=bool(norm.training),
        eps=float(norm.eps),
        synchronized=norm.peers is not None,
        activation=activation,
        slope=slope,
        wants_input=_needs_gradient(x),
        wants_weight=_needs_gradient(affine.weight),
        wants_bias=_needs_gradient(affine.bias),
    )
    # Four sweeps read x. So one that is not dense is copied once, before both halves, and not by each pass.
    copies_input = not x.is_contiguous(memory_format=context.layout)
    schedule = Schedule(x.device)
    image = schedule.input(dense_signature(context, x.device) if copies_input else signature_of(x))
    weight, bias, mean, var, counter = (
        _per_channel_input(schedule, tensor)
        for tensor in (affine.weight, affine.bias, running.mean, running.var, running.counter)
    )
    momentum: Variable | float | None = schedule.variable()
    peers = schedule.variable()
    if running.momentum is None:  # With no counter there is no cumulative average, and nothing is updated.
        momentum = 0.0 if counter is None else None

    stats = schedule.empty((3, x.shape[1]), accumulator(x.dtype))
    means = schedule.empty(context.means_shape, x.dtype)
    kernels.squeeze_forward(
        schedule,
        image,
        means,
        Affine(weight, bias),
        Running(mean, var, counter, momentum),
        _first_activation(context),
        stats=stats,
        training=context.training,
        eps=context.eps,
        all_gather=norm.peers and functools.partial(_all_gather, schedule, peers, norm.peers.size),
    )
    schedule.results = stats, means
    if context.differentiable:
        schedule.results += (
            schedule.placeholder(context.shape, stats.dtype),
            schedule.placeholder(context.shape, x.dtype),
            schedule.placeholder(context.handover_shape, stats.dtype),
        )
    return SqueezeCall(context, context.differentiable, copies_input, runner(schedule, kernels), {})


def dense_signature(context: SqueezeContext, device: torch.device) -> Signature:
    return context.shape, dense_strides(context.shape, context.layout), context.dtype, device, True


def prepare_excite(
    kernels: SqueezeExciteKernels,
    norm: SqueezeContext,
    x: Tensor,
    stats: Tensor,
    affine: Affine[Tensor],
    gate: Tensor,
    epilogue: Epilogue[Tensor],
) -> ExciteCall:
    if norm.activation and epilogue.activation:
        raise ValueError("squeeze-excite takes an activation before the gate or after it, but not both")
    context = ExciteContext(
        backend=norm.backend,
        norm=norm,
        activation=epilogue.activation,
        slope=epilogue.slope,
        wants_norm=norm.differentiable and torch.is_grad_enabled(),
        wants_gate=_needs_gradient(gate),
        wants_residual=_needs_gradient(epilogue.residual),
    )
    differentiable = context.wants_norm or context.wants_gate or context.wants_residual
    schedule = Schedule(x.device)
    image, statistics = schedule.input(signature_of(x)), schedule.input(signature_of(stats))
    weight, bias = (_per_channel_input(schedule, tensor) for tensor in (affine.weight, affine.bias))
    gate_input = schedule.input(signature_of(gate))
    image_scale, residual = (
        _optional_input(schedule, each) for each in (epilogue.image_scale, epilogue.residual)
    )

    # Backward recomputes a last activation's input. ReLU's bit mask spares keeping a residual for that.
    y = schedule.empty(norm.shape, norm.dtype, norm.layout)
    relu_mask = kernels.excite_forward(
        schedule,
        image,
        y,
        Affine(weight, bias),
        _epilogue(context, residual and as_image(schedule, residual), image_scale),
        stats=statistics,
        gate=dense(schedule, gate_input),
        want_mask=differentiable and context.activation == "relu" and residual is not None,
    )
    if not differentiable:
        schedule.results = (y,)
        return ExciteCall(context, differentiable, runner(schedule, kernels))

    kept_residual = residual if context.activation and relu_mask is None else None
    schedule.results = y, kept_residual, relu_mask
    # Compile backward's kernels along with forward's, guessing that grad_output will be laid out like y.
    expected = y, image, statistics, weight, bias, gate_input, image_scale, kept_residual, relu_mask
    signatures = [buffer and schedule.signature_of(buffer) for buffer in expected]
    backward = functools.partial(plan_excite_backward, kernels, context, *signatures)
    return ExciteCall(context, differentiable, runner(schedule, kernels, upcoming=backward))


def _first_activation(norm: SqueezeContext) -> Epilogue[Buffer]:
    return Epilogue(
        activation=norm.activation, slope=norm.slope, activation_first=norm.activation is not None
    )


def _epilogue(
    context: ExciteContext, residual: Buffer | None, image_scale: Buffer | None
) -> Epilogue[Buffer]:
    """Return the whole op's epilogue, with whichever activation there is."""
    norm = context.norm
    epilogue = (
        _first_activation(norm) if norm.activation else Epilogue(None, context.activation, context.slope)
    )
    epilogue.residual = residual
    if image_scale is not None:
        stride = image_scale.strides[0] if image_scale.shape[0] > 1 else 0
        epilogue.image_scale = image_scale.view(norm.shape[:1], (stride,))
    return epilogue


def _restore_norm(
    schedule: Schedule, norm: SqueezeContext, *saved: Buffer | None
) -> tuple[Saved[Buffer], Affine[Buffer]]:
    """Take the saved x, statistics, weight and bias. Saved-tensor hooks may have changed their layouts."""
    x, stats, *parameters = saved
    assert x is not None and stats is not None
    channels = norm.shape[1]
    x = dense(schedule, as_saved(schedule, x, norm.shape, norm.dtype), norm.layout)
    stats = dense(schedule, as_saved(schedule, stats, (3, channels), accumulator(norm.dtype)))
    weight, bias = (
        each and dense(schedule, as_saved(schedule, each, (channels,), norm.parameter_dtype))
        for each in parameters
    )
    return Saved(stats, x), Affine(weight, bias)


def plan_excite_backward(
    kernels: SqueezeExciteKernels, context: ExciteContext, grad_output: Signature, *saved: Signature | None
) -> Schedule:
    """The runner takes `grad_output` and the saved tensors.

    It returns the gradients of the second and third token, of the gate and of the residual.
    """
    schedule, norm = Schedule.on_device_of(grad_output), context.norm
    grad = schedule.input(grad_output)
    *of_norm, gate, image_scale, residual, relu_mask = map(schedule.optional_input, saved)
    assert gate is not None

    # With no activation after it, v's gradient is the output's.
    needs_grad_v = context.wants_norm or context.wants_residual
    grad_v = grad_gate = handover = None
    if needs_grad_v and context.activation:
        grad_v = schedule.empty(norm.shape, norm.dtype, norm.layout)
    if context.wants_gate:
        grad_gate = schedule.empty(norm.means_shape, norm.dtype)
    if context.wants_norm:
        handover = schedule.empty(norm.handover_shape, accumulator(norm.dtype))

    if grad_v or grad_gate or handover:
        grad = as_image(schedule, grad)
        kept, affine = _restore_norm(schedule, norm, *of_norm)
        kept.passed = relu_mask and dense(
            schedule, as_saved(schedule, relu_mask, relu_mask.shape, torch.uint8)
        )
        residual = residual and as_image(schedule, as_saved(schedule, residual, norm.shape, norm.dtype))
        image_scale = image_scale and as_saved(schedule, image_scale, image_scale.shape, norm.dtype)
        kernels.excite_backward(
            schedule,
            grad,
            kept,
            affine,
            _epilogue(context, residual, image_scale),
            gate=dense(schedule, as_saved(schedule, gate, norm.means_shape, norm.dtype)),
            grad_v=grad_v,
            grad_gate=grad_gate,
            handover=handover,
        )
    schedule.results = (
        (grad_v or grad) if context.wants_norm else None,
        handover,
        grad_gate,
        (grad_v or grad) if context.wants_residual else None,
    )
    return schedule


def plan_squeeze_backward(
    kernels: SqueezeExciteKernels, context: SqueezeContext, any_grad: Signature, *inputs: Signature | None
) -> Schedule:
    """The runner takes `grad_means`, `grad_v`, the handover, the four saved tensors and the peers.

    It returns the gradients of the input, the weight and the bias.
    """
    schedule = Schedule.on_device_of(any_grad)
    grad_means, grad_v, handover, *of_norm = map(schedule.optional_input, inputs)
    peers = schedule.variable()
    saved, affine = _restore_norm(schedule, context, *of_norm)
    epilogue = _first_activation(context)
    if handover is None:  # Only the means have a gradient, so excite's backward has not taken the sums.
        handover = schedule.empty(context.handover_shape, saved.stats.dtype)
        kernels.excite_backward(
            schedule, None, saved, affine, epilogue, gate=None, grad_v=None, grad_gate=None, handover=handover
        )

    grads: Gradients[Buffer] = Gradients()
    if context.wants_input:
        grads.input = schedule.empty(context.shape, context.dtype, context.layout)
    if context.wants_weight:
        grads.weight = schedule.empty(context.shape[1:2], context.parameter_dtype)
    if context.wants_bias:
        grads.bias = schedule.empty(context.shape[1:2], context.parameter_dtype)
    kernels.squeeze_backward(
        schedule,
        grads,
        saved,
        affine,
        epilogue,
        grad_means=grad_means and dense(schedule, grad_means),
        grad_v=grad_v and as_image(schedule, grad_v),
        handover=dense(schedule, handover),
        training=context.training,
        all_reduce=functools.partial(schedule.call, Peers.all_reduce, peers)
        if context.synchronized
        else None,
    )
    schedule.results = grads.input, grads.weight, grads.bias
    return schedule
