"""The `forward` that our group norm and instance norm modules share. `modules.py` explains its checks."""

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ._backends.torch_ops import batch_norm as torch_ops
from ._fusion.adapters import stock_forward
from ._fusion.forward import Fusable, run_by_hand, run_or_defer
from ._norm_module import REVERTED
from ._ops.arguments import check_tensor
from ._ops.norm.layers import GroupNormLayer, InstanceNormLayer
from ._ops.norm_functions import epilogue_of

if TYPE_CHECKING:
    _Activation = str | nn.Module | None
else:  # TorchScript cannot pass modules.
    _Activation = str | None


class _GroupedModule(Fusable):
    """A subclass has `_stock_forward`, for TorchScript."""

    def _check_input(self, input: Tensor) -> None:
        """Raise what stock's module would raise before it calls its function."""

    def forward(
        self: Any,
        input: Tensor,
        residual: Tensor | None = None,
        activation: _Activation = None,
        activation_first: bool = False,
    ) -> Tensor:
        """Return the norm of `input`. `gpu_nn2d.functional.group_norm` has the other arguments."""
        if not torch.jit.is_scripting():
            is_plain = residual is activation is None
            if not isinstance(self, _GroupedModule):  # called by a wrapper, after `revert`
                if not is_plain:
                    raise TypeError(REVERTED)
                return type(self).forward(self, input)
            check_tensor(input, "input")
            self._check_input(input)
            if is_plain:
                return run_or_defer(self, input)
            return run_by_hand(self, input, epilogue_of(residual, activation, None, activation_first))

        return torch_ops.apply_epilogue(
            self._stock_forward(input),
            residual,
            activation,  # type: ignore[arg-type]
            slope=0.01,
            slopes=None,
            image_scale=None,
            activation_first=activation_first,
        )


class GroupNormModule(_GroupedModule, GroupNormLayer):
    def _stock_forward(self: Any, input: Tensor) -> Tensor:
        y = F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)
        return self._in_kept_dtype(y, input)


class InstanceNormModule(_GroupedModule, InstanceNormLayer):
    _stock_forward = stock_forward(nn.InstanceNorm2d)  # All three ranks inherit the same one.

    def _check_input(self: Any, input: Tensor) -> None:
        self._check_input_dim(input)
        if input.shape[-self._get_no_batch_dim()] != self.num_features:
            # Stock raises or warns, and users filter that warning by its text. So let stock say it.
            nn.InstanceNorm2d.forward(_OnlyChecks(self), input)  # type: ignore[arg-type]


class _OnlyChecks:
    """Stands for an instance norm in stock's `forward`, and makes that skip the norm itself."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def _apply_instance_norm(self, input: Tensor) -> Tensor:
        return input

    _handle_no_batch_input = _apply_instance_norm
