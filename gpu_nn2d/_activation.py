"""Turns the `activation` argument into the name and slopes that the backends take.

A new activation needs its name here, and its value and derivative in each of:

    reference/_activation.py                            the float64 reference
    _backends/torch_ops/activation.py                   torch ops
    triton_kernels/batch_norm/kernels/activation.py     Triton
    _cupy_kernels/common/activation.cuh                 CUDA, whose enum `norm_plan.py` mirrors

Add it to `ACTIVATIONS` in tests/support/checks.py too. For `fuse` to find it in a model, it also needs a row
in `_fusion/patterns.py`.
"""

from typing import NamedTuple

from torch import Tensor, nn

_DEFAULT_SLOPE = 0.01  # nn.LeakyReLU's

# Exact types, because a subclass may compute anything.
_MODULE_NAMES: dict[type, str] = {
    nn.ReLU: "relu",
    nn.ReLU6: "relu6",
    nn.LeakyReLU: "leaky_relu",
    nn.SiLU: "silu",
    nn.Hardswish: "hardswish",
    nn.GELU: "gelu",
    nn.Mish: "mish",
    nn.PReLU: "prelu",
}
PUBLIC_NAMES = tuple(name for name in _MODULE_NAMES.values() if name != "prelu")  # PReLU needs its weight.
NAMES = (*_MODULE_NAMES.values(), "gelu_tanh")


class Activation(NamedTuple):
    """These fields follow the residual in `Epilogue`, in this order."""

    name: str | None = None  # one of `NAMES`
    slope: float = 0.0  # below zero, of "leaky_relu"
    slopes: Tensor | None = None  # of "prelu"


_BY_NAME = {name: Activation(name, _DEFAULT_SLOPE if name else 0.0) for name in (None, *PUBLIC_NAMES)}


def parse(activation: str | nn.Module | None) -> Activation:
    if activation is None or isinstance(activation, str):
        if activation not in _BY_NAME:
            choices = f"None, a module such as nn.PReLU(), or one of {PUBLIC_NAMES}"
            raise ValueError(f"activation must be {choices}, not {activation!r}")
        return _BY_NAME[activation]
    name = _MODULE_NAMES.get(type(activation))
    if name is None:
        classes = ", ".join(f"nn.{cls.__name__}" for cls in _MODULE_NAMES)
        raise TypeError(f"activation must be None, a name or an instance of {classes}, not {activation!r}")
    if isinstance(activation, nn.LeakyReLU):
        return Activation(name, float(activation.negative_slope))
    if isinstance(activation, nn.PReLU):
        return Activation(name, slopes=activation.weight)
    if isinstance(activation, nn.GELU) and activation.approximate != "none":
        if activation.approximate != "tanh":
            raise ValueError(f"activation has an unknown approximation, {activation.approximate!r}")
        return Activation("gelu_tanh")
    return _BY_NAME[name]
