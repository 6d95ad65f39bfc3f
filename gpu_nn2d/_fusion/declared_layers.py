"""Frozen batch norms of any class: Hugging Face's, and those that users declare.

Every detection model in transformers has its own copy of one class, and new ones keep arriving. So they are
known by their names, and our subclass of each is made when it is first needed. Neither a name nor a
declaration is taken on trust: each layer's own `forward` has to match the formula on a small probe.

Pickled models hold this module's name, and the name and arguments of `new_layer`.
"""

import copy
import functools
import inspect
import numbers
import weakref
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._backends.torch_ops import batch_norm as torch_ops
from .._norm_arguments import Affine, Running
from .adapters import stock_forward
from .frozen import PlainFrozen

_Class = TypeVar("_Class", bound=type[nn.Module])

_TENSOR_NAMES = ("weight", "bias", "running_mean", "running_var")
_HUGGING_FACE_EPS = 1e-5  # It is a literal in their `forward`.

# Each declared class's eps. None: each layer has it as an attribute.
_declared: "weakref.WeakKeyDictionary[type, float | None]" = weakref.WeakKeyDictionary()


def declare_frozen_batch_norm(cls: _Class, *, eps: float | None = None) -> _Class:
    """Let `fuse` treat layers of exactly this class as frozen batch norms. It returns `cls`, so can decorate.

    The class's `forward(x)` must compute `(x - running_mean) / sqrt(running_var + eps) * weight + bias` from
    its attributes of those names, in both modes. Give `eps` if the layers have no such attribute. `fuse`
    checks each layer, and raises ValueError if it computes anything else.
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise TypeError(f"cls must be a subclass of torch.nn.Module, not {cls!r}")
    if len(inspect.signature(cls.forward).parameters) != 2:
        raise TypeError(f"{cls.__name__}.forward must take one input and nothing else")
    if eps is not None and not isinstance(eps, numbers.Real):
        raise TypeError(f"eps must be a number or None, not {type(eps).__name__}")
    if eps is not None and not eps >= 0:
        raise ValueError(f"eps must not be negative, but is {eps}")
    _declared[cls] = None if eps is None else float(eps)
    return cls


def is_declared(cls: type) -> bool:
    return cls in _declared


def is_hugging_faces(cls: type) -> bool:
    return cls.__module__.startswith("transformers.models.") and cls.__name__.endswith("FrozenBatchNorm2d")


def subclass_for(layer: nn.Module) -> type[nn.Module]:
    """Return our subclass for a layer of either kind, or raise ValueError if it fails the probe."""
    stock: Any = type(layer)
    eps = _declared.get(stock, None if hasattr(layer, "eps") else _HUGGING_FACE_EPS)
    for name in _TENSOR_NAMES:
        if not isinstance(getattr(layer, name, None), Tensor):
            raise ValueError(f"it has no tensor named {name}")
    layer_eps: Any = getattr(layer, "eps", None) if eps is None else eps
    if not isinstance(layer_eps, numbers.Real):
        raise ValueError("it has no number named eps, so declare_frozen_batch_norm must be given one")
    return _subclass(stock, eps, _probe(layer, float(layer_eps)))


def _probe(layer: Any, eps: float) -> bool:
    """Run the layer's `forward` on a copy with other tensors. Return whether it keeps half input in half."""
    channels = layer.weight.numel()
    ramp = torch.linspace(1, 2, channels, dtype=torch.float32, device="cpu")
    # The variance is as small as eps, so that a wrong eps shows.
    tensors = dict(weight=ramp, bias=-ramp, running_mean=0.5 / ramp, running_var=ramp * (eps or 1e-5))
    x = torch.linspace(-1, 2, 2 * channels * 6, dtype=torch.float32, device="cpu").view(2, channels, 2, 3)
    affine, running = Affine(ramp, -ramp), Running(tensors["running_mean"], tensors["running_var"])
    expected = torch_ops.frozen(x, affine, running, eps, torch.float32)

    double = object.__new__(type(layer))
    state = {name: vars(layer)[name] for name in ("_parameters", "_buffers", "_modules")}
    vars(double).update(vars(layer), **copy.deepcopy(state | tensors))  # A wrong class may change them.
    try:
        with torch.autocast("cpu", enabled=False):
            results = [type(layer).forward(double, x.clone()) for double.training in (True, False)]
            half = type(layer).forward(double, x.bfloat16())
    except Exception as error:
        raise ValueError(f"its forward fails on a small CPU tensor ({error})") from error
    tolerance = 1e-4 * float(expected.abs().max())
    for y in results:
        if not (isinstance(y, Tensor) and y.shape == x.shape and (y - expected).abs().max() <= tolerance):
            raise ValueError(f"its forward is not a frozen batch norm with eps={eps}")
    return half.dtype is torch.bfloat16


class _Declared(PlainFrozen):
    """`_subclass` gives each subclass its own arguments, as `_declaration`."""

    def _epsilon(self: Any) -> float:
        _, eps, _ = self._declaration
        return self.eps if eps is None else eps

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        """Pickle finds a class by its name, which ours lacks. So it stores how to make the class again."""
        return new_layer, self._declaration, self.__getstate__()


def new_layer(stock: Any, eps: float | None, keeps_dtype: bool) -> nn.Module:
    return object.__new__(_subclass(stock, eps, keeps_dtype))


@functools.cache
def _subclass(stock: type[nn.Module], eps: float | None, keeps_dtype: bool) -> type[nn.Module]:
    attributes = {
        "__module__": __name__,
        "_declaration": (stock, eps, keeps_dtype),
        "_stock_forward": stock_forward(stock),
        "keep_dtype": keeps_dtype,
    }
    return type(stock.__name__, (_Declared, stock), attributes)
