"""Turns the `activation` argument into the name and slope that the backends take.

A new activation needs its name here, and its value and derivative in each of:

    reference/_activation.py                            the float64 reference
    _backends/torch_ops/activation.py                   torch ops
    triton_kernels/batch_norm/kernels/activation.py     Triton
    _cupy_kernels/batch_norm/kernels/activation.cuh     CUDA, whose enum `batch_norm/plan.py` mirrors

The kernels do not reject a name that they lack, so add it to `ACTIVATIONS` in tests/support/checks.py first.
For `fuse` to find it in a model, it also needs a row in `_fusion/patterns.py`.
"""

from torch import nn

_DEFAULT_SLOPE = 0.01  # nn.LeakyReLU's

# Exact types, because a subclass may compute anything.
_MODULE_NAMES: dict[type, str] = {
    nn.ReLU: "relu",
    nn.ReLU6: "relu6",
    nn.LeakyReLU: "leaky_relu",
    nn.SiLU: "silu",
    nn.Hardswish: "hardswish",
    nn.GELU: "gelu",
}
PUBLIC_NAMES = tuple(_MODULE_NAMES.values())
NAMES = (*PUBLIC_NAMES, "gelu_tanh")


def parse(activation: str | nn.Module | None) -> tuple[str | None, float]:
    """Return a name from `NAMES`, or None, and the slope below zero (used by "leaky_relu" only)."""
    if activation is None:
        return None, 0.0
    if isinstance(activation, str):
        if activation not in PUBLIC_NAMES:
            raise ValueError(f"activation must be None or one of {PUBLIC_NAMES}, not {activation!r}")
        return activation, _DEFAULT_SLOPE
    name = _MODULE_NAMES.get(type(activation))
    if name is None:
        classes = ", ".join(f"nn.{cls.__name__}" for cls in _MODULE_NAMES)
        raise TypeError(f"activation must be None, a name or an instance of {classes}, not {activation!r}")
    if isinstance(activation, nn.LeakyReLU):
        return name, float(activation.negative_slope)
    if isinstance(activation, nn.GELU) and activation.approximate != "none":
        if activation.approximate != "tanh":
            raise ValueError(f"activation has an unknown approximation, {activation.approximate!r}")
        return "gelu_tanh", 0.0
    return name, 0.0
