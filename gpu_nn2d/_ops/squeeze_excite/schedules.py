"""Plans the forward pass of both halves: what each is given, allocates and returns."""

import functools
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._norm_arguments import Affine, Epilogue
from ..._schedule import Buffer, Schedule, accumulator, dense_strides, signature_of
from ..buffers import as_image, dense
from ..layout import NCHW, layout_of
from ..norm.checked import CheckedNorm
from ..norm.inputs import statistics_inputs, vector_inputs
from ..runner import Runner, runner
from .backward_schedules import plan_excite_backward, plan_squeeze_backward
from .contexts import ExciteContext, SqueezeContext
from .protocol import SqueezeExciteKernels


class SqueezeCall(NamedTuple):
    """Squeeze, ready to run: `forward(x, weight, bias, running_mean, running_var, counter, momentum, peers)`.

    It returns `(stats, means)` and, if it is differentiable, the three tokens that autograd.py describes.
    """

    context: SqueezeContext
    differentiable: bool
    copies_input: bool  # whether x has to be made dense first
    forward: Runner
    excite_calls: "dict[Hashable, ExciteCall]"  # by the key of the gate and the epilogue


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
    image = schedule.input(context.dense_signature(x.device) if copies_input else signature_of(x))
    weight, bias = vector_inputs(schedule, affine.weight, affine.bias)
    running_buffers, all_gather = statistics_inputs(schedule, running, norm.processes)

    stats = schedule.empty((3, x.shape[1]), accumulator(x.dtype))
    means = schedule.empty(context.means_shape, x.dtype)
    kernels.squeeze_forward(
        schedule,
        image,
        means,
        Affine(weight, bias),
        running_buffers,
        context.epilogue(),
        stats=stats,
        training=context.training,
        eps=context.eps,
        all_gather=all_gather,
    )
    schedule.results = stats, means
    backward = None
    if context.differentiable:
        a_token, v_token = (schedule.placeholder(context.shape, dtype) for dtype in (stats.dtype, x.dtype))
        schedule.results += a_token, v_token, schedule.placeholder(context.handover_shape, stats.dtype)
        backward = functools.partial(_usual_squeeze_backward, kernels, context, schedule, weight, bias)
    forward = runner(schedule, kernels, upcoming=backward)
    return SqueezeCall(context, context.differentiable, copies_input, forward, excite_calls={})


def _usual_squeeze_backward(
    kernels: SqueezeExciteKernels, context: SqueezeContext, forward: Schedule, *parameters: Buffer | None
) -> Schedule:
    """Plan the pass that most likely follows, so that its kernels are compiled along with forward's."""
    stats, means, *_ = (result and forward.signature_of(result) for result in forward.results)
    image, shape = context.dense_signature(forward.device), context.handover_shape
    handover = shape, dense_strides(shape, NCHW), accumulator(context.dtype), forward.device, True
    weight, bias = (parameter and forward.signature_of(parameter) for parameter in parameters)
    return plan_squeeze_backward(kernels, context, image, means, image, handover, image, stats, weight, bias)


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
    weight, bias = vector_inputs(schedule, affine.weight, affine.bias)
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
        context.epilogue(residual and as_image(schedule, residual), image_scale),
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
    expected = image, statistics, weight, bias, gate_input, image_scale, kept_residual, relu_mask
    signatures = [buffer and schedule.signature_of(buffer) for buffer in expected]
    backward = functools.partial(
        plan_excite_backward, kernels, context, schedule.signature_of(y), *signatures
    )
    return ExciteCall(context, differentiable, runner(schedule, kernels, upcoming=backward))
