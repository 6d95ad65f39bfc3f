"""What the ops' `autograd.Function`s share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._backends.log import record
from .._backends.protocol import Backend
from .._backends.tracing import eager_signature
from .._schedule import Schedule, signature_of
from .prepared import Cache
from .runner import Runner, runner

_NOT_EAGER = Backend("torch", None, "the backward pass is differentiated, batched or traced")

_runners: Cache[Runner] = Cache()


def direct_apply(function: Any) -> Callable[..., Tensor]:
    """Return an `autograd.Function`'s `apply`, and take torch's Python wrappers off both of its passes.

    The wrappers take up to 6 us. They exist for `torch.func`, which `eager_signature` rules out, and for
    other forms of `Function` than ours, which is `forward(ctx, ...)` and `backward(ctx, ...)`.
    """
    function._backward_cls.apply = function.backward  # The autograd node is `ctx`.
    return super(torch.autograd.Function, function).apply


def backward_runner(
    op: str, plan: Callable[..., Schedule], context: Any, grad_output: Tensor, saved: tuple[Any, ...] = ()
) -> Runner | None:
    """Return the runner of a backward pass on the forward pass's kernels, or None where it needs torch ops.

    `context` is a named tuple of all that the pass must know of the forward pass, its `backend` included.
    The schedule is `plan(kernels, context, *signatures)`, with those of `grad_output` and the saved tensors.
    """
    backend = context.backend
    kernels = backend.kernels
    if kernels is None:
        record(op, backend)
        return None
    signature = None if torch.is_grad_enabled() else eager_signature(grad_output)
    if signature is None or grad_output._is_zerotensor():
        record(op, _NOT_EAGER)
        return None
    record(op, backend)
    key: tuple[Any, ...] = plan, context, signature
    for tensor in saved:
        key += (None if tensor is None else signature_of(tensor),)
    return _runners.get(key) or _runners.add(key, runner(plan(kernels, *key[1:]), kernels))
