"""The `forward` that our batch norm modules share. `modules.py` explains its checks."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ._backends.torch_ops import batch_norm as torch_ops
from ._fusion.forward import Fusable, run_by_hand, run_or_defer
from ._ops.arguments import check_tensor
from ._ops.norm.layers import BatchNormLayer
from ._ops.norm_functions import epilogue_of
from ._ops.staged_norm import Excite

if TYPE_CHECKING:
    _Activation = str | nn.Module | None
    _Excite = Excite | None
    _Pool = nn.Module | None
else:  # TorchScript cannot pass modules or functions.
    _Activation = str | None
    _Excite = _Pool = type(None)

REVERTED = "revert has made this layer torch's again, which takes only an input"


class NormModule(Fusable, BatchNormLayer):
    if TYPE_CHECKING:

        def _check_input_dim(self, input: Tensor) -> None: ...

    def forward(
        self: Any,
        input: Tensor,
        residual: Tensor | None = None,
        activation: _Activation = None,
        scale: Tensor | None = None,
        activation_first: bool = False,
        excite: _Excite = None,
        pool: _Pool = None,
    ) -> Tensor:
        """Return the batch norm of `input`. `gpu_nn2d.functional.batch_norm` has the other arguments."""
        if not torch.jit.is_scripting():
            is_plain = residual is activation is scale is excite is pool is None
            if not isinstance(self, NormModule):  # called by a wrapper, after `revert`
                if not is_plain:
                    raise TypeError(REVERTED)
                return type(self).forward(self, input)
            check_tensor(input, "input")
            self._check_input_dim(input)
            if is_plain:
                return run_or_defer(self, input)
            return run_by_hand(
                self, input, epilogue_of(residual, activation, scale, activation_first), excite, pool
            )

        self._check_input_dim(input)
        z = torch_ops.forward(input, *self._arguments())
        return torch_ops.apply_epilogue(
            z,
            residual,
            activation,  # type: ignore[arg-type]
            slope=0.01,
            slopes=None,
            image_scale=scale,
            activation_first=activation_first,
        )
