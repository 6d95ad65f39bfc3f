"""The first half of a batch norm's call (see `checked.py`), and the calls that are made of torch ops."""

from collections.abc import Hashable

import torch
from torch import Tensor

from ..._backends import checkpointing
from ..._backends.choice import KERNEL_DTYPES, backend_for, setting
from ..._backends.protocol import Backend
from ..._backends.torch_ops import batch_norm as torch_ops
from ..._backends.tracing import eager_signature, is_traced
from ..._norm_arguments import Affine, Epilogue, Running
from ..._schedule import Signature
from ..arguments import check_tensor
from ..layout import norm_layout, to_layout
from .checked import CheckedNorm, PreparedNorm, prepared_norms, tensor_key
from .checks import check_arguments, check_scalars
from .forward import apply_unfused, run_checked
from .schedules import prepare_call


def run(
    x: Tensor,
    affine: Affine[Tensor],
    running: Running[Tensor],
    epilogue: Epilogue[Tensor],
    *,
    training: bool,
    eps: float,
) -> Tensor:
    """Run both halves. Unlike `F.batch_norm`, this increments the counter, and takes `momentum=None`."""
    signature = eager_signature(x)
    if signature is not None:
        return run_checked(check(x, signature, affine, running, training, eps), epilogue)

    check_tensor(x, "input")
    if is_traced():
        z = torch_ops.forward(x, *_flat_arguments(affine, running, training, eps))
    else:  # a tensor subclass, say
        z = _untraced_torch_norm(x, affine, running, training, eps)
    return apply_unfused(z, epilogue)


def check(
    x: Tensor,
    signature: Signature,
    affine: Affine[Tensor],
    running: Running[Tensor],
    training: bool,
    eps: float,
    frozen_dtype: torch.dtype | None = None,
) -> CheckedNorm:
    """The first half: raise on a bad argument, and choose the backend. `signature` is that of `x`.

    `frozen_dtype` marks a frozen layer, and is the dtype of its result.
    """
    key = norm_key(x, signature, affine, running, training, eps, 1, frozen_dtype)
    prepared = prepared_norms.get(key)
    if prepared is None:
        why_no_kernel = check_arguments(x, affine, running, training, eps)
        backend = Backend("torch", None, why_no_kernel) if why_no_kernel else backend_for(x, setting.name)
        prepared = PreparedNorm(
            backend,
            can_defer=not why_no_kernel and x.dtype in KERNEL_DTYPES,
            dtype=frozen_dtype or x.dtype,
            layout=norm_layout(x),
            input_layout=norm_layout(x),
            is_frozen=frozen_dtype is not None,
        )
        if backend.kernels is None:
            prepared.run_on_torch = _run_on_torch
        else:
            prepared.prepare = prepare_call
            prepared_norms.add(key, prepared)
    return CheckedNorm(prepared, x, affine, running, training, eps)


def norm_key(
    x: Tensor,
    signature: Signature,
    affine: Affine[Tensor],
    running: Running[Tensor],
    training: bool,
    eps: float,
    processes: int = 1,
    frozen_dtype: torch.dtype | None = None,
) -> Hashable:
    """Return all that a `PreparedNorm` depends on. The momentum's value is passed to each run instead."""
    momentum = running.momentum
    if type(eps) is not float or type(momentum) is not float:  # The key would not show a wrong type.
        check_scalars(training, momentum, eps)
    return (
        signature,
        x.requires_grad,
        tensor_key(affine.weight),
        tensor_key(affine.bias),
        tensor_key(running.mean),
        tensor_key(running.var),
        tensor_key(running.counter),
        momentum is None,
        bool(training),
        float(eps),
        processes,
        frozen_dtype,
        setting.name,
    )


def _run_on_torch(norm: CheckedNorm) -> Tensor:
    x = norm.x
    if norm.prepared.is_frozen:
        return torch_ops.frozen(x, norm.affine, norm.running, norm.eps, norm.dtype)
    z = _untraced_torch_norm(x, norm.affine, norm.running, norm.training, norm.eps)
    return to_layout(z, norm.prepared.layout)  # torch's CUDA code would keep any transposed input's strides.


def _untraced_torch_norm(
    x: Tensor, affine: Affine[Tensor], running: Running[Tensor], training: bool, eps: float
) -> Tensor:
    if running.momentum is None and running.counter is not None and checkpointing.is_selective():
        # The policy may save, and later skip, any one op. So a single op must update the statistics, as in
        # stock, even though reading the counter makes the host wait.
        running = Running(running.mean, running.var, running.counter, 1 / (float(running.counter) + 1))
    return torch_ops.forward_eager(x, *_flat_arguments(affine, running, training, eps))


def _flat_arguments(
    affine: Affine[Tensor], running: Running[Tensor], training: bool, eps: float
) -> torch_ops.Arguments:
    tensors = running.mean, running.var, running.counter, affine.weight, affine.bias
    return *tensors, training, running.momentum, eps
