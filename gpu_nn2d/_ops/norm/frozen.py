"""A frozen batch norm: `x * scale + shift`, with both made from fixed statistics and parameters.

It is batch norm in evaluation mode, but for its dtype. The frozen layers of torchvision, timm and Hugging
Face multiply by float32 buffers, so torch's type promotion turns half input into float32. The kernels do that
while they normalise, with no cast before them. With `keep_dtype` the result stays in half.
"""

import torch
from torch import Tensor

from ..._backends.torch_ops import batch_norm as torch_ops
from ..._backends.tracing import eager_signature
from ..._norm_arguments import Affine, Epilogue, Running
from ..._schedule import Signature, signature_of
from ..arguments import check_tensor
from .batch import check
from .checked import CheckedNorm
from .forward import apply_unfused, run_checked


def run_frozen(
    x: Tensor,
    affine: Affine[Tensor],
    running: Running[Tensor],
    epilogue: Epilogue[Tensor],
    *,
    eps: float,
    keep_dtype: bool,
) -> Tensor:
    signature = eager_signature(x)
    if signature is not None:
        return run_checked(check_frozen(x, signature, affine, running, eps, keep_dtype), epilogue)
    check_tensor(x, "input")
    z = torch_ops.frozen(x, affine, running, eps, _result_dtype(x, running, keep_dtype))
    return apply_unfused(z, epilogue)


def check_frozen(
    x: Tensor,
    signature: Signature,
    affine: Affine[Tensor],
    running: Running[Tensor],
    eps: float,
    keep_dtype: bool,
) -> CheckedNorm:
    """`batch.check`, for a frozen layer."""
    dtype = _result_dtype(x, running, keep_dtype)
    if dtype is not x.dtype and not _kernels_widen(x, affine, dtype):
        x = x.to(dtype)
        signature = signature_of(x)
    return check(x, signature, affine, running, False, eps, frozen_dtype=dtype)


def _result_dtype(x: Tensor, running: Running[Tensor], keep_dtype: bool) -> torch.dtype:
    mean = running.mean
    assert mean is not None
    if keep_dtype and (isinstance(x, torch.fx.Proxy) or x.is_floating_point()):
        return x.dtype
    return torch.promote_types(x.dtype, mean.dtype)


def _kernels_widen(x: Tensor, affine: Affine[Tensor], dtype: torch.dtype) -> bool:
    """They turn half into float32, but then give no gradient for the parameters."""
    trains = getattr(affine.weight, "requires_grad", False) or getattr(affine.bias, "requires_grad", False)
    return dtype is torch.float32 and x.is_floating_point() and not trains
