"""Batch norm with statistics over all the processes of a group.

Whatever its input and backend, a process makes one all-gather forward and one all-reduce backward.
"""

from typing import cast

from torch import Tensor, nn

from .. import _activation
from .._backends import log
from .._backends.choice import KERNEL_DTYPES, Backend, resolve, setting
from .._backends.protocol import Kernels
from .._backends.torch_ops import batch_norm as torch_ops
from .._backends.torch_ops import sync_batch_norm as synchronised_ops
from .._backends.tracing import is_eager
from .batch_norm import Buffers, Call, apply
from .batch_norm_checks import check_counter, check_residual, check_scalars, check_vectors
from .peers import Peers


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
    peers: Peers,
) -> Tensor:
    """`batch_norm.run` in training, for input of two or more dimensions."""
    name, slope = _activation.parse(activation)
    if x.dtype not in KERNEL_DTYPES:
        raise RuntimeError(f"SyncBatchNorm: input must be floating point, not {x.dtype}")
    check_scalars(training, momentum, eps)
    reason = check_vectors(x, (running_mean, running_var, weight, bias), training) or check_counter(
        x, counter
    )
    fusable = residual is None or check_residual(x, residual)
    backend = _choose(x, reason)
    if momentum is not None or counter is None:
        momentum = float(momentum or 0.0)
    buffers = running_mean, running_var, counter
    plain = Call(backend, True, momentum, float(eps), None, 0.0, peers)

    if not x.numel():
        z = _join_without_data(x, weight, bias, residual, buffers, plain)
    elif x.dim() != 4:
        z = apply(x.reshape(*x.shape[:2], 1, -1), None, weight, bias, buffers, plain).reshape(x.shape)
    elif fusable:
        return apply(x, residual, weight, bias, buffers, plain._replace(activation=name, slope=slope))
    else:
        z = apply(x, None, weight, bias, buffers, plain)
    return torch_ops.add_and_activate(z, residual, name, slope)


def _choose(x: Tensor, reason: str) -> Backend:
    if not is_eager(x):
        reason = "the input is a tensor subclass, or the call is traced"
    backend = Backend("torch", None, reason) if reason else resolve(setting.name, x.device)
    log.record("batch_norm", backend.name, backend.reason)
    return backend if backend.kernels else backend._replace(kernels=cast(Kernels, synchronised_ops))


def _join_without_data(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    buffers: Buffers,
    call: Call,
) -> Tensor:
    """Return the empty result, having run one stand-in pixel that counts for nothing.

    So the same code updates the running statistics here as on the other processes. The pixel is an empty
    sum over all the arguments, so that backward reaches it whenever it reaches the others' layers.
    """
    pixel = x.new_zeros((1, x.shape[1], 1, 1))
    for tensor in (x, weight, bias, residual):
        if tensor is not None:
            pixel = pixel + tensor.flatten()[:0].sum().to(x.dtype)
    assert call.peers is not None
    y = apply(pixel, None, None, None, buffers, call._replace(peers=call.peers._replace(has_data=False)))
    return x + y.view(-1, *[1] * (x.dim() - 2))
