"""The fused activations and their derivatives as torch ops."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def forward(z: Tensor, name: str | None, slope: float, slopes: Tensor | None = None) -> Tensor:
    if name is None:
        return z
    if name == "relu":
        return F.relu(z)
    if name == "relu6":
        return F.relu6(z)
    if name == "leaky_relu":
        return F.leaky_relu(z, slope)
    if name == "silu":
        return F.silu(z)
    if name == "hardswish":
        return F.hardswish(z)
    if name == "gelu":
        return F.gelu(z)
    if name == "gelu_tanh":
        return F.gelu(z, approximate="tanh")
    if name == "mish":
        return F.mish(z)
    if name == "prelu" and slopes is not None:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if z.dtype == torch.float32 and (
                torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")
            ):
                # Autocast would run PReLU in half.
                return torch.where(z > 0, z, z * slopes.to(z.dtype).reshape([-1] + [1] * (z.dim() - 2)))
        return torch.prelu(z, slopes.to(z.dtype))
    raise ValueError(f"unknown activation {name}")


def backward(grad_output: Tensor, z: Tensor, name: str, slope: float | Tensor) -> Tensor:
    """Return the gradient with respect to `z`, in ops that can be differentiated again.

    For "prelu", `slope` is a tensor that broadcasts with `z`.
    """
    if name == "relu":
        return torch.where(z <= 0, 0, grad_output)
    if name == "relu6":
        return torch.where((z <= 0) | (z >= 6), 0, grad_output)
    if name in ("leaky_relu", "prelu"):
        return torch.where(z > 0, grad_output, grad_output * slope)
    if name == "silu":
        sigmoid = torch.sigmoid(z)
        return grad_output * sigmoid * (1 + z * (1 - sigmoid))
    if name == "hardswish":
        return torch.where(z <= -3, 0, torch.where(z >= 3, grad_output, grad_output * (z / 3 + 0.5)))
    if name == "gelu":
        density = torch.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
        return grad_output * (0.5 + 0.5 * torch.erf(z / math.sqrt(2)) + z * density)
    if name == "mish":
        tanh = torch.tanh(F.softplus(z))
        return grad_output * (tanh + z * torch.sigmoid(z) * (1 - tanh * tanh))
    rate = 2 * math.sqrt(2 / math.pi)
    sigmoid = torch.sigmoid(rate * (z + 0.044715 * z**3))
    return grad_output * sigmoid * (1 + z * (1 - sigmoid) * rate * (1 + 3 * 0.044715 * z * z))
