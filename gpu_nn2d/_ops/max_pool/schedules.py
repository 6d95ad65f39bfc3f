"""Plans the two passes: what each is given, allocates and returns. The backend adds the launches."""

import functools
from typing import NamedTuple, cast

import torch

from ..._backends.protocol import Backend
from ..._norm_arguments import Affine, Gradients, PoolWindow
from ..._schedule import Buffer, Schedule, Shape, Signature, accumulator, signature_of
from ..buffers import as_image, as_saved, dense
from ..layout import layout_of
from ..norm.checked import CheckedNorm
from ..norm.inputs import statistics_inputs, vector_inputs
from ..norm.peers import Peers
from ..runner import Runner, runner
from .protocol import MaxPoolKernels
from .window import pooled_shape


class Wanted(NamedTuple):
    """Which gradients are needed."""

    input: bool
    weight: bool
    bias: bool


class Context(NamedTuple):
    """What backward needs to know of the forward pass."""

    backend: Backend
    window: PoolWindow
    shape: Shape  # These three describe x, which a frozen layer does not keep.
    dtype: torch.dtype
    layout: torch.memory_format
    parameter_dtype: torch.dtype
    wanted: Wanted
    training: bool
    eps: float
    synchronized: bool  # whether the statistics span processes


class PreparedPool(NamedTuple):
    """A forward pass that is ready to run:

        forward(x, weight, bias, running_mean, running_var, counter, momentum, peers)

    It returns `y` or, if `differentiable`, `(y, x, winners, stats, weight)`. The last four are the tensors to
    save for backward, with None for each one that backward does not need.
    """

    context: Context
    differentiable: bool
    forward: Runner


def _context_of(norm: CheckedNorm, window: PoolWindow) -> Context:
    x, weight, bias = norm.x, norm.affine.weight, norm.affine.bias
    parameter = bias if weight is None else weight
    wanted = (
        each is not None and each.requires_grad and torch.is_grad_enabled() for each in (x, weight, bias)
    )
    return Context(
        backend=norm.prepared.backend,
        window=window,
        shape=tuple(x.shape),
        dtype=x.dtype,
        layout=layout_of(x),
        parameter_dtype=x.dtype if parameter is None else parameter.dtype,
        wanted=Wanted(*wanted),
        training=bool(norm.training),
        eps=float(norm.eps),
        synchronized=norm.peers is not None,
    )


def prepare_pool(norm: CheckedNorm, window: PoolWindow) -> PreparedPool:
    """Plan the forward pass of a norm whose backend has the kernels."""
    context, affine, running = _context_of(norm, window), norm.affine, norm.running
    kernels, schedule = cast(MaxPoolKernels, context.backend.kernels), Schedule(norm.x.device)
    x = schedule.input(signature_of(norm.x))
    weight, bias = vector_inputs(schedule, affine.weight, affine.bias)
    running_buffers, all_gather = statistics_inputs(schedule, running, norm.processes)

    differentiable = any(context.wanted)
    y = schedule.empty(pooled_shape(x.shape, window), norm.dtype, context.layout)
    winners = schedule.empty((y.numel,), torch.uint8) if differentiable else None
    has_stats = context.training or differentiable
    stats = schedule.empty((3, x.shape[1]), accumulator(x.dtype)) if has_stats else None
    kernels.relu_max_pool_forward(
        schedule,
        dense(schedule, x, context.layout),
        y,
        Affine(weight, bias),
        running_buffers,
        window,
        stats=stats,
        winners=winners,
        training=context.training,
        eps=context.eps,
        all_gather=all_gather,
    )
    if not differentiable:
        schedule.results = (y,)
        return PreparedPool(context, differentiable, runner(schedule, kernels))

    sums_x = context.training or context.wanted.weight or context.wanted.bias
    saved = x if sums_x else None, winners, stats, weight
    schedule.results = y, *saved
    # Compile backward's kernels along with forward's, guessing that grad_output will be laid out like y.
    expected = [buffer and schedule.signature_of(buffer) for buffer in saved]
    backward = functools.partial(plan_backward, kernels, context, schedule.signature_of(y), *expected)
    return PreparedPool(context, differentiable, runner(schedule, kernels, upcoming=backward))


def plan_backward(
    kernels: MaxPoolKernels, context: Context, grad_output: Signature, *saved: Signature | None
) -> Schedule:
    """The runner takes `grad_output`, the saved tensors and the peers. It returns the three gradients."""
    schedule, wanted = Schedule.on_device_of(grad_output), context.wanted
    grad = schedule.input(grad_output)
    x, winners, stats, weight = map(schedule.optional_input, saved)
    peers = schedule.variable()
    assert winners is not None and stats is not None
    channels = context.shape[1]

    # Saved-tensor hooks, such as offloading, may hand tensors back in another layout.
    x = x and dense(schedule, as_saved(schedule, x, context.shape, context.dtype), context.layout)
    winners = dense(schedule, as_saved(schedule, winners, (grad.numel,), torch.uint8))
    stats = dense(schedule, as_saved(schedule, stats, (3, channels), accumulator(context.dtype)))
    weight = weight and dense(schedule, as_saved(schedule, weight, (channels,), context.parameter_dtype))

    grads: Gradients[Buffer] = Gradients(
        input=schedule.empty(context.shape, context.dtype, context.layout) if wanted.input else None,
        weight=schedule.empty((channels,), context.parameter_dtype) if wanted.weight else None,
        bias=schedule.empty((channels,), context.parameter_dtype) if wanted.bias else None,
    )
    kernels.relu_max_pool_backward(
        schedule,
        as_image(schedule, grad),
        grads,
        context.window,
        x=x,
        winners=winners,
        stats=stats,
        weight=weight,
        training=context.training,
        all_reduce=functools.partial(schedule.call, Peers.all_reduce, peers)
        if context.synchronized
        else None,
    )
    schedule.results = grads.input, grads.weight, grads.bias
    return schedule
