"""Plans the backward pass of both halves: what each is given, allocates and returns."""

import functools

import torch

from ..._norm_arguments import Affine, Gradients, Saved
from ..._schedule import Buffer, Schedule, Signature, accumulator
from ..buffers import as_image, as_saved, dense
from ..norm.inputs import saved_vector
from ..norm.peers import Peers
from .contexts import ExciteContext, SqueezeContext
from .protocol import SqueezeExciteKernels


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

    It returns the gradients of `v_token`, of `handover_token`, of the gate and of the residual.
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
        image_scale = image_scale and saved_vector(schedule, image_scale, norm.shape[0], norm.dtype)
        kernels.excite_backward(
            schedule,
            grad,
            kept,
            affine,
            context.epilogue(residual, image_scale),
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

    It returns the gradients of the input, the weight and the bias. `any_grad` only tells the device.
    """
    schedule = Schedule.on_device_of(any_grad)
    grad_means, grad_v, handover, *of_norm = map(schedule.optional_input, inputs)
    peers = schedule.variable()
    saved, affine = _restore_norm(schedule, context, *of_norm)
    epilogue = context.epilogue()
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
