"""Frozen batch norms of any class: Hugging Face's, and those that users declare.

Every detection model in transformers has its own copy of one class, and new ones keep arriving. So they are
known by their names, and our subclass of each is made when it is first needed. Neither a name nor a
declaration is taken on trust: each layer's own `forward` has to match the formula on a small probe.

Pickled models hold this module's name, and the name and arguments of `new_layer`.
"""

import copy
import functools
import inspect
import itertools
import numbers
import weakref
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._backends.torch_ops import batch_norm as torch_ops
from .._norm_arguments import Affine, Running
from .adapters import forward_like, stock_forward
from .frozen import PlainFrozen

_Class = TypeVar("_Class", bound=type[nn.Module])

_TENSOR_NAMES = ("weight", "bias", "running_mean", "running_var")
_OUR_NAMES = (
    "_normalize",
    "_check_arguments",
    "_epsilon",
    "_in_kept_dtype",
    "_stock_forward",
    "_declaration",
    "keep_dtype",
)
_HUGGING_FACE_EPS = 1e-5  # It is a literal in their `forward`.

# Each declared class's eps. None: each layer has it as an attribute.
_declared: "weakref.WeakKeyDictionary[type, float | None]" = weakref.WeakKeyDictionary()


def declare_frozen_batch_norm(cls: _Class, *, eps: float | None = None) -> _Class:
    """Let `fuse` treat layers of exactly this class as frozen batch norms, and return `cls`.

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
    for name in _OUR_NAMES:
        if hasattr(layer, name):
            raise ValueError(f"it has an attribute {name}, which gpu_nn2d's subclass needs for itself")
    for name in _TENSOR_NAMES:
        if not isinstance(getattr(layer, name, None), Tensor):
            raise ValueError(f"it has no tensor named {name}")
    layer_eps: Any = getattr(layer, "eps", None) if eps is None else eps
    if not isinstance(layer_eps, numbers.Real):
        raise ValueError("it has no number named eps, so declare_frozen_batch_norm must be given one")
    return _subclass(stock, eps, _probe(layer, float(layer_eps)))


@torch.inference_mode(False)
@torch.enable_grad()
@torch.autocast("cpu", enabled=False)
def _probe(layer: Any, eps: float) -> bool:
    """Run the layer's `forward` on copies with other tensors. Return whether it keeps half input in half.

    It may branch on its mode, on the input's dtype or, as detectron2's does, on `requires_grad`.
    """
    channels = layer.weight.numel()
    ramp = torch.linspace(1, 2, channels, dtype=torch.float32, device="cpu")
    # The variance is as small as eps, so that a wrong eps shows.
    tensors = dict(weight=ramp, bias=-ramp, running_mean=0.5 / ramp, running_var=ramp * (eps or 1e-5))
    x = torch.linspace(-1, 2, 2 * channels * 6, dtype=torch.float32, device="cpu").view(2, channels, 2, 3)
    affine, running = Affine(ramp, -ramp), Running(tensors["running_mean"], tensors["running_var"])
    expected = torch_ops.frozen(x, affine, running, eps, torch.float32)
    tolerance = 1e-4 * float(expected.abs().max())

    double = object.__new__(type(layer))
    state = {name: vars(layer)[name] for name in ("_parameters", "_buffers", "_modules")}
    vars(double).update(vars(layer), **copy.deepcopy(state | tensors))  # A wrong class may change them.

    def call(dtype: torch.dtype, requires_grad: bool) -> Any:
        try:
            return type(layer).forward(double, x.to(dtype).detach().requires_grad_(requires_grad).clone())
        except Exception as error:
            raise ValueError(f"its forward fails on a small CPU tensor ({error})") from error

    for double.training, requires_grad in itertools.product((True, False), repeat=2):
        y = call(torch.float32, requires_grad)
        if not (isinstance(y, Tensor) and y.shape == x.shape and (y - expected).abs().max() <= tolerance):
            raise ValueError(f"its forward is not a frozen batch norm with eps={eps}")
        if requires_grad and not y.requires_grad:
            raise ValueError("its forward passes no gradient back")
    halves = itertools.product((torch.bfloat16, torch.float16), (True, False))
    keeps = {call(dtype, requires_grad).dtype is dtype for dtype, requires_grad in halves}
    if len(keeps) > 1:
        raise ValueError("its forward keeps half input in half only some of the time")
    return keeps.pop()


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
        "forward": forward_like(stock, PlainFrozen.forward),
        "keep_dtype": keeps_dtype,
    }
    return type(stock.__name__, (_Declared, stock), attributes)
