"""The public function. A call that no kernel takes goes to torch, which also raises all of stock's errors."""

import numbers
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._backends.choice import backend_for, record_torch_fallback, setting
from ..._backends.log import record
from ..._backends.protocol import Backend
from ..._backends.torch_ops import cross_entropy as torch_ops
from ..._backends.tracing import eager_signature, is_ordinary
from ..._schedule import signature_of
from ..._torch_private import is_any_autocast_enabled
from ..arguments import autocast_dtype, check_tensor, is_integer
from ..layout import layout_of
from ..prepared import Cache
from .autograd import PreparedCall, apply
from .schedules import Context, forward_runner

_calls: Cache[PreparedCall] = Cache()


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`F.cross_entropy`, with kernels for `[N, C, H, W]` logits and `[N, H, W]` int64 labels.

    The result is the same in every run. A label that is neither in `0..C-1` nor `ignore_index` fails an
    assertion on the device, as in stock, and makes the loss NaN. Other ranks, and targets that are
    probabilities, run as torch ops.
    """
    if size_average is not None or reduce is not None:
        # A loss module turns the deprecated arguments into a reduction, and gives stock's warning.
        reduction = nn.NLLLoss(size_average=size_average, reduce=reduce).reduction
    signature = eager_signature(input)
    if not signature:
        check_tensor(input, "input")
    elif obstacle := _argument_obstacle(target, weight, ignore_index, reduction, label_smoothing):
        record_torch_fallback("cross_entropy", obstacle)
    else:
        smoothing = float(label_smoothing)
        dtypes = _autocast_dtypes(input, weight) if is_any_autocast_enabled() else None
        tensors = signature, signature_of(target), None if weight is None else signature_of(weight)
        settings = int(ignore_index), reduction, smoothing > 0
        key = tensors, dtypes, settings, setting.name
        call = _calls.get(key) or _calls.add(key, _prepare(input, target, weight, *settings))
        record("cross_entropy", call.context.backend)
        if call.forward is not None:
            if input.requires_grad:
                return apply(input, (target, weight, smoothing, call))
            return call.forward(input, target, weight, smoothing)[0]

    check_tensor(target, "target")
    if isinstance(input, torch.fx.Proxy) or isinstance(target, torch.fx.Proxy):  # Their ranks are unknown.
        return F.cross_entropy(
            input,
            target,
            weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
        )
    return torch_ops.forward(input, target, weight, ignore_index, reduction, label_smoothing)


def _argument_obstacle(target: Any, weight: Any, ignore_index: Any, reduction: Any, smoothing: Any) -> str:
    """Say why no kernel takes these arguments, for the reasons that a prepared call's key does not hold."""
    if not is_ordinary(target) or not (weight is None or is_ordinary(weight)):
        return "the target or the weight is not an ordinary tensor"
    if weight is not None and weight.requires_grad and torch.is_grad_enabled():
        return "the weight requires a gradient"
    if not ((type(ignore_index) is int or is_integer(ignore_index)) and -(2**63) <= ignore_index < 2**63):
        return "ignore_index is not a 64-bit integer"
    if reduction not in ("mean", "sum", "none"):
        return f"no kernel for the reduction {reduction!r}"
    if not ((type(smoothing) is float or isinstance(smoothing, numbers.Real)) and 0 <= float(smoothing) <= 1):
        return "label_smoothing is not a number from 0 to 1"
    return ""


def _autocast_dtypes(x: Tensor, weight: Tensor | None) -> tuple[torch.dtype, torch.dtype]:
    """Return the dtypes of the loss and of the weight, once any autocast has had its effect."""
    dtype = autocast_dtype(x)
    return dtype, dtype if weight is None else autocast_dtype(weight)


def _tensor_obstacle(x: Tensor, target: Tensor, weight: Tensor | None) -> str:
    if target.is_floating_point():
        return "no kernel for targets that are probabilities"
    if x.dim() != 4:
        return f"no kernel for {x.dim()}D logits"
    images, classes, height, width = x.shape
    if (target.shape, target.dtype, target.device) != ((images, height, width), torch.int64, x.device):
        return "the target is not an int64 label for each pixel, on the logits' device"
    dtype, weight_dtype = _autocast_dtypes(x, weight)
    if weight is not None and (weight.shape, weight_dtype, weight.device) != ((classes,), dtype, x.device):
        return "the weight is not a value for each class, with the logits' dtype and device"
    return ""


def _prepare(
    x: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, reduction: str, smooths: bool
) -> PreparedCall:
    obstacle = _tensor_obstacle(x, target, weight)
    context = Context(
        backend=Backend("torch", None, obstacle) if obstacle else backend_for(x, setting.name),
        shape=tuple(x.shape),
        dtype=x.dtype,
        layout=layout_of(x),
        loss_dtype=autocast_dtype(x),
        ignore_index=ignore_index,
        reduction=reduction,
        smooths=smooths,
    )
    kernels = context.backend.kernels
    if kernels is None:
        return PreparedCall(context, None)
    signatures = signature_of(x), signature_of(target), None if weight is None else signature_of(weight)
    return PreparedCall(context, forward_runner(kernels, context, *signatures))
