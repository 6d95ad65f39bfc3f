"""Batch norm with statistics over all the processes of a group.

Whatever its input and backend, a process makes one all-gather forward and one all-reduce backward.
"""

import functools
from typing import Any

from torch import Tensor

from .._backends.choice import KERNEL_DTYPES, resolve, setting
from .._backends.protocol import Backend
from .._backends.torch_ops import sync_batch_norm as torch_ops
from .._backends.tracing import eager_signature
from .._norm_arguments import Affine, Epilogue, Running
from .._schedule import Signature
from .batch_norm import Kind, Norm, complete, finish, key_of, kinds, plan_kernels
from .batch_norm_autograd import BatchNormFunction
from .batch_norm_checks import check_residual, check_scalars, check_vectors
from .batch_norm_schedules import Call, Context, context_of
from .peers import Peers


def run(
    x: Tensor,
    affine: Affine[Tensor],
    running: Running[Tensor],
    epilogue: Epilogue[Tensor],
    *,
    eps: float,
    peers: Peers,
) -> Tensor:
    """`batch_norm.run` in training, for input of two or more dimensions."""
    described = eager_signature(x)
    norm = check(x, described, affine, running, eps, peers)
    if norm is not None:
        return complete(norm, epilogue) if described else complete(norm, epilogue, BatchNormFunction.apply)

    if epilogue.residual is not None:
        check_residual(x, epilogue.residual)
    if not x.numel():
        return finish(_join_without_data(x, affine, running, epilogue.residual, eps, peers), epilogue)
    z = run(x.reshape(*x.shape[:2], 1, -1), affine, running, Epilogue(), eps=eps, peers=peers)
    return finish(z.reshape(x.shape), epilogue)


def check(
    x: Tensor,
    described: Signature | None,
    affine: Affine[Tensor],
    running: Running[Tensor],
    eps: float,
    peers: Peers,
) -> Norm | None:
    """`batch_norm.check`. It returns None for an input that is empty or not 4D, which only `run` takes."""
    key = described and key_of(x, described, affine, running, True, eps, peers.size)
    kind = kinds.get(key)
    if kind is None:
        if x.dtype not in KERNEL_DTYPES:
            raise RuntimeError(f"SyncBatchNorm: input must be floating point, not {x.dtype}")
        check_scalars(True, running.momentum, eps)
        reason = check_vectors(x, affine, running, training=True)
        if x.dim() != 4 or not x.numel():
            return None
        if key is None:
            reason = "the input is a tensor subclass, or the call is traced"
        backend = Backend("torch", None, reason) if reason else resolve(setting.name, x.device)
        if backend.kernels is None:
            kind = Kind(backend, not reason, _plan_torch_ops, {})
        else:
            kind = kinds.add(key, Kind(backend, True, plan_kernels, {}))
    return Norm(kind, x, affine, running, True, eps, peers)


def _plan_torch_ops(norm: Norm, epilogue: Epilogue[Tensor]) -> Call:
    context = context_of(
        norm.kind.backend, norm.x, norm.affine, epilogue, training=True, eps=float(norm.eps), shared=True
    )
    return Call(context, differentiable=True, forward=functools.partial(_torch_forward, context))


def _torch_forward(
    context: Context,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    *rest: Any,
) -> tuple[Tensor | None, ...]:
    """`Call.forward` as torch ops."""
    *fields, peers = rest

    def all_gather(moments: Tensor) -> Tensor:
        gathered = moments.new_empty((peers.size, *moments.shape))
        peers.all_gather(gathered, moments)
        return gathered

    z, stats = torch_ops.forward(x, Affine(weight, bias), Running(*fields), context.eps, all_gather)
    y = finish(z, Epilogue(residual, context.activation, context.slope))
    y = y.to(x.dtype).contiguous(memory_format=context.layout)
    if context.activation is None:
        return y, x, None, None, stats, weight, None
    if context.activation == "relu" and residual is not None:  # The output is the gate, as with kernels.
        return y, x, None, y, stats, weight, None
    return y, x, residual, None, stats, weight, bias


def _join_without_data(
    x: Tensor,
    affine: Affine[Tensor],
    running: Running[Tensor],
    residual: Tensor | None,
    eps: float,
    peers: Peers,
) -> Tensor:
    """Return the empty result, having run one stand-in pixel that counts for nothing.

    So the same code updates the running statistics here as on the other processes. The pixel is an empty
    sum over all the arguments, so that backward reaches it whenever it reaches the others' layers.
    """
    pixel = x.new_zeros((1, x.shape[1], 1, 1))
    for tensor in (x, affine.weight, affine.bias, residual):
        if tensor is not None:
            pixel = pixel + tensor.flatten()[:0].sum().to(x.dtype)
    y = run(pixel, Affine(), running, Epilogue(), eps=eps, peers=peers._replace(has_data=False))
    return x + y.view(-1, *[1] * (x.dim() - 2))
