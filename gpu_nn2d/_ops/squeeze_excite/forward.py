"""Runs the two halves. Each looks up its prepared call under a key, and works it out only if that is new."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from ..._backends.log import record
from ..._norm_arguments import Affine, Epilogue
from ..norm.autograd import running_fields
from ..norm.checked import CheckedNorm, tensor_key
from ..norm.forward import remember
from .autograd import apply_excite, apply_squeeze
from .protocol import SqueezeExciteKernels
from .schedules import SqueezeCall, prepare_excite, prepare_squeeze

_NO_TOKENS = None, None, None


@dataclass(slots=True)
class Squeezed:
    """A batch norm between its two halves. Only `means` is for the caller."""

    means: Tensor  # of each plane of `a`: contiguous `[N, C, 1, 1]` in x's dtype, and differentiable
    x: Tensor
    stats: Tensor
    affine: Affine[Tensor]
    tokens: Sequence[Tensor | None] | None  # see autograd.py. None once `excite` has used them.
    call: SqueezeCall


def squeeze(norm: CheckedNorm, activation: str | None, slope: float) -> Squeezed | None:
    """Take the means of `a = activation(batch_norm(x))`, and update the running statistics.

    The backend must have the stages' kernels. Return None, with nothing run, if the norm widens its input.
    """
    backend, x, affine = norm.prepared.backend, norm.x, norm.affine
    if norm.dtype is not x.dtype:
        return None
    calls = norm.prepared.calls
    key = "squeeze", activation, slope, torch.is_grad_enabled()
    call = calls.get(key)
    if call is None:
        kernels = cast(SqueezeExciteKernels, backend.kernels)
        call = remember(calls, key, prepare_squeeze(kernels, norm, activation, slope))
    record("squeeze", backend)
    if call.copies_input:
        x = x.contiguous(memory_format=call.context.layout)
    if call.differentiable:
        stats, means, *tokens = apply_squeeze(x, affine.weight, affine.bias, norm.running, norm.peers, call)
        return Squeezed(means, x, stats, affine, tokens, call)
    stats, means = call.forward(x, affine.weight, affine.bias, *running_fields(norm.running), norm.peers)
    return Squeezed(means, x, stats, affine, _NO_TOKENS, call)


def excite(squeezed: Squeezed, gate: Tensor, epilogue: Epilogue[Tensor]) -> Tensor:
    """Return `epilogue.activation(a * gate * epilogue.image_scale + epilogue.residual)`.

    Call it once for each `Squeezed`, and with an activation only if `squeeze` had none. The tensors must be
    ordinary ones of x's dtype and device: the gate `[N, C, 1, 1]`, the residual of x's shape, and the image
    scale `[N, 1, 1, 1]` or `[1, 1, 1, 1]`, with no need of a gradient. Any strides will do.
    """
    tokens, squeezed.tokens = squeezed.tokens, None
    if tokens is None:  # Autograd would add up the tokens' gradients, which would be wrong.
        raise RuntimeError("excite may be called only once for each call of squeeze")
    x, stats, affine, squeeze_call = squeezed.x, squeezed.stats, squeezed.affine, squeezed.call
    residual, image_scale, norm = epilogue.residual, epilogue.image_scale, squeeze_call.context
    key = (
        tensor_key(gate),
        tensor_key(residual),
        tensor_key(image_scale),
        epilogue.activation,
        epilogue.slope,
        torch.is_grad_enabled(),
    )
    call = squeeze_call.excite_calls.get(key)
    if call is None:
        kernels: Any = norm.backend.kernels
        call = prepare_excite(kernels, norm, x, stats, affine, gate, epilogue)
        remember(squeeze_call.excite_calls, key, call)
    record("excite", norm.backend)
    if call.differentiable:
        others = x, stats, affine.weight, affine.bias, image_scale
        return apply_excite(*tokens, gate, residual, others, call)
    return call.forward(x, stats, affine.weight, affine.bias, gate, image_scale, residual)
