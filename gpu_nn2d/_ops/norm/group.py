"""The first half of a group norm's or an instance norm's call (see `checked.py`).

An instance norm is a group norm with one channel in each group, which may also keep running statistics.
Arguments that no kernel takes go to stock's function, which gives the result or the error.
"""

import functools
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._backends.choice import KERNEL_DTYPES, backend_for, setting
from ..._backends.protocol import Backend
from ..._backends.torch_ops.batch_norm import weight_or_ones
from ..._backends.tracing import eager_signature, is_ordinary, is_transformed
from ..._norm_arguments import Affine, Epilogue, Running
from ..._schedule import Signature
from ..._torch_private import is_any_autocast_enabled, without_dispatch_modes
from ..arguments import HALF_DTYPES, check_tensor, is_autocast, is_integer
from ..layout import CHANNELS_LAST, NCHW, channels_layout, to_layout
from .checked import CheckedNorm, PreparedNorm, prepared_norms, tensor_key
from .checks import check_per_channel, check_types
from .forward import apply_unfused, run_checked
from .schedules import prepare_call

_MAX_CHANNELS = 2**31 - 1  # CuPy's kernels count them in an int.


@dataclass(slots=True)
class GroupArguments:
    """All the arguments of either norm, but for the input and the epilogue."""

    groups: int | None  # None: an instance norm
    affine: Affine[Tensor]
    running: Running[Tensor]
    training: bool  # whether to normalise with the input's own statistics
    eps: float
    keep_layout: bool
    keep_dtype: bool = False


def run(x: Tensor, arguments: GroupArguments, epilogue: Epilogue[Tensor]) -> Tensor:
    """Run both halves."""
    signature = eager_signature(x)
    if signature is not None:
        return run_checked(check(x, signature, arguments), epilogue)

    check_tensor(x, "input")
    z = _stock(x, arguments)
    if arguments.keep_dtype:
        z = z.to(x.dtype)
    if arguments.keep_layout and not isinstance(x, torch.fx.Proxy):
        z = to_layout(z, channels_layout(x))
    return apply_unfused(z, epilogue)


def check(x: Tensor, signature: Signature, arguments: GroupArguments) -> CheckedNorm:
    """Raise on a bad argument, and choose the backend. `signature` is that of `x`."""
    groups, affine, running, eps = arguments.groups, arguments.affine, arguments.running, arguments.eps
    if type(eps) is not float or type(running.momentum) is not float:  # The key would not show a wrong type.
        check_types(running.momentum, eps)
    if groups is not None and type(groups) is not int and not is_integer(groups):
        raise TypeError(f"num_groups must be an int, not {type(groups).__name__}")

    dtype = x.dtype
    if groups is not None and is_any_autocast_enabled() and _autocast_widens(x):
        affine = _in_dtype_for(x, affine)
        dtype = dtype if arguments.keep_dtype else torch.float32
    key = (
        signature,
        x.requires_grad,
        tensor_key(affine.weight),
        tensor_key(affine.bias),
        None if groups else (tensor_key(running.mean), tensor_key(running.var)),
        groups,
        bool(arguments.training),
        float(eps),
        dtype,
        bool(arguments.keep_layout),
        setting.name,
    )
    prepared = prepared_norms.get(key)
    if prepared is None:
        prepared = _prepare(x, arguments, affine, dtype)
        if prepared.backend.kernels is not None:
            prepared_norms.add(key, prepared)
    return CheckedNorm(prepared, x, affine, running, arguments.training, eps)


def _prepare(
    x: Tensor, arguments: GroupArguments, affine: Affine[Tensor], dtype: torch.dtype
) -> PreparedNorm:
    why_no_kernel = _why_no_kernel(x, arguments) or check_per_channel(
        x, affine, arguments.running, arguments.training
    )
    backend = Backend("torch", None, why_no_kernel) if why_no_kernel else backend_for(x, setting.name)
    prepared = PreparedNorm(
        backend,
        can_defer=not why_no_kernel and x.dtype in KERNEL_DTYPES,
        dtype=dtype,
        layout=_result_layout(x, arguments, backend),
        input_layout=channels_layout(x),
        op="group_norm",
    )
    if backend.kernels is None:
        prepared.run_on_torch = functools.partial(_run_on_torch, arguments)
    else:
        prepared.prepare, prepared.groups = prepare_call, int(arguments.groups or x.shape[1])
    return prepared


def _result_layout(x: Tensor, arguments: GroupArguments, backend: Backend) -> torch.memory_format:
    layout = channels_layout(x)
    if layout is NCHW or arguments.keep_layout:
        return layout
    if x.dim() == 3:  # torch has no memory format for a transposed sequence, so stock never keeps that.
        return NCHW
    if backend.kernels is not None and not x.is_cuda:  # The CPU stands in for a GPU, which cannot be asked.
        return NCHW
    return layout if stock_keeps_layout(x.device, is_instance_norm=arguments.groups is None) else NCHW


def _why_no_kernel(x: Tensor, arguments: GroupArguments) -> str:
    """Stock refuses most of these calls."""
    groups, affine = arguments.groups, arguments.affine
    # The weights with which torch takes per-sample gradients refuse even `numel()`.
    if any(isinstance(each, Tensor) and not is_ordinary(each) for each in (affine.weight, affine.bias)):
        return "a parameter is a tensor subclass"
    if x.dim() < 2:
        return "the input has no channel dimension"
    if not x.numel():
        return "the input is empty"
    if x.shape[1] > _MAX_CHANNELS:
        return "the input has too many channels"
    if groups is not None and (groups < 1 or x.shape[1] % groups):
        return "num_groups does not divide the channels"
    values = math.prod(x.shape[2:]) if groups is None else x.numel() // groups
    if values == 1 and arguments.training:
        return "there is only one value to normalise"
    return "" if arguments.eps > 0 else "eps is not positive"


def _autocast_widens(x: Tensor) -> bool:
    """Whether stock's group norm would run in float32. The CPU's autocast leaves it alone."""
    if x.dtype is not torch.float32 and x.dtype not in HALF_DTYPES:
        return False
    return is_autocast(x) and (not x.is_cpu or backend_for(x, setting.name).kernels is not None)


def _in_dtype_for(x: Tensor, affine: Affine[Tensor]) -> Affine[Tensor]:
    """Widen half parameters as autocast does, unless they have x's dtype, which the kernels can read."""
    weight, bias = affine.weight, affine.bias
    parameter = bias if weight is None else weight
    dtype = getattr(parameter, "dtype", None)
    if dtype is x.dtype or dtype not in HALF_DTYPES:
        return affine
    return Affine(*[each.float() if isinstance(each, Tensor) else each for each in (weight, bias)])


@functools.cache
def stock_keeps_layout(device: torch.device, is_instance_norm: bool) -> bool:
    """Ask the installed torch whether channels_last input gives channels_last output.

    On CUDA, group norm does in torch 2.16 but not in 2.14, and instance norm does in neither. This launches
    stock's kernels once, on eight values.
    """
    with without_dispatch_modes():
        x = torch.empty((1, 2, 2, 2), dtype=torch.float32, device=device, memory_format=CHANNELS_LAST)
        if is_instance_norm:
            y = torch.instance_norm(x, None, None, None, None, True, 0.0, 1e-5, cudnn_enabled=False)
        else:
            y = torch.group_norm(x, 1)
        return not y.is_contiguous()


def _run_on_torch(arguments: GroupArguments, norm: CheckedNorm) -> Tensor:
    x, parameter = norm.x, norm.affine.bias if norm.affine.weight is None else norm.affine.weight
    is_mixed = x.dtype in HALF_DTYPES and parameter is not None and parameter.dtype is torch.float32
    if is_mixed and x.is_cuda and arguments.groups is not None:  # Stock's CUDA kernel alone refuses that.
        x = x.float()
    z = _stock(x, arguments).to(norm.dtype)
    return to_layout(z, norm.prepared.layout) if arguments.keep_layout else z


def _stock(x: Tensor, arguments: GroupArguments) -> Tensor:
    weight, bias, running = arguments.affine.weight, arguments.affine.bias, arguments.running
    if arguments.groups is not None:
        if is_transformed():  # torch 2.11's forward derivative takes only NCHW.
            x = x.contiguous()
        return F.group_norm(x, arguments.groups, weight_or_ones(weight, bias), bias, arguments.eps)
    return F.instance_norm(
        x, running.mean, running.var, weight, bias, arguments.training, running.momentum, arguments.eps
    )
