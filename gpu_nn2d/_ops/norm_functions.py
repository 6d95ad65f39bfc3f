"""The public functions of the norms."""

import functools
from typing import Any

from torch import Tensor, nn

from .. import _activation
from .._norm_arguments import Affine, Epilogue, Running
from .arguments import check_tensor
from .norm import group
from .norm.batch import check, run
from .norm.frozen import check_frozen, run_frozen
from .staged_norm import Excite, run_stages


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | nn.Module | None = None,
    scale: Tensor | None = None,
    activation_first: bool = False,
    excite: Excite | None = None,
    pool: nn.Module | None = None,
) -> Tensor:
    """Return `F.batch_norm(...)` and the ops that follow it, computed without the intermediate tensors.

    Each of these steps is taken if its argument is given:

        z = activation(z)                                  # with `activation_first`
        z = z * excite(z.mean((2, 3), keepdim=True))       # squeeze-excite
        z = z * scale                                      # such as drop path's `[N, 1, 1, 1]` noise
        z = z + residual
        z = activation(z)                                  # without `activation_first`
        z = pool(z)                                        # an `nn.MaxPool2d`

    `activation` is "relu", "relu6", "leaky_relu", "silu", "hardswish", "gelu" or "mish", an instance of the
    matching `torch.nn` class, or an `nn.PReLU`.
    """
    if momentum is None:
        raise TypeError("momentum must be a number; for a cumulative average use BatchNorm2d(momentum=None)")
    affine, running = Affine(weight, bias), Running(running_mean, running_var, None, momentum)
    epilogue = epilogue_of(residual, activation, scale, activation_first)
    if excite is None and pool is None:
        return run(input, affine, running, epilogue, training=training, eps=eps)

    norm: Any = dict(affine=affine, running=running, training=training, eps=eps)
    normalize = functools.partial(run, input, affine, running, training=training, eps=eps)
    return run_stages(
        normalize, functools.partial(check, input, **norm), input, epilogue, excite, pool
    ).output


def frozen_batch_norm(
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    keep_dtype: bool = False,
    residual: Tensor | None = None,
    activation: str | nn.Module | None = None,
    scale: Tensor | None = None,
    activation_first: bool = False,
    excite: Excite | None = None,
    pool: nn.Module | None = None,
) -> Tensor:
    """`batch_norm` in evaluation mode, with the dtype that torchvision's `FrozenBatchNorm2d` gives.

    That is float32 for half input with float32 statistics. With `keep_dtype` it is the input's.
    """
    check_tensor(running_mean, "running_mean")
    check_tensor(running_var, "running_var")
    affine, running = Affine(weight, bias), Running(running_mean, running_var)
    epilogue = epilogue_of(residual, activation, scale, activation_first)
    if excite is None and pool is None:
        return run_frozen(input, affine, running, epilogue, eps=eps, keep_dtype=keep_dtype)

    norm: Any = dict(affine=affine, running=running, eps=eps, keep_dtype=keep_dtype)
    normalize = functools.partial(run_frozen, input, affine, running, eps=eps, keep_dtype=keep_dtype)
    check_norm = functools.partial(check_frozen, input, **norm)
    return run_stages(normalize, check_norm, input, epilogue, excite, pool).output


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | nn.Module | None = None,
    activation_first: bool = False,
    keep_layout: bool = False,
    keep_dtype: bool = False,
) -> Tensor:
    """Return `activation(F.group_norm(...) + residual)`, computed without the intermediate tensors.

    `activation` and `activation_first` are as for `batch_norm`. The result has the layout that stock's has,
    which on CUDA is NCHW, unless `keep_layout` asks for the input's. Under CUDA's autocast it is float32, as
    stock's is, unless `keep_dtype` asks for the input's dtype.
    """
    if num_groups is None:
        raise TypeError("num_groups must be an int, not None")
    arguments = group.GroupArguments(
        num_groups, Affine(weight, bias), Running(), True, eps, keep_layout, keep_dtype
    )
    return group.run(input, arguments, epilogue_of(residual, activation, None, activation_first))


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | nn.Module | None = None,
    activation_first: bool = False,
    keep_layout: bool = False,
) -> Tensor:
    """`F.instance_norm`, with the keyword arguments of `group_norm`. The result has the input's dtype."""
    if momentum is None:
        raise TypeError("momentum must be a number, not None")
    running = Running(running_mean, running_var, None, momentum)
    arguments = group.GroupArguments(None, Affine(weight, bias), running, use_input_stats, eps, keep_layout)
    return group.run(input, arguments, epilogue_of(residual, activation, None, activation_first))


def epilogue_of(
    residual: Tensor | None, activation: str | nn.Module | None, scale: Tensor | None, activation_first: bool
) -> Epilogue[Tensor]:
    name, slope, slopes = _activation.parse(activation)
    return Epilogue(residual, name, slope, slopes, scale, bool(activation_first))
