"""Batch norm with statistics over all the processes of a group.

Whatever its input and its backend, a process makes one all-gather in forward and one all-reduce in backward.
So processes may differ in both, and their collectives still pair up.
"""

import functools
from typing import Any

from torch import Tensor

from ..._backends.choice import KERNEL_DTYPES, resolve, setting
from ..._backends.protocol import Backend
from ..._backends.torch_ops import sync_batch_norm as torch_ops
from ..._backends.tracing import eager_signature
from ..._norm_arguments import Affine, Epilogue, Running
from ..._schedule import Signature
from ..layout import norm_layout, to_layout
from .autograd import NormFunction
from .batch import norm_key
from .checked import CheckedNorm, PreparedNorm, prepared_norms
from .checks import check_epilogue, check_per_channel, check_scalars
from .forward import apply_unfused, run_checked
from .peers import Peers
from .schedules import Context, PreparedCall, context_of, prepare_call


def run(
    x: Tensor,
    affine: Affine[Tensor],
    running: Running[Tensor],
    epilogue: Epilogue[Tensor],
    *,
    eps: float,
    peers: Peers,
) -> Tensor:
    """`batch.run` in training, for input of two or more dimensions."""
    signature = eager_signature(x)
    norm = check(x, signature, affine, running, eps, peers)
    if norm is not None:
        # A traced call needs the Python wrappers that the default `apply` goes without.
        return run_checked(norm, epilogue) if signature else run_checked(norm, epilogue, NormFunction.apply)

    check_epilogue(x, epilogue)
    return apply_unfused(_join_without_data(x, affine, running, epilogue, eps, peers), epilogue)


def check(
    x: Tensor,
    signature: Signature | None,
    affine: Affine[Tensor],
    running: Running[Tensor],
    eps: float,
    peers: Peers,
) -> CheckedNorm | None:
    """`batch.check`. It returns None for an empty input, which only `run` takes."""
    key = signature and norm_key(x, signature, affine, running, training=True, eps=eps, processes=peers.size)
    prepared = prepared_norms.get(key)
    if prepared is None:
        if x.dtype not in KERNEL_DTYPES:
            raise RuntimeError(f"SyncBatchNorm: input must be floating point, not {x.dtype}")
        check_scalars(True, running.momentum, eps)
        reason = check_per_channel(x, affine, running, training=True)
        if not x.numel():
            return None
        if key is None:
            reason = "the input is a tensor subclass, or the call is traced"
        backend = Backend("torch", None, reason) if reason else resolve(setting.name, x.device)
        prepared = PreparedNorm(
            backend,
            can_defer=not reason,
            dtype=x.dtype,
            layout=norm_layout(x),
            input_layout=norm_layout(x),
            prepare=_prepare_torch_ops if backend.kernels is None else prepare_call,
        )
        if backend.kernels is not None:
            prepared_norms.add(key, prepared)
    return CheckedNorm(prepared, x, affine, running, training=True, eps=eps, peers=peers)


def _prepare_torch_ops(norm: CheckedNorm, epilogue: Epilogue[Tensor]) -> PreparedCall:
    context = context_of(norm, epilogue)
    return PreparedCall(context, differentiable=True, forward=functools.partial(_torch_forward, context))


def _torch_forward(
    context: Context,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    slopes: Tensor | None,
    scale: Tensor | None,
    *rest: Any,
) -> tuple[Tensor | None, ...]:
    """`PreparedCall.forward` as torch ops."""
    *fields, peers = rest

    def all_gather(moments: Tensor) -> Tensor:
        gathered = moments.new_empty((peers.size, *moments.shape))
        peers.all_gather(gathered, moments)
        return gathered

    z, stats = torch_ops.forward(x, Affine(weight, bias), Running(*fields), context.eps, all_gather)
    epilogue = Epilogue(residual, context.activation, context.slope, slopes, scale, context.activation_first)
    y = to_layout(apply_unfused(z, epilogue).to(x.dtype), context.layout)
    if context.activation is None:
        return y, x, None, None, stats, weight, None, None, scale
    if context.activation_first:
        residual = None
    if (
        context.activation == "relu" and residual is not None
    ):  # The output shows what passed, as with kernels.
        return y, x, None, y, stats, weight, None, None, scale
    return y, x, residual, None, stats, weight, bias, slopes, scale


def _join_without_data(
    x: Tensor,
    affine: Affine[Tensor],
    running: Running[Tensor],
    epilogue: Epilogue[Tensor],
    eps: float,
    peers: Peers,
) -> Tensor:
    """Return the empty result, for a process whose part of the batch is empty.

    It must still join the collectives and update its running statistics. So it runs the layer on one dummy
    pixel, and `Peers` sends zeros in place of that pixel's sums. The pixel is built from an empty slice of
    every argument, so that autograd reaches this layer's backward whenever it reaches the other processes'.
    """
    pixel = x.new_zeros((1, x.shape[1], 1, 1))
    for tensor in (x, affine.weight, affine.bias, epilogue.residual, epilogue.slopes):
        if tensor is not None:
            pixel = pixel + tensor.flatten()[:0].sum().to(x.dtype)
    y = run(pixel, Affine(), running, Epilogue(), eps=eps, peers=peers._replace(has_data=False))
    return x + y.view(-1, *[1] * (x.dim() - 2))
