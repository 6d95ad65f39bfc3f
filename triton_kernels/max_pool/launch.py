"""Adds the launches of both passes to a schedule. `gpu_nn2d/_ops/max_pool/protocol.py` has the arguments.

forward
  evaluation     forward
  training       batch norm's `add_statistics`, forward

backward
  no sums        gradient (grad_input)
  evaluation     gradient (sums and grad_input), batch norm's merge_sums
  training       gradient (sums), merge_sums, [all-reduce], gradient (grad_input)
"""

import functools
from collections.abc import Callable

from ..._norm_arguments import Affine, Gradients, PoolWindow, Running
from ..._schedule import Buffer, Schedule
from ..batch_norm import add_statistics
from ..batch_norm.kernels import merge_sums_kernel
from ..batch_norm.plan import plan_merge
from ..planning import add_launch
from .plan import plan_forward, plan_gradient


def relu_max_pool_forward(
    schedule: Schedule,
    x: Buffer,
    y: Buffer,
    affine: Affine[Buffer],
    running: Running[Buffer],
    window: PoolWindow,
    *,
    stats: Buffer | None,
    winners: Buffer | None,
    training: bool,
    eps: float,
    all_gather: Callable[[Buffer], Buffer] | None = None,
) -> None:
    if training:
        assert stats is not None
        add_statistics(schedule, x, running, stats=stats, eps=eps, all_gather=all_gather)
    add_launch(
        schedule,
        plan_forward(x, y, window, schedule.gpu),
        x=x,
        y=y,
        winners=winners,
        stats=stats,
        weight=affine.weight,
        bias=affine.bias,
        running_mean=None if training else running.mean,
        running_var=None if training else running.var,
        eps=eps,
    )


def relu_max_pool_backward(
    schedule: Schedule,
    grad_output: Buffer,
    grads: Gradients[Buffer],
    window: PoolWindow,
    *,
    x: Buffer | None,
    winners: Buffer,
    stats: Buffer,
    weight: Buffer | None,
    training: bool,
    all_reduce: Callable[[Buffer], None] | None = None,
) -> None:
    like_x = x or grads.input
    assert like_x is not None
    plan = plan_gradient(like_x, grad_output, window, schedule.gpu)
    sweep = functools.partial(
        add_launch, schedule, plan.launch, grad_output=grad_output, winners=winners, x=x, stats=stats
    )
    two_sweeps = training and grads.input is not None
    needs_means = two_sweeps or all_reduce is not None
    if not needs_means and grads.weight is None and grads.bias is None:
        sweep(weight=weight, grad_input=grads.input)
        return

    channels = like_x.shape[1]
    partials, means = schedule.scratch(stats.dtype, (2, plan.partial_count * channels), (2, channels))
    if training:
        sweep(partials=partials)
    else:
        sweep(partials=partials, weight=weight, grad_input=grads.input)
    add_launch(
        schedule,
        plan_merge(merge_sums_kernel, channels, plan.partial_count).launch,
        partials=partials,
        stats=stats,
        means=means if needs_means else None,
        grad_weight=grads.weight,
        grad_bias=grads.bias,
    )
    if all_reduce is not None:
        all_reduce(means)
    if two_sweeps:
        sweep(means=means, weight=weight, grad_input=grads.input)
