"""Builds a workload's layer, ours or stock, and the tensors that it is called on."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gpu_nn2d

from .autocast import under_autocast
from .catalog import DTYPES, Workload

_Module = TypeVar("_Module", bound=nn.Module)

# ReLU and leaky ReLU work in place, as models have them. The others would gain nothing by that, because they
# would have to copy their input for backward.
_STOCK_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "leaky_relu": F.leaky_relu_,
    "relu6": F.relu6,
    "silu": F.silu,
    "hardswish": F.hardswish,
    "gelu": F.gelu,
    "mish": F.mish,
}
# In place is stock's cheapest form, except after an instance norm. That returns a view, and writing to a view
# makes autograd copy the gradient several times.
_OUT_OF_PLACE: dict[str, Callable[[Tensor], Tensor]] = {"relu": F.relu, "leaky_relu": F.leaky_relu}

# What makes a squeeze-excite gate from the planes' means. A real one has two 1x1 convolutions before its
# sigmoid. They are the same for every contender, and like all convolutions they are left out.
_excite = torch.sigmoid
GATE_OPS = ("sigmoid", "sigmoid_backward")  # the names of its torch ops

_IGNORED_SHARE = 0.1  # of the pixels, for a loss that has an `ignore_index`


class BuiltLayer(NamedTuple):
    function: Callable[..., Tensor]  # takes what `empty_inputs` returns
    parameters: tuple[Tensor, ...]


def ours(workload: Workload, device: torch.device | str) -> BuiltLayer:
    """Build our layer, with all that follows a norm fused into it."""
    kept = {name: True for name in ("keep_dtype", "keep_layout") if getattr(workload, name)}
    module = _norm_or_layer(gpu_nn2d, workload, device, **kept)
    if workload.is_loss:
        return _loss(module, workload, device, is_stock=False)
    prelu = _prelu(workload, device)
    fused: dict[str, Any] = {
        "activation": prelu or workload.activation,
        "activation_first": workload.activation_first,
        "excite": workload.excite and _excite,
        "pool": workload.pool and nn.MaxPool2d(**workload.pool),  # type: ignore[arg-type]
    }
    fused = {name: value for name, value in fused.items() if value}
    layer = _frozen_function(module) if workload.is_frozen else module
    function = functools.partial(layer, **fused) if fused else layer
    if workload.autocast:
        function = under_autocast(function, is_stock=False)
    if not workload.drop_path:
        return BuiltLayer(function, _parameters(module, prelu))
    noise = _noise(workload, device)

    def with_noise(x: Tensor, residual: Tensor | None = None) -> Tensor:
        return function(x, residual, scale=noise[x.dtype])

    return BuiltLayer(with_noise, _parameters(module, prelu))


def stock(workload: Workload, device: torch.device | str, in_place: bool = True) -> BuiltLayer:
    """Build the stock layer, followed by separate ops in the form that timm and torchvision give them."""
    module = _norm_or_layer(nn, workload, device)
    if workload.is_loss:
        return _loss(module, workload, device, is_stock=True)
    prelu = _prelu(workload, device)
    activations = _STOCK_ACTIVATIONS if in_place else _STOCK_ACTIVATIONS | _OUT_OF_PLACE
    activate = activations[workload.activation] if workload.activation and not prelu else None
    if prelu:
        activate = functools.partial(_prelu_as_under_autocast, prelu.weight)
    first, last = (activate, None) if workload.activation_first else (None, activate)
    noise = _noise(workload, device) if workload.drop_path else None
    excite, pool = workload.excite, workload.pool and nn.MaxPool2d(**workload.pool)  # type: ignore[arg-type]

    def function(x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = module(x)
        if first:
            y = first(y)
        if excite:
            y = y * _excite(y.mean((2, 3), keepdim=True))
        if noise:
            y = y * noise[x.dtype]
        if residual is not None:
            if first:  # The activation may have kept its output for backward.
                y = residual + y
            else:
                y += residual
        if last:
            y = last(y)
        return pool(y) if pool else y

    whole = under_autocast(function, is_stock=True) if workload.autocast else function
    return BuiltLayer(whole, _parameters(module, prelu))


def _loss(module: nn.Module, workload: Workload, device: torch.device | str, is_stock: bool) -> BuiltLayer:
    """Give a loss its labels, so that it takes the logits alone, as any other layer takes its input."""
    labels = _labels(workload.shape, workload.args.get("ignore_index")).to(device)

    def function(logits: Tensor) -> Tensor:
        loss: Tensor = module(logits, labels)
        return loss

    return BuiltLayer(under_autocast(function, is_stock) if workload.autocast else function, parameters=())


@functools.lru_cache(maxsize=1)
def _labels(shape: tuple[int, ...], ignore_index: int | None) -> Tensor:
    """Return a class for each pixel of logits of this shape. They are random, but the same every time."""
    images, classes, *plane = shape
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(classes, (images, *plane), generator=generator)
    if ignore_index is not None:
        labels.masked_fill_(torch.rand(labels.shape, generator=generator) < _IGNORED_SHARE, ignore_index)
    return labels


def _norm_or_layer(library: Any, workload: Workload, device: torch.device | str, **options: Any) -> nn.Module:
    """Build the workload's class from `library`. A frozen batch norm is always torchvision's."""
    if workload.is_frozen:
        from torchvision import ops as library  # type: ignore[no-redef]
    if workload.class_weights:
        options["weight"] = torch.empty(workload.shape[1])
    module: nn.Module = getattr(library, workload.layer)(**workload.args, **options)
    return _prepared(module.train(workload.training), device)


def _frozen_function(module: Any) -> Callable[..., Tensor]:
    """Return our function for a frozen batch norm, on the buffers of torchvision's."""

    def function(x: Tensor, residual: Tensor | None = None, **fused: Any) -> Tensor:
        buffers = module.running_mean, module.running_var, module.weight, module.bias
        return gpu_nn2d.functional.frozen_batch_norm(x, *buffers, module.eps, residual=residual, **fused)

    return function


def _prelu(workload: Workload, device: torch.device | str) -> nn.PReLU | None:
    return _prepared(nn.PReLU(workload.shape[1]), device) if workload.activation == "prelu" else None


def _prelu_as_under_autocast(slopes: Tensor, x: Tensor) -> Tensor:
    return F.prelu(x, slopes.to(x.dtype))


def _noise(workload: Workload, device: torch.device | str) -> dict[torch.dtype, Tensor]:
    """Return drop path's factor for each image, in each dtype: 0 if it is dropped, else 1 / (1 - p).

    A model draws it anew in every call, fused or not. Here it is fixed, so that results can be compared.
    """
    noise = torch.full((workload.shape[0], 1, 1, 1), 1 / (1 - workload.drop_path))
    noise[1 :: round(1 / workload.drop_path)] = 0
    return {dtype: noise.to(device, dtype) for dtype in DTYPES.values()}


def _parameters(*modules: nn.Module | None) -> tuple[Tensor, ...]:
    return tuple(parameter for module in modules if module is not None for parameter in module.parameters())


def _prepared(module: _Module, device: torch.device | str) -> _Module:
    """Give a module parameters and buffers that are the same every time, and lie between 0.5 and 1.5.

    The defaults of 0 and 1 could hide a mistake. The parameters stay float32, as they do under autocast.
    """
    for index, tensor in enumerate(module.state_dict().values()):
        if tensor.is_floating_point():
            tensor.copy_(torch.linspace(0.5, 1.5, len(tensor)).roll(index))
    return module.to(device)


def empty_inputs(
    workload: Workload, layout: str, dtype: str, device: torch.device | str
) -> tuple[Tensor, ...]:
    """Return the input, and the residual if there is one. Their values are not initialised.

    Whatever the rank, "nhwc" makes the channels the innermost axis.
    """
    images, channels, *others = range(len(workload.shape))
    order = {"nchw": (images, channels, *others), "nhwc": (images, *others, channels)}[layout]
    dtypes = DTYPES[dtype], workload.output_dtype(dtype)
    return tuple(
        torch.empty_permuted(workload.shape, order, dtype=own, device=device, requires_grad=True)
        for own in dtypes[: 1 + workload.residual]
    )
